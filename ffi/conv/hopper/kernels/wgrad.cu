// The weight gradient, and the kernel that adds up its splits in a fixed order. wgrad_schedule.h
// defines the terms.
#include "conv/hopper/kernels/pipeline.cuh"
#include "jit/kernels/vector.cuh"
#include "specialisation.h"
#if JCC_IS_TF32
#include "conv/hopper/kernels/wgrad_tf32.cuh"
#else
#include "conv/hopper/kernels/wgrad_16bit.cuh"
#endif

namespace jcc::hopper {

constexpr Wgrad g = kSchedule;
constexpr unsigned kColumns = g.columns(), kTiles = g.tiling.counts.volume();
constexpr unsigned kFours = g.n() / 8;  // Of one thread and one MMA.

static_assert(g.tiling.tile.volume() % g.k() == 0, "a tile is whole steps along K");
static_assert(g.input_tile % g.x_block == 0 && g.output_tile % g.y_block == 0);
static_assert(g.n() % 8 == 0 && g.n() <= 256, "wgmma has no other N");
static_assert(g.shared_bytes() <= kSharedBytes);

using Stages = Pipeline<g.stages, g.stage_bytes()>;

// In TF32, one lane of each transposing warp arrives here.
INLINE inline unsigned TransposedBarrier(const Stages& pipeline, unsigned stage) {
  return pipeline.barriers + Stages::kBarriersBytes + stage * kBarrierBytes;
}

INLINE inline void LoadTiles(Stages pipeline, PieceMaps<g.x_cut> x,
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
        x.Load(pipeline.data() + g.XOffset(patch * g.x_boxes() + i), pipeline.full_barrier(),
               column.input + i * g.x_block, first);
      }
    }
#pragma unroll
    for (int i = 0; i < g.y_boxes(); ++i) {
      TmaLoad(pipeline.data() + g.YOffset(i), *y, pipeline.full_barrier(),
              column.output + i * g.y_block, in_y.at);
    }
  }
}

#if JCC_IS_TF32
INLINE inline void TransposeTiles(Stages pipeline, unsigned thread, unsigned splits) {
#pragma unroll 1
  for (unsigned tile = blockIdx.x / kColumns; tile < kTiles; tile += splits, pipeline.Next()) {
    pipeline.AwaitFull();
    TransposeTile(pipeline.data(), thread);
    FenceProxyAsync();
    SyncWarp();
    Arrive(TransposedBarrier(pipeline, pipeline.stage), IsFirstLane());
  }
}
#endif

INLINE inline void Compute(int warpgroup, Stages pipeline, Result* weights, float* partials,
                           unsigned splits) {
  // With a second consumer to keep the tensor cores busy, it is better to free a stage at once.
  constexpr bool kRunsAhead = g.consumers == 1 && !g.is_tf32();
  const Column column = g.ColumnOf(blockIdx.x % kColumns);
  const Mmas mmas(column, warpgroup);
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
      if constexpr (g.is_tf32())
        Await(TransposedBarrier(pipeline, pipeline.stage), pipeline.parity);
      mmas.Issue(accumulators, pipeline.data());
      if constexpr (!kRunsAhead) held = {pipeline.empty_barrier()};
      WgmmaWait<kRunsAhead>();
      held.Release();
      if constexpr (kRunsAhead) held = {pipeline.empty_barrier()};
    }
    WgmmaWait<0>();
    held.Release();
    Pin(accumulators);
#pragma unroll
    for (int i = 0; i < g.mmas * kFours; ++i) {
      float* address = partials + 4 * kWarpgroup * i;
      Vector<4> four = Load<4>(address, adds);
#pragma unroll
      for (int e = 0; e < 4; ++e)
        four.at[e] += accumulators[i / kFours][Mmas::InFour(i % kFours, e)];
      if constexpr (g.is_direct) {
        Mmas::Scatter(column, warpgroup, i / kFours, threadIdx.x % kWarpgroup, i % kFours, four,
                      weights);
      } else {
        Store(address, four);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(g.warpgroups().threads(), 1)
    hopper_wgrad(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap x_rest,
                 const __grid_constant__ TensorMap y0, const __grid_constant__ TensorMap y1,
                 const __grid_constant__ TensorMap y2, const __grid_constant__ TensorMap y3,
                 const __grid_constant__ TensorMap y4, const __grid_constant__ TensorMap y5,
                 const __grid_constant__ TensorMap y6, const __grid_constant__ TensorMap y7,
                 Result* weights, float* partials, unsigned splits) {
  const Stages pipeline{SharedMemory(), SharedMemory() + g.stages * g.stage_bytes()};
  pipeline.Init(g.consumers * kWarps);
#if JCC_IS_TF32
  if (threadIdx.x < g.stages) InitBarrier(TransposedBarrier(pipeline, threadIdx.x), kTransposers);
#endif
  FenceProxyAsync();
  __syncthreads();

  constexpr Warpgroups kWarpgroups = g.warpgroups();
  const int warpgroup = Uniform(threadIdx.x / kWarpgroup);
  if (warpgroup < g.consumers) {
    if constexpr (kWarpgroups.moves_registers()) SetmaxnregInc<kWarpgroups.consumer_registers()>();
    Compute(warpgroup, pipeline, weights, partials, splits);
  } else {
    if constexpr (kWarpgroups.moves_registers()) SetmaxnregDec<kWarpgroups.producer_registers()>();
    const unsigned thread = threadIdx.x % kWarpgroup;
    if (thread == 0)
      LoadTiles(pipeline, {x, x_rest}, {&y0, &y1, &y2, &y3, &y4, &y5, &y6, &y7}, splits);
#if JCC_IS_TF32
    if (thread >= 32) TransposeTiles(pipeline, thread - 32, splits);
#endif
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
  Mmas::Scatter(column, i / kFours / g.mmas, i / kFours % g.mmas, number % kWarpgroup, i % kFours,
                sum, weights);
}

}  // namespace jcc::hopper
