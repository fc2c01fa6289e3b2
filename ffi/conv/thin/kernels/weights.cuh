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

// Which of its group's columns in the block is column n of a tile. For staging, the lanes of a quad
// hold adjacent ones, which go to different banks.
INLINE inline unsigned ColumnOf(unsigned tile, unsigned n) {
  if (kSchedule.is_staged) return tile * kN + n % 2 * 4 + n / 2;
  return (tile / kInterleaved * kN + n) * kInterleaved + tile % kInterleaved;
}

// The reverse, as the bytes from a step's first B fragment to that column's.
INLINE inline unsigned PlaceOf(unsigned column) {
  if (kSchedule.is_staged)
    return column / kN * kWeightTileBytes + (column % 4 * 2 + column % kN / 4) * kKBytes;
  const unsigned tile = column / (kN * kInterleaved) * kInterleaved + column % kInterleaved;
  return tile * kWeightTileBytes + column / kInterleaved % kN * kKBytes;
}

// For one index of K, the weights of kN columns from `first` on. They are zero where K or N is only
// padded, and for a tap that is repeated.
INLINE inline void FetchWeights(unsigned (&bits)[kN], const Element* weights, const Column& block,
                                const KIndex& k, unsigned first) {
  constexpr bool kIsBackward = kA.axes[2].backward;
  constexpr unsigned kInputs = kIsBackward ? kGemm.outputs : kA.channels;
  constexpr unsigned kOutputs = kIsBackward ? kA.channels : kGemm.outputs;
  constexpr unsigned kTaps =
      kA.axes[0].axis.window * kA.axes[1].axis.window * kA.axes[2].axis.window;
  constexpr bool kAreAdjacent =
      kIsBackward != (kSchedule.outputs_last != 0) && kGemm.outputs % kN == 0;
  constexpr unsigned kGroupColumns = kWarps.columns();
  const unsigned group = block.group + first / kGroupColumns;
  auto fetch = [&]<int kCount>(unsigned column) INLINE {
    const unsigned tap = column / kGemm.slice, own = block.output + column % kGemm.slice;
    const unsigned input = kIsBackward ? own : k.channel;
    const unsigned output = group * kOutputs + (kIsBackward ? k.channel : own);
    const unsigned row = (k.tap + tap) * kInputs + input;
    const bool has_tap = tap - (kIsBackward ? k.overlap : 0) < 0u + kNTaps - k.overlap;
    return Fetch<kCount>(weights + (kSchedule.outputs_last ? row * (kA.groups * kOutputs) + output
                                                           : output * (kTaps * kInputs) + row),
                         k.exists && has_tap && own < kGemm.outputs && group < kA.groups);
  };
  if constexpr (kAreAdjacent) {
    const auto words = fetch.template operator()<kN>(first % kGroupColumns);
#pragma unroll
    for (int i = 0; i < kN; ++i) bits[i] = words.at[i / kPerWord] >> i % kPerWord * 16;
  } else {
#pragma unroll
    for (int i = 0; i < kN; ++i)
      bits[i] = fetch.template operator()<1>(first % kGroupColumns + i).at[0];
  }
}

INLINE inline void StoreElement(unsigned address, unsigned bits) {
  if constexpr (kElementBytes == 4) Shared<unsigned>(address) = bits;
  if constexpr (kElementBytes == 2) Shared<unsigned short>(address) = bits;
}

// A thread takes an index of K. If K is short, teams of threads share the columns.
INLINE inline void StorePart(unsigned to, const Element* weights, const Column& block,
                             const Part& part) {
  constexpr Im2col a = kA;
  constexpr unsigned kLength = kSchedule.steps() * kK;
  constexpr unsigned kTeams = Min(Max(kThreads / kLength, 1), kBlockTiles);
  constexpr int kRounds = DivUp(kBlockTiles, kTeams), kUnrolled = Min(kRounds, 4);
  if (threadIdx.x == 0) {
    Shared<PartSize>(to) = {part.taps[0].count, part.taps[1].count,
                            a.RowLength(part.taps[2].count)};
  }
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < kTeams * kLength; item += kThreads) {
    const unsigned team = kTeams > 1 ? item / kLength : 0, index = item - team * kLength;
    const KIndex k = a.Locate(part, index);
    // It belongs to lane t of each quad, as element e of one of its two registers.
    const unsigned half = index % kK / (kK / 2), t = index % (kK / 2) / kPerWord,
                   e = index % kPerWord;
    const unsigned step = to + sizeof(PartSize) + index / kK * kStepBytes;
    const unsigned in_pair = 4 * half + kElementBytes * e,
                   places = step + t * sizeof(KStep) + in_pair;
    if (team == 0) {
      // Lone 16-bit elements have an offset each, in elements. Otherwise it is the unit's, in
      // bytes.
      if (kUnitBytes == 2) StoreElement(places, k.offset);
      if (kUnitBytes > 2 && e == 0) Shared<unsigned>(places) = k.offset / a.unit * kUnitBytes;
      StoreElement(places + sizeof(KStep::offsets), k.exists ? ~0u : 0);
    }
    Repeat<kRounds, kUnrolled>([&](int round) INLINE {
      const unsigned first = (round * kTeams + team) * kN;
      if (kBlockTiles % kTeams && first >= kBlockTiles * kN) return;
      unsigned bits[kN];
      FetchWeights(bits, weights, block, k, first);
#pragma unroll
      for (int i = 0; i < kN; ++i) {
        StoreElement(step + kKStepBytes + PlaceOf(first + i) + 8 * t + in_pair,
                     AsOperand(Element{}, bits[i]));
      }
    });
  }
}

}  // namespace jcc::thin
