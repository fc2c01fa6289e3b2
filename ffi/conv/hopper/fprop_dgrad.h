// Recipes for the forward pass and the input gradient.
#pragma once

#include <vector>

#include "conv/problem.h"
#include "jit/recipe.h"

namespace jcc::hopper {

constexpr int kTallyPixels = 48;  // Under a tally, a large layer's tiles have at least so many.

// Whether neighbouring weights in memory are for neighbouring channels of the result.
bool HasWeightsAcross(const Problem& problem);

std::vector<jit::Recipe> ProposeGathers(const Problem& problem, int multiprocessors);

}  // namespace jcc::hopper
