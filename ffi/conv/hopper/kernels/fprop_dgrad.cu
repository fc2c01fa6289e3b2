// The forward pass and the input gradient. fprop_dgrad_schedule.h defines the terms.
//
// Two warpgroups take the block's jobs in turns, so that one multiplies while the other finishes.
// Of the third, one thread loads patches, one loads weights, and one stores.
#include "conv/hopper/kernels/pipeline.cuh"
#include "conv/hopper/kernels/slices.cuh"
#include "specialisation.h"

namespace jcc::hopper {

constexpr FpropDgrad g = kSchedule;
constexpr int kRowBytes = g.row_bytes();

static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128, "TMA has no other swizzles");
static_assert(g.n() % 8 == 0 && g.n() <= 256, "wgmma has no other N");
static_assert(g.positions >= g.tiling.tile.volume() && g.channels % g.slice() == 0);
static_assert(g.shared_bytes() <= kSharedBytes);

using Patches = Pipeline<g.patch_stages, Aligned(g.patch_bytes())>;
using Weights = Pipeline<g.weight_stages, Aligned(g.weight_bytes())>;

// Calls `visit(patch, first channel)` in the order that all parties keep to.
INLINE inline void EachPatch(const Job& job, auto visit) {
  const int first = kPhases[job.phase].first_patch, count = kPhases[job.phase].patches;
#pragma unroll 1
  for (int chunk = 0; chunk < g.chunks(); ++chunk) {
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      if (g.Needs(job, kPatches[first + i])) visit(kPatches[first + i], chunk);
    }
  }
}

INLINE inline void LoadPatches(Patches pipeline, PieceMaps<g.source_cut> source, unsigned blocks) {
#pragma unroll 1
  for (unsigned i = 0; i < g.Jobs(blockIdx.x, blocks); ++i) {
    const Job job = g.JobOf(blockIdx.x, blocks, i);
    EachPatch(job, [&](const Patch& patch, int chunk) {
      const Point first = InMap(Place(job.corner, g.source_step, patch.offset), g.source_step);
      pipeline.Acquire(g.patch_bytes());
      source.Load(pipeline.data(), pipeline.full_barrier(), chunk * g.chunk, first);
      pipeline.Next();
    });
  }
}

INLINE inline void LoadWeights(Weights pipeline, const TensorMap& weights, unsigned blocks) {
  auto load = [&](int first_tap, int taps, int chunk, int channel) {
#pragma unroll 1
    for (int tap = first_tap; tap < first_tap + taps; ++tap, pipeline.Next()) {
      pipeline.Acquire(g.weight_bytes());
#pragma unroll
      for (int c = 0; c < g.channels; c += g.weight_block()) {
        const int input = chunk * g.chunk, output = channel + c;
        TmaLoad(pipeline.data() + c * kRowBytes, weights, pipeline.full_barrier(),
                g.mn_major_weights ? output : input,
                {g.mn_major_weights ? input : output, kTaps[tap].index, 0, 0});
      }
    }
  };
  if constexpr (g.resident) {
#pragma unroll 1
    for (int chunk = 0; chunk < g.chunks(); ++chunk) load(0, g.taps, chunk, 0);
  } else {
#pragma unroll 1
    for (unsigned i = 0; i < g.Jobs(blockIdx.x, blocks); ++i) {
      const Job job = g.JobOf(blockIdx.x, blocks, i);
      EachPatch(job, [&](const Patch& patch, int chunk) {
        load(patch.first_tap, patch.taps, chunk, job.channel);
      });
    }
  }
}

// Issues the MMAs of one tap over one chunk of channels.
INLINE inline void MultiplyTap(Accumulators& accumulators, unsigned pixels, unsigned weights) {
  constexpr int kGroupBytes = g.group_rows * kRowBytes;
  constexpr int kWeightRowBytes =
      g.mn_major_weights ? g.weight_block() * g.element_bytes : kRowBytes;
  constexpr int kWeightKBytes = g.mn_major_weights ? 16 * kWeightRowBytes : kKBytes;
  const unsigned first_pixel = LowWord(pixels);
  const unsigned first_weight = LowWord(weights, g.mn_major_weights * g.chunk * kWeightRowBytes);
  WgmmaFence();
#pragma unroll
  for (int k = 0; k < kRowBytes / kKBytes; ++k) {
#pragma unroll
    for (int r = 0; r < g.mmas(); ++r) {
      const int pixel = k * kKBytes + g.pixels_are_m * r * kM / kGroup * kGroupBytes;
      const int weight = k * kWeightKBytes + !g.pixels_are_m * r * kM * kRowBytes;
      const auto x = Descriptor(first_pixel + LowWord(pixel), kGroupBytes, kRowBytes);
      const auto w =
          Descriptor(first_weight + LowWord(weight), kGroup * kWeightRowBytes, kWeightRowBytes);
      if constexpr (g.pixels_are_m) {
        Wgmma<false, g.mn_major_weights>(accumulators[r], x, w);
      } else {
        Wgmma<g.mn_major_weights, false>(accumulators[r], w, x);
      }
    }
  }
  WgmmaCommit();
}

