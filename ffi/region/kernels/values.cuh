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

INLINE inline bool IsLarge(float a) { return fabsf(a) > 0x1p16f; }

// The sine of `a` plus so many quarter turns, to about two units in the last place unless `a` is
// large. Unlike sinf it has no branch, so its instructions overlap with those of its neighbours,
// and a sine and a cosine share nearly all of them.
INLINE inline float Sine(float a, int quarters) {
  constexpr float kRounder = 0x1.8p23f;  // A sum with it has the nearest integer in its low bits.
  const float rounded = fmaf(a, 0x1.45f306p-1f, kRounder), k = rounded - kRounder;
  const float r = fmaf(k, -0x1.846988p-48f, fmaf(k, -0x1.4442dp-24f, fmaf(k, -0x1.921fb4p0f, a)));
  const float s = r * r;
  const float sine =
      r * fmaf(s, fmaf(s, fmaf(s, -0x1.992496p-13f, 0x1.1106ep-7f), -0x1.555544p-3f), 1);
  const float cosine = fmaf(
      s, fmaf(s, fmaf(s, fmaf(s, 0x1.99d7ccp-16f, -0x1.6c0bf4p-10f), 0x1.55554ap-5f), -0.5f), 1);
  const unsigned quadrant = __float_as_uint(rounded) + quarters;
  return __uint_as_float(__float_as_uint(quadrant & 1 ? cosine : sine) ^ (quadrant & 2) << 30);
}

// Calls `body.operator()<i>()` for each bit i of the mask.
template <unsigned kMask, int kBit = 0>
INLINE inline void ForEachBit(auto body) {
  if constexpr (kMask >> kBit & 1) body.template operator()<kBit>();
  if constexpr (kMask >> kBit > 1) ForEachBit<kMask, kBit + 1>(body);
}

constexpr int BitsOf(unsigned mask) { return mask ? (mask & 1) + BitsOf(mask >> 1) : 0; }

}  // namespace jcc
