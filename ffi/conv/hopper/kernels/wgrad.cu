// The weight gradient, and the kernel that adds up its splits in a fixed order. wgrad_schedule.h
// has the words.
#include "conv/hopper/kernels/pipeline.cuh"
#include "jit/kernels/vector.cuh"
#include "specialisation.h"

namespace jcc::hopper {

constexpr Wgrad g = kSchedule;
constexpr unsigned kColumns = g.columns(), kTiles = g.tiling.counts.volume();
constexpr int kXRowBytes = g.x_block * kElementBytes, kYRowBytes = g.y_block * kElementBytes;
constexpr unsigned kFours = g.n() / 8;  // Of one thread and one MMA.

static_assert(g.tiling.tile.volume() % kK == 0, "a tile is whole steps along K");
static_assert(g.input_tile % g.x_block == 0 && g.output_tile % g.y_block == 0);
static_assert(g.n() % 8 == 0 && g.n() <= 256, "wgmma has no other N");
static_assert(g.shared_bytes() <= kSharedBytes);

using Stages = Pipeline<g.stages, g.stage_bytes()>;

INLINE inline const Mma& MmaOf(int set, int warpgroup, int r) {
  return kMmas[(set * g.consumers + warpgroup) * g.mmas + r];
}

INLINE inline void LoadTiles(Stages pipeline, const TensorMap& x,
                             const TensorMap* const (&ys)[kYMaps], unsigned splits) {
  const Column column = g.ColumnOf(blockIdx.x % kColumns);
  const TapSet set = kSets[column.set];
#pragma unroll 1
  for (unsigned tile = blockIdx.x / kColumns; tile < kTiles; tile += splits, pipeline.Next()) {
    Point corner = g.tiling.Corner(tile), in_y = corner;
    unsigned axes = 0;
#pragma unroll
    for (int i = 1; i < kAxes; ++i) {
      constexpr Wgrad own = g;
      if (!own.overlap.at[i] ||
          corner.at[i] < (own.tiling.counts.at[i] - 1) * own.tiling.tile.at[i])
        continue;
      corner.at[i] -= own.overlap.at[i];
      in_y.at[i] = -own.overlap.at[i];
      axes |= 1 << (i - 1);
    }
    const TensorMap* y = ys[0];
#pragma unroll
    for (unsigned i = 1; i < kYMaps; ++i) y = axes == i ? ys[i] : y;
    pipeline.Acquire(set.patches * g.x_boxes() * g.x_box_bytes() + g.y_boxes() * g.y_box_bytes());
#pragma unroll 1
    for (int patch = 0; patch < set.patches; ++patch) {
      const Point first =
          InMap(Place(corner, g.stride, kOffsets[set.first_patch + patch]), g.stride);
#pragma unroll
      for (int i = 0; i < g.x_boxes(); ++i) {
        TmaLoad(pipeline.data() + g.XOffset(patch * g.x_boxes() + i), x, pipeline.full_barrier(),
                column.input + i * g.x_block, first.at);
      }
    }
#pragma unroll
    for (int i = 0; i < g.y_boxes(); ++i) {
      TmaLoad(pipeline.data() + g.YOffset(i), *y, pipeline.full_barrier(),
              column.output + i * g.y_block, in_y.at);
    }
  }
}

// Stores a thread's accumulators 4 * i to 4 * i + 3 of an MMA in the weight gradient.
INLINE inline void Scatter(const Column& column, const Mma& mma, unsigned thread, unsigned i,
                           const float* four, Result* weights) {
#pragma unroll
  for (int e = 0; e < 4; e += 1 + g.x_is_m) {
    const unsigned m = thread / 32 * 16 + e / 2 * 8 + thread % 32 / 4;
    const unsigned n = i * 8 + thread % 4 * 2 + e % 2;
    const int slab = mma.slabs[g.x_is_m ? m / g.x_block : i * 8 / g.x_block];
    const int input = column.input + slab % g.input_tile + (g.x_is_m ? m : n) % g.x_block;
    const int output = column.output + mma.output + (g.x_is_m ? n : m);
    if (slab < 0 || input >= g.inputs || output >= g.outputs) continue;
    Result* address = weights + (slab / g.input_tile * g.inputs + input) * g.outputs + output;
    if constexpr (g.x_is_m) {
      Store(address, Vector<2>{four[e], four[e + 1]});
    } else {
      Store(address, Vector<1>{four[e]});
    }
  }
}

// The low words of the MMAs' descriptors, for a stage at 0.
struct Operands {
  unsigned x[g.mmas], y[g.mmas];
};

template <int kPixel = 0>
INLINE inline void MultiplyTile(float (&accumulators)[g.mmas][g.n() / 2], const Operands& operands,
                                unsigned stage) {
  constexpr int kRow = g.tiling.RowOf(kPixel), kNextGroup = g.tiling.RowOf(kPixel + kGroup) - kRow;
#pragma unroll
  for (int r = 0; r < g.mmas; ++r) {
    const auto x = Descriptor(operands.x[r] + stage + LowWord(kRow * kXRowBytes),
                              kNextGroup * kXRowBytes, kXRowBytes);
    const auto y = Descriptor(operands.y[r] + stage + LowWord(kPixel * kYRowBytes),
                              kGroup * kYRowBytes, kYRowBytes);
    Wgmma<true, true>(accumulators[r], g.x_is_m ? x : y, g.x_is_m ? y : x);
  }
  if constexpr (kPixel + kK < g.tiling.tile.volume()) {
    MultiplyTile<kPixel + kK>(accumulators, operands, stage);
  }
}

INLINE inline void Compute(int warpgroup, Stages pipeline, Result* weights, float* partials,
                           unsigned splits) {
  const Column column = g.ColumnOf(blockIdx.x % kColumns);
  Operands operands;
#pragma unroll
  for (int r = 0; r < g.mmas; ++r) {
    const Mma& mma = MmaOf(column.set, warpgroup, r);
    operands.x[r] = LowWord(mma.x_offset, mma.x_step);
    operands.y[r] =
        LowWord(g.YOffset(g.x_is_m ? 0 : mma.output / g.y_block), Aligned(g.y_box_bytes()));
  }
  constexpr int kOwnFours = g.fours() / g.consumers;
  partials += 4 * (1LL * blockIdx.x * g.fours() + warpgroup * kOwnFours + threadIdx.x % kWarpgroup);

#pragma unroll 1
  for (unsigned tile = blockIdx.x / kColumns; tile < kTiles;) {
    const bool adds = kTiles > g.run && tile >= splits;
    float accumulators[g.mmas][g.n() / 2] = {};
    Held held;
    Pin(accumulators);
#pragma unroll 1
    for (int i = 0; i < g.run && tile < kTiles; ++i, tile += splits, pipeline.Next()) {
      pipeline.AwaitFull();
      WgmmaFence();
      MultiplyTile(accumulators, operands, LowWord(pipeline.data()));
      WgmmaCommit();
      // With a second consumer to keep the tensor cores busy, it is better to free the stage at
      // once.
      if constexpr (g.consumers > 1) held = {pipeline.empty_barrier()};
      WgmmaWait<g.consumers == 1>();
      held.Release();
      if constexpr (g.consumers == 1) held = {pipeline.empty_barrier()};
    }
    WgmmaWait<0>();
    held.Release();
    Pin(accumulators);
#pragma unroll
    for (int i = 0; i < g.mmas * kFours; ++i) {
      const float* own = accumulators[i / kFours] + i % kFours * 4;
      if constexpr (g.is_direct) {
        Scatter(column, MmaOf(column.set, warpgroup, i / kFours), threadIdx.x % kWarpgroup,
                i % kFours, own, weights);
      } else {
        float* address = partials + 4 * kWarpgroup * i;
        Vector<4> four = Load<4>(address, adds);
#pragma unroll
        for (int e = 0; e < 4; ++e) four.at[e] += own[e];
        Store(address, four);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(g.team().threads(), 1)
    hopper_wgrad(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap y0,
                 const __grid_constant__ TensorMap y1, const __grid_constant__ TensorMap y2,
                 const __grid_constant__ TensorMap y3, const __grid_constant__ TensorMap y4,
                 const __grid_constant__ TensorMap y5, const __grid_constant__ TensorMap y6,
                 const __grid_constant__ TensorMap y7, Result* weights, float* partials,
                 unsigned splits) {
  const Stages pipeline{SharedMemory(), SharedMemory() + g.stages * g.stage_bytes()};
  pipeline.Init(g.consumers * kWarps);
  FenceProxyAsync();
  __syncthreads();

  constexpr Team kTeam = g.team();
  const int warpgroup = Uniform(threadIdx.x / kWarpgroup);
  if (warpgroup < g.consumers) {
    if constexpr (kTeam.trades()) TakeRegisters<kTeam.consumer_registers()>();
    Compute(warpgroup, pipeline, weights, partials, splits);
  } else {
    if constexpr (kTeam.trades()) KeepRegisters<kTeam.producer_registers()>();
    if (threadIdx.x % kWarpgroup == 0)
      LoadTiles(pipeline, x, {&y0, &y1, &y2, &y3, &y4, &y5, &y6, &y7}, splits);
  }
}

// The second kernel of split-K. kSharers threads add up the splits of each four accumulators.
extern "C" __global__ void __launch_bounds__(kSumBlock)
    hopper_sum(const float* __restrict__ partials, Result* __restrict__ weights, unsigned splits) {
  constexpr unsigned kAcross = kSumBlock / kSharers, kAllFours = kColumns * g.fours();
  const unsigned number = blockIdx.x * kAcross + threadIdx.x % kAcross;
  Vector<4> sum{};
#pragma unroll 1
  for (unsigned first = threadIdx.x / kAcross; first < splits; first += kInFlight * kSharers) {
    Vector<4> loaded[kInFlight];
#pragma unroll
    for (unsigned i = 0; i < kInFlight; ++i) {
      const unsigned split = first + i * kSharers;
      loaded[i] = Load<4>(partials + 4 * (1LL * split * kAllFours + number),
                          split < splits && number < kAllFours);
    }
#pragma unroll
    for (unsigned i = 0; i < 4 * kInFlight; ++i) sum.at[i % 4] += loaded[i / 4].at[i % 4];
  }
  if constexpr (kSharers > 1) {
    __shared__ Vector<4> shares[kSumBlock];
    shares[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x >= kAcross) return;
#pragma unroll
    for (unsigned i = 4; i < 4 * kSharers; ++i) {
      sum.at[i % 4] += shares[threadIdx.x + i / 4 * kAcross].at[i % 4];
    }
  }
  if (number >= kAllFours) return;
  const Column column = g.ColumnOf(number / g.fours());
  const unsigned i = number % g.fours() / kWarpgroup;
  Scatter(column, MmaOf(column.set, 0, i / kFours), number % kWarpgroup, i % kFours, sum.at,
          weights);
}

}  // namespace jcc::hopper
