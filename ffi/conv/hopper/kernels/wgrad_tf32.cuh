// The MMAs of a weight gradient in TF32, which take x from registers and y transposed. TMA has
// rounded both to TF32.
#pragma once

#include "conv/hopper/kernels/pipeline.cuh"
#include "jit/kernels/vector.cuh"
#include "specialisation.h"

namespace jcc::hopper {

// Makes the tile of y in that stage K-major. A thread transposes four channels of four pixels in
// place, so it needs no barrier. That permutes the channels: channel 4 * j + e becomes column
// e * N / 4 + j of the MMAs, and Scatter undoes this.
INLINE inline void TransposeTile(unsigned stage, unsigned thread) {
  constexpr Wgrad g = kSchedule;
  constexpr int kAcross = g.n() / 4, kPixels = g.tiling.tile.volume(), kRowBytes = g.y_row_bytes();
  constexpr int kStep = g.transposed_pixels();
  const int first = thread / kAcross * 4;
  if (first >= kStep) return;
  const unsigned address = stage + g.YOffset(0) + first * kRowBytes + thread % kAcross * 16;
  // Unrolled, every offset is a constant, and the assembler overlaps the squares.
#pragma unroll
  for (int pixel = 0; pixel < kPixels; pixel += kStep) {
    if (pixel + kStep > kPixels && pixel + first >= kPixels) break;
    auto row = [&](int r) INLINE -> Words<float, 4>& {
      return Shared<Words<float, 4>>(address + (pixel + r) * kRowBytes);
    };
    const Words<float, 4> a = row(0), b = row(1), c = row(2), d = row(3);
#pragma unroll
    for (int r = 0; r < 4; ++r) row(r) = {a.at[r], b.at[r], c.at[r], d.at[r]};
  }
}

// The MMAs of one warpgroup. MMA `r` has tap `r % span` of each warp's strip `r / span`.
class Mmas {
  static constexpr Wgrad g = kSchedule;
  static constexpr int kStrips = g.mmas / g.span, kLoads = kStrips * g.fragments;
  static constexpr unsigned kSlabs = g.input_tile / kWarpSlab, kQuarter = g.n() / 4;
  // One batch of fragments is loaded while the MMAs read another.
  static constexpr int kBatch =
      Min(g.warpgroups().spare_registers() / 8, DivUp(512, g.span* g.n()));

  static_assert(g.x_is_m && g.y_boxes() == 1 && g.mmas % g.span == 0 && kBatch > 0);
  static_assert(g.x_block % kWarpSlab == 0 && g.x_row_bytes() % 64 == 32, "banks would conflict");

 public:
  // Rows m and m + 8 of a warp's 16 are channels 2 * m and 2 * m + 1, which one load can fetch.
  INLINE Mmas(const Column& column, int warpgroup) {
    const unsigned thread = threadIdx.x % kWarpgroup, lane = thread % 32;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      const auto [strip, input, exists] = Of(column, warpgroup, i, thread);
      x_[i] = g.XOffset(strip.patch * g.x_boxes() + input / g.x_block) +
              (strip.row + lane % 4) * g.x_row_bytes() +
              (input % g.x_block + lane / 4 * 2) * sizeof(float);
    }
  }

  // Issues and commits the MMAs of the tile in that stage.
  INLINE void Issue(float (&accumulators)[g.mmas][g.n() / 2], unsigned stage) const {
    IssueFrom<0>(accumulators, stage);
  }

  // Which of an MMA's accumulators is number `e` of a thread's four `i`.
  static constexpr int InFour(int i, int e) {
    return g.stores_vectors() ? i + e * kQuarter / 2 : 4 * i + e;
  }

  // Stores a thread's four `i` of a warpgroup's MMA `r` in the weight gradient.
  INLINE static void Scatter(const Column& column, int warpgroup, int r, unsigned thread,
                             unsigned i, Vector<4> four, Result* weights) {
    const auto [strip, first_input, exists] = Of(column, warpgroup, r / g.span, thread);
    const int tap = strip.taps[r % g.span];
#pragma unroll
    for (int e = 0; e < (g.stores_vectors() ? 1 : 4); ++e) {
      const unsigned accumulator = InFour(i, e);
      const unsigned n = accumulator / 4 * 8 + thread % 4 * 2 + accumulator % 2;
      const int input = column.input + first_input + thread % 32 / 4 * 2 + accumulator / 2 % 2;
      const int output = column.output + n % kQuarter * 4 + n / kQuarter;
      if (!exists || r % g.span >= strip.count || input >= g.inputs || output >= g.outputs)
        continue;
      Result* address = weights + (tap * g.inputs + input) * g.outputs + output;
      if constexpr (g.stores_vectors()) {
        Store(address, four);
      } else {
        Store(address, Vector<1>{four.at[e]});
      }
    }
  }

 private:
  struct Share {
    const Strip& strip;
    unsigned input;  // The first, in the column.
    bool exists;     // A warp for which no strip is left multiplies another again, in vain.
  };
  INLINE static Share Of(const Column& column, int warpgroup, int i, unsigned thread) {
    const TapSet& set = kSets[column.set];
    const unsigned number = (warpgroup * kStrips + i) * kWarps + thread / 32;
    const bool exists = number / kSlabs < set.strips;
    return {kStripTable[set.first_strip + (exists ? number / kSlabs : 0)],
            number % kSlabs * kWarpSlab, exists};
  }

  struct Rows {
    int at[g.fragments];
  };
  static constexpr Rows kRows = [] {
    Rows rows{};
    for (int i = 1; i < g.fragments; ++i) rows.at[i] = g.NextFragment(rows.at[i - 1]);
    return rows;
  }();

  // Load number `i` is of strip `i % kStrips`. This issues the batch that starts with `kFirst`.
  template <int kFirst>
  INLINE void IssueFrom(float (&accumulators)[g.mmas][g.n() / 2], unsigned stage) const {
    constexpr int kCount = Min(kBatch, kLoads - kFirst);
    unsigned fragments[kCount][4];
    if constexpr (kFirst > kBatch) WgmmaWait<1>();  // This frees a batch's registers.
    Unroll<kCount>([&]<int kI>() INLINE {
      constexpr int kOffset = kRows.at[(kFirst + kI) / kStrips] * g.x_row_bytes();
      const unsigned address = stage + x_[(kFirst + kI) % kStrips] + kOffset;
      unsigned (&words)[4] = fragments[kI];
      LoadShared(address, words[0], words[1]);
      LoadShared(address + 4 * g.x_row_bytes(), words[2], words[3]);
    });
    WgmmaFence();
    const unsigned y = LowWord(stage + g.YOffset(0), 4 * g.y_row_bytes());
    Unroll<kCount * g.span>([&]<int kJ>() INLINE {
      constexpr int kI = kJ / g.span, kTap = kJ % g.span;
      constexpr int kPixel = g.StepOf(kRows.at[(kFirst + kI) / kStrips], kTap);
      if constexpr (kPixel >= 0) {
        Wgmma(accumulators[(kFirst + kI) % kStrips * g.span + kTap], fragments[kI],
              Descriptor(y + LowWord(kPixel * g.y_row_bytes()), kGroup * 16, 16));
      }
    });
    WgmmaCommit();
    if constexpr (kFirst + kCount < kLoads) IssueFrom<kFirst + kCount>(accumulators, stage);
  }

  unsigned x_[kStrips];  // Where the thread's part of each strip starts in a stage.
};

}  // namespace jcc::hopper
