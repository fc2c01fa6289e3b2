// How the accumulators of the forward pass and the input gradient become the result.
#pragma once

#include "conv/thin/kernels/mainloop.cuh"
#include "region/kernels/output.cuh"

namespace jcc::thin {

constexpr unsigned kResultChannels = kA.groups * kGemm.outputs;
constexpr int kVector = kSchedule.vector;

// Stores complete sums with their epilogue, or under split-K a block's share of them.
struct Writer {
  Output output;
  float* partials;

  INLINE void Write(long long pixel, unsigned channel, Vector<kVector> sums) const {
    const long long offset = pixel * kResultChannels;
    if constexpr (Column::kSplits > 1) {
      Store(partials + offset + channel, sums);
    } else if constexpr (kResultChannels % kVector == 0) {
      const Output own = output.From(channel);
      Store(own.result + offset, own.Value(own.result + offset, sums));
    } else {  // The vector may go on in the next pixels.
      Result* first = output.result + offset + channel;
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        const Output own = output.From((channel + e) % kResultChannels);
        sums.at[e] = own.Value(first + e, Vector<1>{sums.at[e]}).at[0];
      }
      Store(first, sums);
    }
  }
};

// The index in the result of a tile's position, or -1 if it lies outside.
INLINE inline int PixelOf(Point tile, Point position, Point phase) {
  constexpr Im2col a = kA;
  unsigned pixel = tile.image + position.image;
  bool is_inside = (a.batch % a.images == 0 || pixel < a.batch) && position.image < a.images;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Walk& w = a.axes[i];
    const int at = (tile.at[i] * w.tile + position.at[i]) * w.result_stride() + phase.at[i];
    is_inside &= w.result_size() % (w.tile * w.result_stride()) == 0 || at < w.result_size();
    is_inside &= w.row_multiple == 1 || position.at[i] < w.tile;
    pixel = pixel * w.result_size() + at;
  }
  return is_inside ? pixel : -1;
}

INLINE inline void WriteDirectly(const Accumulators& accumulators, const Lane& lane,
                                 const Column& block, const Writer& writer, Point tile,
                                 Point phase) {
  constexpr Im2col a = kA;
  constexpr bool kIsFull = kGemm.outputs % kWarps.columns() == 0;
  const unsigned group = block.group + lane.group;
  if (kA.groups % kA.block_groups && group >= kA.groups) return;
#pragma unroll
  for (int i = 0; i < 2 * kMTiles; ++i) {
    const int pixel = PixelOf(tile, a.RowOf(FirstRow(lane, i / 2) + i % 2 * 8 + lane.g), phase);
    if (pixel < 0) continue;
#pragma unroll
    for (int first = 0; first < 2 * kNTiles; first += kVector) {
      // The lane's accumulators of one row, in the order of their channels.
      auto tile_of = [](int e) INLINE {
        return e / (2 * kInterleaved) * kInterleaved + e % kInterleaved;
      };
      auto side_of = [](int e) INLINE { return e / kInterleaved % 2; };
      const unsigned column =
          ColumnOf(lane.n * kNTiles + tile_of(first), 2 * lane.t + side_of(first));
      if (!kIsFull && (column >= kGemm.slice || block.output + column >= kGemm.outputs)) continue;
      Vector<kVector> sums;
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        sums.at[e] = accumulators[i / 2][tile_of(first + e)][i % 2 * 2 + side_of(first + e)];
      }
      writer.Write(pixel, group * kGemm.outputs + block.output + column, sums);
    }
  }
}

// The planes of partial results in shared memory. schedule.h has their layout.
struct Col2im {
  static constexpr unsigned kAt = kSchedule.staged_at(), kPlanes = kSchedule.planes();
  static constexpr unsigned kPlanePitch = kSchedule.plane_pitch(),
                            kMargin = kSchedule.plane_margin();
  static constexpr unsigned kWidth = kSchedule.staged_width(), kPitch = kSchedule.staged_pitch();
  static constexpr unsigned kPhases = kSchedule.staged_phases(), kChannels = kWidth / kPhases;
  static constexpr unsigned kTapsPerPlane = kSchedule.taps_per_plane();

