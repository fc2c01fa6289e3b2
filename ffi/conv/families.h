// All the families of our own convolution kernels, and which of them race on a problem.
#pragma once

#include <string_view>

#include "conv/family.h"

namespace jcc {

namespace depthwise {
extern const Family kFamily;
}
namespace hopper {
extern const Family kFamily;
}
namespace narrow {
extern const Family kFamily;
}
namespace thin {
extern const Family kFamily;
}

struct Contender {
  const Family* family;
  Support support;
  // Its kernel runs the head of the problem's region, and a separate kernel the tail.
  region::Halves halves = {};
  bool is_apart_by_choice = false;  // Whether its kernel could run more of the region, but slowly.
};

// The families that the target can run and that have a chance by their estimates, the fastest
// first. `engine` is the policy's: under "kernel" cuDNN is no rival, and an engine's name admits
// any family.
std::vector<Contender> FindContenders(const Problem& problem, const Target& target,
                                      std::string_view engine);

inline bool TakesPieces(const std::vector<Contender>& contenders) {
  return !contenders.empty() && contenders.front().support.takes_pieces;
}

std::vector<jit::Recipe> ProposeRecipes(const Problem& problem, const Target& target,
                                        std::string_view engine);

// The workspace in which the weight-gradient kernels for that very GPU split their sums as they
// like. Empty unless they are the only contenders.
std::optional<int64_t> SpecificWorkspace(const Problem& problem, const Target& target);

std::string DescribeFamilies();

}  // namespace jcc
