// The weight gradient, in two kernels. Every sum has a fixed order, so the result is reproducible.
#include "conv/depthwise/kernels/sweep.cuh"
#include "conv/tiling/kernels/split_k.cuh"

namespace jcc::depthwise {

constexpr unsigned kLanes = kSchedule.lanes, kSlots = kSchedule.slots, kParts = kSchedule.parts;
constexpr Index kWidth = kSchedule.source_width * kSchedule.tiled_width;
constexpr Index kChannels = kSchedule.channels;
constexpr int kTaps = kD.chunk * kH.chunk * kW.chunk;

INLINE inline void AddTile(const Element* x, const Element* y, const Tile& chunk,
                           Vector<kVector> (&accumulators)[kTaps]) {
  auto product = [&](const Vector<kVector>& cotangent, int jd, int jh, int jw,
                     const Vector<kSourceVector>& element) INLINE {
    MultiplyAdd(accumulators[(jd * kH.chunk + jh) * kW.chunk + jw], element, cotangent);
  };
  if constexpr (kSchedule.sweeps) {
    Sweep(
        x, y, chunk, Fetch<kVector, Element>, product,
        [](const Element*, bool) INLINE { return 0; },
        [](const Element*, const Vector<kVector>&, int) INLINE {});
  } else {
    Vector<kVector> cotangents[kStep][kD.tile][kW.tile];
    ForEachProduct(
        x, chunk,
        [&](int td, int th, int jd, int jh) INLINE {
          if (jd != 0 || jh != 0) return;
#pragma unroll
          for (int tw = 0; tw < kW.tile; ++tw) {
            cotangents[th][td][tw] =
                Load<kVector>(y + chunk.TiledOffset(td, th, tw), chunk.HasTiled(td, th, tw));
          }
        },
        [&](int td, int th, int tw, int jd, int jh, int jw, const Vector<kSourceVector>& element)
            INLINE { product(cotangents[th][td][tw], jd, jh, jw, element); });
  }
}

// A tile's products include positions that y does not have, with a cotangent of zero. That makes a
// NaN of a non-finite x which the tap does not reach. So a thread's sum that is not finite is taken
// again here, one product at a time. It ends at the first NaN.
INLINE inline float ExactSum(const Element* x, const Element* y, UnsignedIndex first_tile,
                             UnsignedIndex tile_step, Index chunk_number, int j) {
  constexpr UnsignedIndex kTiles = kSchedule.tiles();
  const int jd = j / (kH.chunk * kW.chunk), jh = j / kW.chunk % kH.chunk, jw = j % kW.chunk;
  float sum = 0;
#pragma unroll 1
  for (UnsignedIndex number = first_tile; number < kTiles && sum == sum; number += tile_step) {
    const Tile tile = Tile::Numbered(number).Chunk(chunk_number);
#pragma unroll 1
    for (int t = 0; t < kD.tile * kH.tile * kW.tile; ++t) {
      const int td = t / (kH.tile * kW.tile), th = t / kW.tile % kH.tile, tw = t % kW.tile;
      const int id = td * kD.slide + jd, ih = th * kH.slide + jh, iw = tw * kW.slide + jw;
      if (!tile.HasTiled(td, th, tw) || !tile.d.HasSource(id) || !tile.h.HasSource(ih) ||
          !tile.w.HasSource(iw))
        continue;
      sum = fmaf(Load<1>(x + tile.SourceOffset(id, ih, iw), true).at[0],
                 Load<1>(y + tile.TiledOffset(td, th, tw), true).at[0], sum);
    }
  }
  return sum;
}

// Adds up `accumulators` over the slots of the block, into kParts rows of `partials`.
// `exact(tap, channel)` replaces those that are not finite.
template <typename Exact>
INLINE inline void WritePartials(const Vector<kVector> (&accumulators)[kTaps], unsigned lane_block,
                                 Index chunk_number, float* partials, Exact exact) {
  constexpr int kStagedTaps = kStagedAccumulators / kVector;
  // The extra column spreads the rows over the banks.
  __shared__ float staged[kStagedAccumulators][kThreads + 1];
  const Tile chunk = Tile::Numbered(0).Chunk(chunk_number);
  float total = 0;
#pragma unroll
  for (int i = 0; i < kTaps * kVector; ++i) total += accumulators[i / kVector].at[i % kVector];
#pragma unroll 1
  for (int first = 0; first < kTaps; first += kStagedTaps) {
    __syncthreads();
    // Registers cannot be indexed by `first`, so all are visited and this stage's are picked out.
#pragma unroll
    for (int i = 0; i < kTaps * kVector; ++i) {
      if (i / kStagedAccumulators * kStagedTaps == first)
        staged[i % kStagedAccumulators][threadIdx.x] = accumulators[i / kVector].at[i % kVector];
    }
    if (!IsFinite(total)) {
#pragma unroll 1
      for (int i = 0; i < kStagedAccumulators && first + i / kVector < kTaps; ++i) {
        float& sum = staged[i][threadIdx.x];
        if (!IsFinite(sum)) sum = exact(first + i / kVector, i % kVector);
      }
    }
    __syncthreads();
#pragma unroll 1
    for (unsigned item = threadIdx.x; item < kParts * kStagedAccumulators * kLanes;
         item += kThreads) {
      const unsigned v = item % kVector, lane = item / kVector % kLanes;
      const unsigned staged_tap = item / (kVector * kLanes) % kStagedTaps;
      const unsigned part = item / (kStagedAccumulators * kLanes);
      const int j = first + staged_tap;
      const int jd = j / (kH.chunk * kW.chunk), jh = j / kW.chunk % kH.chunk, jw = j % kW.chunk;
      const Index channel = FirstChannel(lane_block, lane) + v;
      if (j >= kTaps || channel >= kChannels || !chunk.HasTap(jd, jh, jw)) continue;
      float sum = 0;
#pragma unroll 4
      for (unsigned slot = part; slot < kSlots; slot += kParts) {
        sum += staged[staged_tap * kVector + v][slot * kLanes + lane];
      }
      partials[part * kWeights + chunk.WeightOffset(jd, jh, jw) +
               WeightChannel(channel / kWidth, channel % kWidth)] = sum;
    }
  }
}

// A thread keeps the accumulators of one chunk of taps while it visits its share of the tiles.
// The grid holds `splits` blocks for each chunk and each block of lanes.
extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks)
    depthwise_wgrad(const Element* __restrict__ x, const Element* __restrict__ y,
                    float* __restrict__ partials, unsigned splits) {
  constexpr unsigned kLaneBlocks = kSchedule.lane_blocks(), kChunks = kSchedule.chunks();
  constexpr UnsignedIndex kTiles = kSchedule.tiles();
  const unsigned lane_block = blockIdx.x % kLaneBlocks;
  const unsigned chunk_number = blockIdx.x / kLaneBlocks % kChunks;
  const UnsignedIndex split = blockIdx.x / (kLaneBlocks * kChunks);

  const Index channel = FirstChannel(lane_block, threadIdx.x % kLanes);
  x += kSchedule.source_width > 1 ? channel : channel / kWidth;
  y += kSchedule.tiled_width > 1 ? channel : channel / kWidth;

  Vector<kVector> accumulators[kTaps] = {};
  UnsignedIndex number = channel < kChannels ? split * kSlots + threadIdx.x / kLanes : kTiles;
#pragma unroll 1
  for (; number < kTiles; number += splits * kSlots) {
    const Tile chunk = Tile::Numbered(number).Chunk(chunk_number);
    if (chunk.HasWork()) AddTile(x, y, chunk, accumulators);
  }
  WritePartials(accumulators, lane_block, chunk_number, partials + split * kParts * kWeights,
                [&](int tap, int v) INLINE {
                  return ExactSum(x + v % kSourceVector, y + v,
                                  split * kSlots + threadIdx.x / kLanes, splits * kSlots,
                                  chunk_number, tap);
                });
}

}  // namespace jcc::depthwise
