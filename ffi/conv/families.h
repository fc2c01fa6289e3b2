// All the families of our own convolution kernels. Those that cover a problem race on it.
#pragma once

#include "conv/family.h"

namespace jcc {

namespace depthwise {
extern const Family kFamily;
}
namespace narrow {
extern const Family kFamily;
}
namespace hopper {
extern const Family kFamily;
}

std::vector<Offer> FindOffers(const Problem& problem);
std::vector<jit::Recipe> ProposeRecipes(const Problem& problem, int multiprocessors);
// The workspace in which the weight-gradient kernels for that very GPU split their sums as they
// like. Empty if there are none.
std::optional<int64_t> SpecificWorkspace(const Problem& problem, int capability,
                                         int multiprocessors);
std::string DescribeFamilies();

}  // namespace jcc
