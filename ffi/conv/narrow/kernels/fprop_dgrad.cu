// The forward pass and the input gradient. A warp keeps the weights of its slab of the result in
// registers, as the b of MmaSync. Column n of half h stands for the slab's channel
// 2 * n + h, which leaves each lane with four adjacent channels to store.
#include "conv/narrow/kernels/tile.cuh"
#include "region/kernels/output.cuh"

namespace jcc::narrow {

constexpr int kSourceSlabs = kSourceWidth / kSlab;
constexpr bool kTransposed = kSchedule.transposed;

// A B fragment's first index is the half, and its second the first or last eight of the source's
// slab.
using Weights = unsigned[2][2];

// Links the slab of a group that starts at its channel `from`, with the result's from `to` on.
INLINE inline void LoadWeights(Weights& b, const Element* weights, unsigned tap, int from, int to) {
  constexpr long long kInputs = StoredInputs(kTransposed ? kTiledWidth : kSourceWidth);
  constexpr long long kOutputs = kTransposed ? kSourceChannels : kTiledChannels;
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  weights += (kTransposed ? kTaps - 1 - tap : tap) * kInputs * kOutputs;
  auto pair = [&](int input, int output) INLINE {
    return Fetch<2>(weights + input % kInputs * kOutputs + output, AreLinked(input, output)).at[0];
  };
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const int k = from + 8 * i + 2 * t;
    if constexpr (kTransposed) {
      const int output = to / kTiledWidth * kSourceWidth + k, input = to % kTiledWidth + 2 * g;
      b[0][i] = pair(input, output);
      b[1][i] = pair(input + 1, output);
    } else {
      const unsigned first = pair(k, to + 2 * g), second = pair(k + 1, to + 2 * g);
      b[0][i] = (first & 0xffff) | second << 16;
      b[1][i] = first >> 16 | (second & 0xffff0000);
    }
  }
}

// The zeros between merged groups turn a non-finite value into a NaN in every channel of its slab.
// So a position that has one is computed again, from the patch and with its own group's weights
// alone. `pixel` is the address of the slab at the position's first tap.
INLINE inline Vector<4> ExactSums(unsigned pixel, const Element* weights, int first_channel) {
  constexpr int kWidth = StoredInputs(1);
  Vector<4> sums{};
#pragma unroll 1
  for (unsigned i = 0; i < kTaps * kWidth; ++i) {
    const unsigned tap = i / kWidth, k = i % kWidth;
    const Element* own = weights + (kTransposed ? kTaps - 1 - tap : tap) * kWidth * kTiledChannels;
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      const int channel = first_channel + e, source = channel / kWidth * kWidth + k;
      const unsigned bits =
          Shared<unsigned short>(pixel + TapBytes(tap) + source % kSlab * kElementBytes);
      const Element* weight = kTransposed ? own + channel % kWidth * kTiledChannels + source
                                          : own + k * kTiledChannels + channel;
      sums.at[e] = fmaf(Widen(Element{}, bits, false), Load<1>(weight, true).at[0], sums.at[e]);
    }
  }
  return sums;
}

template <typename Exact>
INLINE inline void Finish(SummingOutput<4>& output, Position corner, unsigned fragment,
                          const float (&accumulators)[2][4], Exact exact) {
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const unsigned n = fragment * kFragment + 8 * i + threadIdx.x % 32 / 4;
    const Position at = corner + Position::InTile(n);
    if (n >= kPositions || !at.IsInside(kH.tiled_size, kW.tiled_size)) continue;
    Vector<4> own{accumulators[0][2 * i], accumulators[1][2 * i], accumulators[0][2 * i + 1],
                  accumulators[1][2 * i + 1]};
    if (kMergedWidth && !IsFinite(own.at[0])) own = exact(n);
    Result* address = output.result + at.Offset(kH.tiled_size, kW.tiled_size, kTiledChannels);
    output.Finish(address, own, output.FetchAt(address, true));
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks())
    narrow_fprop_dgrad(const Element* __restrict__ source, const Element* __restrict__ weights,
                       Result* __restrict__ result, JCC_REGION_PARAMETERS, unsigned splits) {
  const unsigned slab = threadIdx.x / 32 % kSlabs, sharer = threadIdx.x / 32 / kSlabs;
  const int channel = blockIdx.x % kColumns * kTiled.channels + slab * kSlab;
  const unsigned group_bytes = slab * kSlab / kTiledWidth * kSourceWidth * kElementBytes;
  SummingOutput<4> output({result, JCC_REGION_TENSORS}, channel + threadIdx.x % 4 * 4);
  Weights b[kTaps * kSourceSlabs];

  auto start = [&](unsigned to, Position corner) INLINE { StartSource(to, source, corner); };
  auto prepare = [&]() INLINE {
#pragma unroll
    for (unsigned i = 0; i < kTaps * kSourceSlabs; ++i) {
      LoadWeights(b[i], weights, i / kSourceSlabs, i % kSourceSlabs * kSlab, channel);
    }
  };
  ForEachTile(splits, start, prepare, [&](unsigned patch, Position corner) INLINE {
#pragma unroll 2
    for (unsigned fragment = sharer; fragment < kFragments; fragment += kSharers) {
      const unsigned row = patch + group_bytes + SourceBytes(LanePosition(fragment));
      float accumulators[2][4] = {};
#pragma unroll
      for (unsigned i = 0; i < kTaps * kSourceSlabs; ++i) {
        unsigned a[4];
        Ldmatrix<false>(a, row + TapBytes(i / kSourceSlabs) + i % kSourceSlabs * kSlabBytes);
        MmaSync(Element{}, accumulators[0], a, b[i][0][0], b[i][0][1]);
        MmaSync(Element{}, accumulators[1], a, b[i][1][0], b[i][1][1]);
      }
      Finish(output, corner, fragment, accumulators, [&](unsigned n) INLINE {
        return ExactSums(patch + group_bytes + Position::InTile(n).Strided().BytesInto(kSource),
                         weights, channel + threadIdx.x % 4 * 4);
      });
    }
  });
  if constexpr (kSums > 0) {
    output.sums.Merge<kThreads>(parts + 1ull * (blockIdx.x / kColumns) * kTiledChannels,
                                blockIdx.x % kColumns * kTiled.channels, kTiledChannels,
                                4 * slab + threadIdx.x % 4, 4 * kSlabs,
                                8 * sharer + threadIdx.x % 32 / 4, 8 * kSharers);
  }
}

}  // namespace jcc::narrow