  // For each of the lane's columns, where the tile's first row puts it, or -1 if it only pads N.
  int places[kNTiles][2];

  INLINE explicit Col2im(const Lane& lane) {
    constexpr Walk w = kW;
#pragma unroll
    for (int i = 0; i < 2 * kNTiles; ++i) {
      const unsigned column = ColumnOf(lane.n * kNTiles + i / 2, 2 * lane.t + i % 2);
      const int tap = column / kGemm.slice;
      // The tap takes a row's partial result to that phase of the position `back` rows before it.
      int phase = 0, back = tap * w.axis.dilation;
      if (kNTaps > 1 && w.backward) {
        const int distance = w.axis.low - back - w.first_row() * w.axis.stride;
        back = DivUp(distance, w.axis.stride);
        phase = back * w.axis.stride - distance;
      }
      const int place = tap / kTapsPerPlane * kPlanePitch + kMargin - back * kPitch +
                        phase * kChannels + lane.group * kGemm.slice + column % kGemm.slice;
      places[i / 2][i % 2] = tap < kNTaps ? place : -1;
    }
    // Not every plane has a tap for every phase, so they start as zeros.
    if constexpr (kSchedule.is_staged && kPhases > 1) {
#pragma unroll 1
      for (unsigned i = 4 * threadIdx.x; i < kPlanes * kPlanePitch; i += 4 * kThreads) {
        Shared<Words<float, 4>>(Address(i)) = {};
      }
    }
  }

  INLINE void Stage(const Accumulators& accumulators, const Lane& lane) const {
#pragma unroll
    for (int column = 0; column < 2 * kNTiles; ++column) {
      const int place = places[column / 2][column % 2];
      if (place < 0) continue;
#pragma unroll
      for (int i = 0; i < 2 * kMTiles; ++i) {
        const unsigned row = FirstRow(lane, i / 2) + i % 2 * 8 + lane.g;
        if (kReusesRows && kRows < kGemm.warps.m * kMTiles * kM && row >= kRows) continue;
        Shared<float>(Address(place + row * kPitch)) =
            accumulators[i / 2][column / 2][i % 2 * 2 + column % 2];
      }
    }
  }

  // Adds the planes up, in a fixed order.
  INLINE static void Write(const Column& block, const Writer& writer, Point tile, Point phase) {
    constexpr unsigned kAcross = kW.tile * kWidth / kVector,
                       kItems = kA.images * kD.tile * kH.tile * kAcross;
    constexpr int kLoaded = Gcd(kVector, kLineRows * kPitch);
    static_assert(kW.tile * kWidth % kVector == 0 && (kPitch == kWidth || kWidth % kVector == 0));
    const unsigned first_channel = block.group * kGemm.outputs + block.output;
    const unsigned end = Min(block.group + kA.block_groups, kA.groups) * kGemm.outputs;
#pragma unroll 2
    for (unsigned item = threadIdx.x; item < kItems; item += kThreads) {
      Point at = Numbered(item, kD.tile, kH.tile, kAcross);
      const unsigned element = at.at[2] * kVector, channel = first_channel + element % kChannels;
      at.at[2] = element / kWidth;
      if (kPhases > 1) phase.at[2] = element % kWidth / kChannels;
      const int pixel = PixelOf(tile, at, phase);
      if (pixel < 0 || (kChannels < kResultChannels && channel >= end)) continue;
      const unsigned first =
          kMargin + item / kAcross * kLineRows * kPitch + element + at.at[2] * (kPitch - kWidth);
      Vector<kVector> sums{};
#pragma unroll
      for (unsigned i = 0; i < kPlanes * kVector; i += kLoaded) {
        const auto loaded = Unpack(Shared<Words<float, kLoaded>>(
            Address(first + i / kVector * kPlanePitch + i % kVector)));
#pragma unroll
        for (int e = 0; e < kLoaded; ++e) sums.at[i % kVector + e] += loaded.at[e];
      }
      writer.Write(pixel, channel, sums);
    }
  }

 private:
  INLINE static unsigned Address(unsigned element) { return SharedMemory() + kAt + 4 * element; }
};

}  // namespace jcc::thin
