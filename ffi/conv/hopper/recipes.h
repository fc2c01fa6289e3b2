// The recipes of the Hopper kernels: what they share, and each pass's search for schedules.
#pragma once

#include <string>
#include <vector>

#include "conv/hopper/kernels/tiling.h"
#include "conv/problem.h"
#include "jit/recipe.h"
#include "jit/schedule.h"

namespace jcc::hopper {

// Two are within 1% of the best of seven on average, and each takes 0.3 s of a core to compile.
constexpr size_t kProposals = 2;

constexpr jit::Architecture kArchitecture{90, true};

// Makes a recipe that lacks only its launches and steps. `kind` is "fprop_dgrad" or "wgrad", and an
// MMA has `n` columns.
jit::Recipe StartRecipe(const Problem& problem, const std::string& kind,
                        const std::string& settings, int n, const std::string& constants);

// Images, depth, height and width, as far as the problem has them.
std::string Name(Point box, int rank);

// No recipe needs more workspace for one split.
int64_t MostSplitBytes(const Problem& problem);

std::vector<jit::Recipe> ProposeWgrads(const Problem& problem, int multiprocessors);

// Under a region's sums, a large layer's tiles have at least this many pixels.
constexpr int kSummedPixels = 48;

// Whether the weights are MN-major, with the result's channels innermost, and not K-major.
bool HasMnMajorWeights(const Problem& problem);

std::vector<jit::Recipe> ProposeFpropDgrad(const Problem& problem, int multiprocessors);

}  // namespace jcc::hopper
