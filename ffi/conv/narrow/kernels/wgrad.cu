// The weight gradient. A warp sums, for some taps, x's slab transposed times y's slab over all of
// its block's tiles. Every sum has a fixed order, so the result is reproducible.
#include "conv/narrow/kernels/tile.cuh"
#include "conv/tiling/kernels/split_k.cuh"

namespace jcc::narrow {

constexpr unsigned kOwnTaps = (kTaps + kSharers - 1) / kSharers;
constexpr unsigned kOutputSlabs = kTiled.channels / kSlab;
constexpr unsigned kSourceBytes = kSource.bytes();
constexpr bool kIsRagged = kSchedule.is_ragged();
constexpr unsigned kZeros = kSchedule.shared_bytes() - kChunkBytes;

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks())
    narrow_wgrad(const Element* __restrict__ x, const Element* __restrict__ y,
                 float* __restrict__ partials, unsigned splits) {
  const unsigned slab = threadIdx.x / 32 % kSlabs, first_tap = threadIdx.x / 32 / kSlabs * kOwnTaps;
  // `output` counts within the block, and `input` within the group.
  const unsigned output = slab % kOutputSlabs * kSlab, input = slab / kOutputSlabs * kSlab;
  const unsigned input_bytes = (output / kTiledWidth * kSourceWidth + input) * kElementBytes;
  auto has_tap = [&](unsigned i) INLINE { return kTaps % kSharers == 0 || first_tap + i < kTaps; };
  float accumulators[kOwnTaps][2][4] = {};

  auto start = [&](unsigned to, Position corner) INLINE {
    StartSource(to, x, corner);
    StartPatch(to + kSourceBytes, kTiled, y, kH.tiled_size, kW.tiled_size, kTiledChannels, corner);
  };
  if (threadIdx.x == 0) CpAsync(SharedMemory() + kZeros, x, false);
  ForEachTile(
      splits, start, []() INLINE {},
      [&](unsigned patch, Position corner) INLINE {
#pragma unroll 2
        for (unsigned fragment = 0; fragment < kFragments; ++fragment) {
          const unsigned n = LanePosition(fragment), row = patch + input_bytes + SourceBytes(n);
          const unsigned cotangents = patch + kSourceBytes + Position::InTile(n).BytesInto(kTiled) +
                                      output * kElementBytes + LaneBytes();
          // Where y has no such position, x must be zero too, or its NaNs would reach further taps.
          const bool exists =
              !kIsRagged || (n < kPositions &&
                             (corner + Position::InTile(n)).IsInside(kH.tiled_size, kW.tiled_size));
          const unsigned zeros = SharedMemory() + kZeros;
          unsigned b[4];
          Ldmatrix<true>(b, exists ? cotangents : zeros);
#pragma unroll
          for (unsigned i = 0; i < kOwnTaps; ++i) {
            if (!has_tap(i)) continue;
            unsigned m[4];
            Ldmatrix<true>(m, exists ? row + TapBytes(first_tap + i) : zeros);
            const unsigned a[4] = {m[0], m[2], m[1], m[3]};
            MmaSync(Element{}, accumulators[i][0], a, b[0], b[1]);
            MmaSync(Element{}, accumulators[i][1], a, b[2], b[3]);
          }
        }
      });

  const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  partials += blockIdx.x / kColumns * kWeights + blockIdx.x % kColumns * kTiled.channels + output;
#pragma unroll
  for (unsigned i = 0; i < kOwnTaps; ++i) {
#pragma unroll
    for (unsigned j = 0; j < 4; ++j) {
      constexpr int kInputs = StoredInputs(kSourceWidth);
      const unsigned own = input + j / 2 * 8 + g;
      if (!has_tap(i) || !AreLinked(own, j % 2 * 8 + 2 * t)) continue;
      const long long row = (first_tap + i) * kInputs + own % kInputs;
      const float* pair = &accumulators[i][j % 2][j / 2 * 2];
      Store(partials + row * kTiledChannels + j % 2 * 8 + 2 * t, Vector<2>{pair[0], pair[1]});
    }
  }
}

}  // namespace jcc::narrow
