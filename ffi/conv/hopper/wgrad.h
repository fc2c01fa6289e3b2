// Recipes for the weight gradient.
#pragma once

#include <vector>

#include "conv/problem.h"
#include "jit/recipe.h"

namespace jcc::hopper {

// No recipe needs more workspace for one split.
int64_t MostSplitBytes(const Problem& problem);

std::vector<jit::Recipe> ProposeWgrads(const Problem& problem, int multiprocessors);

}  // namespace jcc::hopper
