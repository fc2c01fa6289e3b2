// Recipes for the forward pass and the input gradient.
#pragma once

#include <vector>

#include "conv/problem.h"
#include "jit/recipe.h"

namespace jcc::hopper {

constexpr int kReductionPixels =
    48;  // Under a reduction, a large layer's tiles have at least so many.

// Whether neighbouring weights in memory are for neighbouring channels of the result.
bool HasWeightsAcross(const Problem& problem);

std::vector<jit::Recipe> ProposeFpropDgrad(const Problem& problem, int multiprocessors);

}  // namespace jcc::hopper
