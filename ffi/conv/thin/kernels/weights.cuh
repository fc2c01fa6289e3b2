// Puts a part of K into shared memory for the forward pass or the input gradient: for each step,
// where the lanes find A in the patch, and the weights as B fragments.
#pragma once

#include "conv/thin/kernels/patch.cuh"

namespace jcc::thin {

constexpr int kNTaps = kA.axes[2].n_taps;
constexpr unsigned kBlockTiles = kA.block_groups * kWarps.columns() / kN;
constexpr unsigned kStepBytes = kSchedule.step_bytes();
constexpr unsigned kUnitBytes = kA.unit * kElementBytes;
constexpr int kPerWord = 4 / kElementBytes;

// The columns of this many adjacent tiles interleave, which leaves a lane's accumulators with
// adjacent channels to store.
constexpr int kInterleaved = kSchedule.is_staged ? 1 : Max(kSchedule.vector / 2, 1);
static_assert(kNTiles % kInterleaved == 0);

// What a block owns of N and of K.
struct Column {
  static constexpr unsigned kCount = kSchedule.columns(), kSlices = kGemm.slices();
  static constexpr unsigned kSplits = kSchedule.k_splits, kOwnPieces = kSchedule.own_pieces();

  const unsigned number = blockIdx.x % kCount, split = number / kSlices % kSplits;
  const int output = number % kSlices * kGemm.slice;
  const int group = number / (kSlices * kSplits) * kA.block_groups;
  const unsigned first_piece = split * kOwnPieces;
};

// Which of its group's columns in the block is column n of a tile.
INLINE inline unsigned ColumnOf(unsigned tile, unsigned n) {
  return (tile / kInterleaved * kN + n) * kInterleaved + tile % kInterleaved;
}

// Zero where K or N is only padded.
INLINE inline unsigned WeightBits(const Element* weights, const Column& block, const KIndex& k,
                                  unsigned tile, unsigned n) {
  constexpr unsigned kGroupTiles = kWarps.columns() / kN;
  const unsigned column = ColumnOf(tile % kGroupTiles, n), group = block.group + tile / kGroupTiles;
  const unsigned tap = column / kGemm.slice, output = block.output + column % kGemm.slice;
  const unsigned index =
      kA.axes[2].backward
          ? ((k.tap + tap) * kGemm.outputs + output) * (kA.groups * kA.channels) +
                group * kA.channels + k.channel
          : ((k.tap + tap) * kA.channels + k.channel) * (kA.groups * kGemm.outputs) +
                group * kGemm.outputs + output;
  const bool exists = k.exists && tap < kNTaps && output < kGemm.outputs && group < kA.groups;
  return Fetch<1>(weights + index, exists).at[0];
}

// A warp takes a step at a time, and each lane gathers the fragments that it would load itself.
INLINE inline void StorePart(unsigned to, const Element* weights, const Column& block,
                             const Part& part) {
  constexpr Im2col a = kA;
  constexpr unsigned kAllBits = kElementBytes == 4 ? ~0u : 0xffff;
  constexpr int kUnrolledTiles = Min(kBlockTiles, 8), kUnrolledSteps = Max(4 / kUnrolledTiles, 1);
  const Lane lane;
  const unsigned steps = Pieces(a.Length(part), kK);
#pragma unroll kUnrolledSteps
  for (unsigned step = lane.warp; step < steps; step += kThreads / kWarp) {
    const unsigned at = to + step * kStepBytes;
    KIndex k[2][kPerWord];
    KStep places{};
#pragma unroll
    for (int i = 0; i < 2 * kPerWord; ++i) {
      const int half = i / kPerWord, e = i % kPerWord;
      k[half][e] = a.Locate(part, step * kK + half * kK / 2 + lane.t * kPerWord + e);
      if (k[half][e].exists) places.masks[half] |= kAllBits << 16 * e;
      // Lone 16-bit elements have an offset each, in elements. For ldmatrix it is the whole row's.
      if (kUnitBytes == 2) {
        places.offsets[half] |= k[half][e].offset << 16 * e;
      } else if (e == 0) {
        places.offsets[half] = k[half][e].offset / kA.unit * kUnitBytes;
      }
    }
    if (lane.g == 0) Shared<KStep>(at + lane.t * sizeof(KStep)) = places;
#pragma unroll kUnrolledTiles
    for (unsigned tile = 0; tile < kBlockTiles; ++tile) {
      Words<float, 2> fragment{};
#pragma unroll
      for (int i = 0; i < 2 * kPerWord; ++i) {
        const unsigned bits =
            WeightBits(weights, block, k[i / kPerWord][i % kPerWord], tile, lane.g);
        fragment.at[i / kPerWord] |= AsOperand(Element{}, bits) << 16 * (i % kPerWord);
      }
      Shared<Words<float, 2>>(at + kKStepBytes + tile * kWeightTileBytes +
                              threadIdx.x % kWarp * sizeof(fragment)) = fragment;
    }
  }
}

}  // namespace jcc::thin
