// A thread's place in the product, and the adding up of the accumulators that threads share.
#pragma once

#include "jit/kernels/vector.cuh"
#include "specialisation.h"

namespace jcc::direct {

constexpr Schedule kS = kSchedule;
constexpr int kRows = kS.rows, kColumns = kS.columns, kDepth = kS.depth, kLines = kS.lines();
constexpr int kAccess = kS.access(), kAccesses = kColumns / kAccess;
constexpr int kThreads = kS.threads(), kSharers = kS.sharers(), kUnrolled = kS.unrolled();
constexpr int kSourceChannels = kS.source_channels(), kColumnChannels = kS.column_channels();
constexpr int kVectors = kS.vectors(), kGroups = kS.groups;
constexpr int kChannelLanes = kS.channel_lanes, kColumnLanes = kS.column_lanes;
constexpr int kRowLanes = kS.row_lanes, kKLanes = kS.k_lanes;

template <int I>
struct AxisNumber {
  static constexpr int i = I;
  static constexpr Axis axis = kS.axes[I];
};

// Visits the axes from the last to the first, which is the order in which TakeDigit yields indices.
INLINE inline void ForEachAxis(auto visit) {
  visit(AxisNumber<2>{});
  visit(AxisNumber<1>{});
  visit(AxisNumber<0>{});
}

template <unsigned Base>
INLINE inline int TakeDigit(unsigned& number) {
  const unsigned digit = number % Base;
  number /= Base;
  return digit;
}

// `output` counts over all groups.
INLINE inline int WeightOffset(int tap, int input, int output) {
  constexpr int kInputs = kS.inputs, kOutputs = kS.groups * kS.outputs, kWindow = kS.window();
  constexpr bool kOutputsLast = kS.outputs_last;
  return kOutputsLast ? (tap * kInputs + input) * kOutputs + output
                      : (output * kWindow + tap) * kInputs + input;
}

struct Place {
  int channel_lane, k_lane, slot;
  int first_row;  // Its others follow kRowLanes apart.
  int group, column;
  bool has_columns;
  unsigned phase, split;

  INLINE Place() {
    constexpr unsigned kGroupTiles = kS.group_tiles();
    unsigned thread = threadIdx.x, block = blockIdx.x;
    channel_lane = TakeDigit<kChannelLanes>(thread);
    const int column_lane = TakeDigit<kColumnLanes>(thread);
    const int row_lane = TakeDigit<kRowLanes>(thread);
    k_lane = kKLanes > 1 ? thread : 0;
    slot = row_lane * kColumnLanes + column_lane;
    unsigned tile = TakeDigit<kS.column_blocks()>(block) * kColumnLanes + column_lane;
    phase = TakeDigit<kS.phases()>(block);
    first_row = TakeDigit<kS.row_blocks()>(block) * kRows * kRowLanes + row_lane;
    split = block;
    has_columns = kGroups * kGroupTiles % kColumnLanes == 0 || tile < kGroups * kGroupTiles;
    if (!has_columns) tile = 0;  // An idle thread computes a tile too, so loads need no test.
    column = TakeDigit<kGroupTiles>(tile) * kColumns;
    group = kGroups > 1 ? tile : 0;
  }

  INLINE bool HasColumn(int j) const {
    return kColumnChannels % kColumns == 0 || column + j < kColumnChannels;
  }
};

using Accumulators = Vector<kAccess>[kLines][kAccesses];

// Calls `store(line, column, sum)` once in the block for each complete vector of accumulators.
INLINE inline void AddUp(const Place& place, const Accumulators& accumulators, auto store) {
  auto store_if_there = [&](int number, const Vector<kAccess>& sum) INLINE {
    const int j = number % kAccesses * kAccess;
    if (place.has_columns && place.HasColumn(j)) store(number / kAccesses, place.column + j, sum);
  };
  constexpr int kCount = kLines * kAccesses;
  if constexpr (kSharers == 1) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) store_if_there(n, accumulators[n / kAccesses][n % kAccesses]);
  } else {
    __shared__ float parts[kCount * kAccess][kThreads + 1];
    const int sharer = place.k_lane * kChannelLanes + place.channel_lane;
    const int first = place.slot * kSharers;
#pragma unroll
    for (int n = 0; n < kCount * kAccess; ++n) {
      parts[n][first + sharer] = accumulators[n / kColumns][n % kColumns / kAccess].at[n % kAccess];
    }
    __syncthreads();
    // With many sharers, each first adds up a piece of one sum.
    constexpr int kPiece = kSharers > 32 ? 16 : 1, kPieces = kSharers / kPiece;
    if constexpr (kPiece > 1) {
#pragma unroll 1
      for (int n = sharer / kPieces; n < kCount * kAccess; n += kPiece) {
        float* const piece = &parts[n][first + sharer % kPieces];
        float sum = 0;
#pragma unroll
        for (int k = 0; k < kPiece; ++k) sum += piece[k * kPieces];
        *piece = sum;
      }
      __syncthreads();
    }
#pragma unroll 1
    for (int n = sharer; n < kCount; n += kSharers) {
      Vector<kAccess> sum{};
#pragma unroll
      for (int k = 0; k < kPieces * kAccess; ++k) {
        sum.at[k % kAccess] += parts[n * kAccess + k % kAccess][first + k / kAccess];
      }
      store_if_there(n, sum);
    }
  }
}

}  // namespace jcc::direct
