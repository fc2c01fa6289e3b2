// The forward pass and the input gradient. A thread sums one tile of the result in registers.
#include "tile.cuh"

namespace jcc::depthwise {

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks)
    depthwise_gather(const Element* __restrict__ source, const Element* __restrict__ weights,
                     Element* __restrict__ result) {
  constexpr unsigned kLanes = kSchedule.lanes, kLaneBlocks = kSchedule.lane_blocks();
  constexpr UnsignedIndex kTiles = kSchedule.tiles(), kSlots = kSchedule.slots;
  constexpr Index kSourceWidth = kSchedule.source_width, kTiledWidth = kSchedule.tiled_width;
  constexpr Index kChunks = kSchedule.chunks();

  const Index channel = FirstChannel(blockIdx.x % kLaneBlocks, threadIdx.x % kLanes);
  const UnsignedIndex number = blockIdx.x / kLaneBlocks * kSlots + threadIdx.x / kLanes;
  if (channel >= kTiledChannels || number >= kTiles) return;
  const Tile tile = Tile::Numbered(number);
  const Index group = channel / kTiledWidth;

  Vector<kVector> sums[kD.tile][kH.tile][kW.tile] = {};
#pragma unroll 1
  for (Index step = 0; step < kSourceWidth * kChunks; ++step) {
    const Index member = step % kSourceWidth;
    const Tile chunk = tile.Chunk(step / kSourceWidth);
    if (!chunk.HasWork()) continue;
    const Element* own_weights = weights + WeightChannel(group, member + channel % kTiledWidth);
    auto has_tap = [&](int jd, int jh, int jw) INLINE {
      return chunk.d.HasTap(jd) && chunk.h.HasTap(jh) && chunk.w.HasTap(jw);
    };

    Vector<kVector> taps[kD.chunk][kH.chunk][kW.chunk];
    ForEachProduct(
        source + group * kSourceWidth + member, chunk,
        [&](int td, int th, int jd, int jh) INLINE {
          if (td != 0 || th != 0) return;
#pragma unroll
          for (int jw = 0; jw < kW.chunk; ++jw) {
            taps[jd][jh][jw] =
                Load<kVector>(own_weights + chunk.WeightOffset(jd, jh, jw), has_tap(jd, jh, jw));
          }
        },
        [&](int td, int th, int tw, int jd, int jh, int jw, const Vector<kSourceVector>& value)
            INLINE {
              // Not left to a zero weight, which would carry a NaN out of the window.
              if (has_tap(jd, jh, jw)) MultiplyAdd(sums[td][th][tw], value, taps[jd][jh][jw]);
            });
  }

#pragma unroll
  for (int t = 0; t < kD.tile * kH.tile * kW.tile; ++t) {
    const int td = t / (kH.tile * kW.tile), th = t / kW.tile % kH.tile, tw = t % kW.tile;
    // The sums are complete and still float here: the place for a bias or an activation.
    if (tile.HasTiled(td, th, tw))
      Store(result + channel + tile.TiledOffset(td, th, tw), sums[td][th][tw]);
  }
}

}  // namespace jcc::depthwise
