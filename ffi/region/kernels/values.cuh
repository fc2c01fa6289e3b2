// What the functor that region/source.cc prints takes and gives, for N elements at a time. Members
// that a region does not use cost no registers.
#pragma once

#include "jit/kernels/vector.cuh"

namespace jcc {

constexpr int kMaxOperands = 10, kMaxSums = 4;  // As in region/region.h.

template <int kOperand>
struct OperandType;

template <int N>
struct OperandValues {
  Vector<N> at[kMaxOperands];
};

template <int N>
struct Values {
  Vector<N> stored[2], terms[kMaxSums];
};

// Calls `body.operator()<i>()` for each bit i of the mask.
template <unsigned kMask, int kBit = 0>
INLINE inline void ForEachBit(auto body) {
  if constexpr (kMask >> kBit & 1) body.template operator()<kBit>();
  if constexpr (kMask >> kBit > 1) ForEachBit<kMask, kBit + 1>(body);
}

constexpr int BitsOf(unsigned mask) { return mask ? (mask & 1) + BitsOf(mask >> 1) : 0; }

}  // namespace jcc
