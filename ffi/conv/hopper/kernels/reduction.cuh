// Takes a norm's sums of a slice, between its writing and its store. It is read back with two
// channels to a thread, whichever way the MMAs lay, and a warp takes 16 channels of every
// pixel.
#pragma once

#include "conv/hopper/kernels/pipeline.cuh"
#include "fusion/kernels/reduction.cuh"
#include "specialisation.h"

namespace jcc::hopper {

class SliceReduction {
  static constexpr FpropDgrad g = kSchedule;
  static constexpr unsigned kPixels = g.tiling.tile.volume(), kStrips = g.slice() / 16;
  static constexpr int kUnrolled = kTakesMoments ? 4 : 2;

 public:
  // Where the slices are narrow, the warps take turns.
  INLINE SliceReduction(const Job& job, int slice, const Coefficients& coefficients)
      : job_(job),
        strip_((threadIdx.x / 32 - slice * kStrips) % kWarps),
        channel_(job.channel + slice * g.slice() + 16 * strip_ + threadIdx.x % 32 / 4) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      at_[h].Start(coefficients, job.part / g.parts_in_a_row(), channel_ + 8 * h, g.outputs);
    }
  }

  // By a warpgroup, whose warps have each written their share of `data`.
  template <typename T = Result>
  INLINE void Take(unsigned data, Partial* parts) {
    g.pixels_are_m ? SyncWarpgroup() : SyncLanes();
    if (strip_ >= kStrips) return;
    const unsigned lane = threadIdx.x % 32, channel = 16 * strip_ + lane / 8 % 2 * 8;
    if constexpr (kTakesMoments) {
      const Vector<8> first = Read<T>(data + g.InSlice(0, channel));
      at_[0].centre = first.at[0], at_[1].centre = first.at[2];
    }
    const Point start = Place(job_.corner, g.result_step, kPhases[job_.phase].origin);
    const bool is_whole = !g.is_ragged() || g.HasPixel(start, kPixels - 1);
    unsigned count = 0;
    auto take = [&](unsigned pixel, unsigned inside) INLINE {
      const unsigned row = data + g.InSlice(pixel + lane / 16 * 8 + lane % 8, channel);
      Vector<8> values = Read<T>(row), inputs{}, outputs{};
      if constexpr (kTakesGradientSums) inputs = Read<T>(row + g.tensor_room());
      if constexpr (kReadsOutput) outputs = Read<T>(row + 2 * g.tensor_room());
      if constexpr (kDerivative != Activation::kNone)
        values = StoreTimesDerivative<T>(row, values, inputs, outputs);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool counts = inside == ~0u || inside >> lane % 4 * 2 >> (i / 4 * 8 + i % 2) & 1;
        at_[i / 2 % 2].Add(values.at[i], inputs.at[i], counts);
      }
    };
    if (is_whole) {
      count = kPixels / 16 * 16;
#pragma unroll kUnrolled
      for (unsigned pixel = 0; pixel < kPixels / 16 * 16; pixel += 16) take(pixel, ~0u);
    }
#pragma unroll 1
    for (unsigned pixel = count; pixel < kPixels; pixel += 16) {
      const unsigned inside =
          Ballot(lane < 16 && pixel + lane < kPixels && g.HasPixel(start, pixel + lane));
      take(pixel, inside & 0xffff);
      count += CountBits(inside);
    }
    Leave(parts + 1ull * job_.part * (g.outputs + 1), count);
  }

 private:
  template <typename T>
  INLINE static Vector<8> Read(unsigned row) {
    Words<T, 8> words;
    Ldmatrix<true>(words.at, row);
    return Unpack(words);
  }

  // Multiplies the values by the activation's derivative, stores the products and returns them.
  template <typename T>
  INLINE Vector<8> StoreTimesDerivative(unsigned row, const Vector<8>& values,
                                        const Vector<8>& inputs, const Vector<8>& outputs) const {
    auto cotangent = [&](int i) INLINE {
      return at_[i / 2 % 2].TimesDerivative(values.at[i], inputs.at[i], outputs.at[i]);
    };
    Words<T, 8> words;
#pragma unroll
    for (int i = 0; i < 8; i += 2) words.at[i / 2] = Narrow(T{}, cotangent(i), cotangent(i + 1));
    Stmatrix<true>(row, words.at);
    return Unpack(words);
  }

  INLINE void Leave(Partial* part, unsigned count) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      at_[h].first = SumOfFour(at_[h].first), at_[h].second = SumOfFour(at_[h].second);
      if (threadIdx.x % 4 == 0 && channel_ + 8 * h < g.outputs) {
        part[channel_ + 8 * h] = at_[h].Close(count);
      }
    }
    if (threadIdx.x % 4 == 0 && channel_ == 0) part[g.outputs] = {1.f * count, 0};
  }

  const Job& job_;
  const unsigned strip_, channel_;
  Reduction at_[2];
};

}  // namespace jcc::hopper
