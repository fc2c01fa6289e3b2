// The forward pass and the input gradient. A thread sums one tile of the result in registers.
#include "conv/depthwise/kernels/sweep.cuh"
#include "region/kernels/output.cuh"

namespace jcc::depthwise {

constexpr Index kSourceWidth = kSchedule.source_width, kTiledWidth = kSchedule.tiled_width;

using Known = Fetched<kVector>;

struct Taps {
  Vector<kVector> at[kD.chunk][kH.chunk][kW.chunk];

  INLINE void LoadRow(const Element* weights, const Tile& chunk, int jd, int jh) {
#pragma unroll
    for (int jw = 0; jw < kW.chunk; ++jw) {
      at[jd][jh][jw] =
          Load<kVector>(weights + chunk.WeightOffset(jd, jh, jw), chunk.HasTap(jd, jh, jw));
    }
  }

  // A missing tap is not left to its zero weight, which would carry a NaN out of the window.
  INLINE void Apply(Vector<kVector>& sum, const Tile& chunk, int jd, int jh, int jw,
                    const Vector<kSourceVector>& element) const {
    if (chunk.HasTap(jd, jh, jw)) MultiplyAdd(sum, element, at[jd][jh][jw]);
  }
};

INLINE inline void SumUnrolled(const Element* source, const Element* weights,
                               SummingOutput<kVector>& output, const Tile& tile) {
  constexpr Index kChunks = kSchedule.chunks();
  Vector<kVector> accumulators[kStep][kD.tile][kW.tile] = {};
  Known known[kStep][kD.tile][kW.tile];
  ForEachPosition<kStep>([&](int td, int th, int tw) INLINE {
    known[th][td][tw] =
        output.FetchAt(output.result + tile.TiledOffset(td, th, tw), tile.HasTiled(td, th, tw));
  });
#pragma unroll 1
  for (Index round = 0; round < kSourceWidth * kChunks; ++round) {
    const Index member = round % kSourceWidth;
    const Tile chunk = tile.Chunk(round / kSourceWidth);
    if (!chunk.HasWork()) continue;
    Taps taps;
    ForEachProduct(
        source + member, chunk,
        [&](int td, int th, int jd, int jh) INLINE {
          if (td == 0 && th == 0) taps.LoadRow(weights + WeightChannel(0, member), chunk, jd, jh);
        },
        [&](int td, int th, int tw, int jd, int jh, int jw, const Vector<kSourceVector>& element)
            INLINE { taps.Apply(accumulators[th][td][tw], chunk, jd, jh, jw, element); });
  }
  ForEachPosition<kStep>([&](int td, int th, int tw) INLINE {
    if (tile.HasTiled(td, th, tw)) {
      output.Finish(output.result + tile.TiledOffset(td, th, tw), accumulators[th][td][tw],
                    known[th][td][tw]);
    }
  });
}

// Computes a tile by a sweep, which needs a single round in which every position has a tap.
INLINE inline void SumSwept(const Element* source, const Element* weights,
                            SummingOutput<kVector>& output, const Tile& tile) {
  Taps taps;
#pragma unroll
  for (int j = 0; j < kD.chunk * kH.chunk; ++j) {
    const int jd = j / kH.chunk, jh = j % kH.chunk;
    taps.LoadRow(weights, tile, jd, jh);
#pragma unroll
    for (int jw = 0; jw < kW.chunk; ++jw) Pin(taps.at[jd][jh][jw]);
  }
  Sweep(
      source, output.result, tile, [](Result*, bool) INLINE { return Words<Element, kVector>{}; },
      [&](Vector<kVector>& sum, int jd, int jh, int jw, const Vector<kSourceVector>& element)
          INLINE { taps.Apply(sum, tile, jd, jh, jw, element); },
      [&](Result* address, bool valid) INLINE { return output.FetchAt(address, valid); },
      [&](Result* address, const Vector<kVector>& sum, const Known& known)
          INLINE { output.Finish(address, sum, known); });
}

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks)
    depthwise_fprop_dgrad(const Element* __restrict__ source, const Element* __restrict__ weights,
                          Result* __restrict__ result, JCC_REGION_PARAMETERS, unsigned /*splits*/) {
  constexpr unsigned kLanes = kSchedule.lanes, kLaneBlocks = kSchedule.lane_blocks();
  constexpr UnsignedIndex kTiles = kSchedule.tiles(), kSlots = kSchedule.slots;

  const Index channel = FirstChannel(blockIdx.x % kLaneBlocks, threadIdx.x % kLanes);
  const UnsignedIndex number = blockIdx.x / kLaneBlocks * kSlots + threadIdx.x / kLanes;
  const bool has_work = channel < kTiledChannels && number < kTiles;
  if (!has_work && kSums == 0) return;
  SummingOutput<kVector> output({result, JCC_REGION_TENSORS}, has_work ? channel : 0);
  if (has_work) {
    const Tile tile = Tile::Numbered(number);
    const Index group = channel / kTiledWidth;
    source += group * kSourceWidth;
    weights += WeightChannel(group, channel % kTiledWidth);
    if constexpr (kSchedule.sweeps) {
      SumSwept(source, weights, output, tile);
    } else {
      SumUnrolled(source, weights, output, tile);
    }
  }
  if constexpr (kSums > 0) {
    output.sums.Merge<kThreads>(parts + 1ull * (blockIdx.x / kLaneBlocks) * kTiledChannels,
                                FirstChannel(blockIdx.x % kLaneBlocks, 0), kTiledChannels,
                                threadIdx.x % kLanes, kLanes, threadIdx.x / kLanes, kSlots);
  }
}

}  // namespace jcc::depthwise