// Passes over the stages of the other warpgroup's job.
INLINE inline void Skip(const Job& job, Patches& patches, Weights& weights) {
  unsigned count = 0, taps = 0;
#pragma unroll 1
  for (int i = 0; i < kPhases[job.phase].patches; ++i) {
    const Patch& patch = kPatches[kPhases[job.phase].first_patch + i];
    if (g.Needs(job, patch)) ++count, taps += patch.taps;
  }
  patches.Skip(count * g.chunks());
  if constexpr (!g.resident) weights.Skip(taps * g.chunks());
}

INLINE inline void Compute(unsigned warpgroup, Patches patches, Weights weights,
                           const Slices& slices, unsigned turns, const RegionTensors& tensors,
                           Part* parts, unsigned blocks) {
  // An MMA of few columns is over before a loop has found the next.
  constexpr int kUnrolled = g.alike_taps && g.alike_taps <= 9 && g.n() < 128 ? g.alike_taps : 1;
#pragma unroll 1
  for (unsigned i = warpgroup; i < g.Jobs(blockIdx.x, blocks); i += 2) {
    if (i > 0) Skip(g.JobOf(blockIdx.x, blocks, i - 1), patches, weights);
    const Job job = g.JobOf(blockIdx.x, blocks, i);
    Accumulators accumulators = {};
    Held held_patch, held_weights;
    Pin(accumulators);
    Await(turns + warpgroup * kBarrierBytes, (i / 2 ^ warpgroup ^ 1) % 2);
    EachPatch(job, [&](const Patch& patch, int chunk) {
      patches.AwaitFull();
#pragma unroll kUnrolled
      for (int t = 0; t < (g.alike_taps ? g.alike_taps : patch.taps); ++t) {
        const int shift = kTaps[g.alike_taps ? t : patch.first_tap + t].shift;
        if constexpr (g.resident) weights.stage = chunk * g.taps + patch.first_tap + t;
        if (!g.resident || i < 2) weights.AwaitFull();
        MultiplyTap(accumulators, patches.data() + shift * kRowBytes, weights.data());
        if (!g.resident || t == 0) {
          WgmmaWait<1>();
          held_patch.Release();
        }
        if constexpr (!g.resident) {
          held_weights.Release();
          held_weights = {weights.empty_barrier()};
          weights.Next();
        }
      }
      held_patch = {patches.empty_barrier()};
      patches.Next();
    });
    Arrive(turns + (warpgroup ^ 1) * kBarrierBytes, IsFirstLane());
    WgmmaWait<0>();
    held_patch.Release();
    held_weights.Release();
    Pin(accumulators);
    slices.Write(accumulators, i, job, tensors, parts);
    if (g.resident && i < 2) {  // Later jobs do not wait, and may need weights that this did not.
#pragma unroll 1
      for (weights.stage = 0; weights.stage < g.weight_stages; ++weights.stage) {
        weights.AwaitFull();
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(g.warpgroups().threads(), 1) hopper_fprop_dgrad(
    const __grid_constant__ TensorMap source, const __grid_constant__ TensorMap source_rest,
    const __grid_constant__ TensorMap weights, const __grid_constant__ TensorMap result,
    const __grid_constant__ TensorMap result_rest, const __grid_constant__ TensorMap second,
    const __grid_constant__ TensorMap whole0, const __grid_constant__ TensorMap whole1,
    const __grid_constant__ TensorMap whole2, const __grid_constant__ TensorMap whole3,
    const __grid_constant__ TensorMap operand_rest, JCC_REGION_PARAMETERS, unsigned blocks) {
  if (threadIdx.x == 2 * kWarpgroup) {
    PrefetchTensorMap(source);
    PrefetchTensorMap(weights);
    PrefetchTensorMap(result);
  }
  const unsigned memory = SharedMemory(), turns = memory + g.barriers_at();
  const Patches patch_pipeline{memory, turns + 2 * kBarrierBytes};
  const Weights weight_pipeline{memory + g.weights_at(),
                                patch_pipeline.barriers + Patches::kBarriersBytes};
  const Slices slices(memory + g.slices_at(), weight_pipeline.barriers + Weights::kBarriersBytes);
  patch_pipeline.Init(kWarps);
  weight_pipeline.Init(kWarps);
  slices.Init();
  if (threadIdx.x < 2) InitBarrier(turns + threadIdx.x * kBarrierBytes, kWarps);
  FenceProxyAsync();
  __syncthreads();

  constexpr Warpgroups kWarpgroups = g.warpgroups();
  const int warp = Uniform(threadIdx.x / 32);
  if (warp < 2 * kWarps) {
    if constexpr (kWarpgroups.moves_registers()) SetmaxnregInc<kWarpgroups.consumer_registers()>();
    Compute(warp / kWarps, patch_pipeline, weight_pipeline, slices, turns, JCC_REGION_TENSORS,
            parts, blocks);
  } else {
    if constexpr (kWarpgroups.moves_registers()) SetmaxnregDec<kWarpgroups.producer_registers()>();
    if (!IsFirstLane()) return;
    if (warp % kWarps == 0) LoadPatches(patch_pipeline, {source, source_rest}, blocks);
    if (warp % kWarps == 1) LoadWeights(weight_pipeline, weights, blocks);
    if (warp % kWarps == 2)
      slices.Serve(
          {{result, result_rest}, second, {&whole0, &whole1, &whole2, &whole3}, operand_rest},
          blocks);
  }
}

}  // namespace jcc::hopper
