// The forward pass and the input gradient. fprop_dgrad_schedule.h has the words.
//
// Two warpgroups take the block's jobs in turns, so that one multiplies while the other finishes.
// Of the third, one thread loads patches, one loads weights, and one stores.
#include "conv/hopper/kernels/pipeline.cuh"
#include "conv/hopper/kernels/slices.cuh"
#include "specialisation.h"

namespace jcc::hopper {

constexpr Gather g = kGather;
constexpr int kRowBytes = g.row_bytes();

using Patches = Ring<g.patch_stages, Aligned(g.patch_bytes())>;
using Weights = Ring<g.weight_stages, Aligned(g.weight_bytes())>;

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

INLINE inline void LoadPatches(Patches ring, const TensorMap& source, unsigned blocks) {
#pragma unroll 1
  for (unsigned i = 0; i < g.Jobs(blockIdx.x, blocks); ++i) {
    const Job job = g.JobOf(blockIdx.x, blocks, i);
    EachPatch(job, [&](const Patch& patch, int chunk) {
      const Point first = Place(job.corner, g.source_step, patch.offset);
      ring.Claim(g.patch_bytes());
      LoadBox(ring.data(), source, ring.filled(), chunk * g.chunk, first.at);
      ring.Next();
    });
  }
}

INLINE inline void LoadWeights(Weights ring, const TensorMap& weights, unsigned blocks) {
  auto load = [&](int first_tap, int taps, int chunk, int channel) {
#pragma unroll 1
    for (int tap = first_tap; tap < first_tap + taps; ++tap, ring.Next()) {
      ring.Claim(g.weight_bytes());
#pragma unroll
      for (int c = 0; c < g.channels; c += g.weight_block()) {
        const int input = chunk * g.chunk, output = channel + c;
        LoadBox(ring.data() + c * kRowBytes, weights, ring.filled(),
                g.weights_across ? output : input,
                {g.weights_across ? input : output, kTaps[tap].index, 0, 0});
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

// For one chunk.
INLINE inline void MultiplyTap(Sums& sums, unsigned pixels, unsigned weights) {
  constexpr int kGroupBytes = g.group_rows * kRowBytes;
  constexpr int kWeightRowBytes = g.weights_across ? g.weight_block() * g.element_bytes : kRowBytes;
  constexpr int kWeightTermBytes = g.weights_across ? 16 * kWeightRowBytes : kTermBytes;
  const unsigned first_pixel = LowWord(pixels);
  const unsigned first_weight = LowWord(weights, g.weights_across * g.chunk * kWeightRowBytes);
  BeginProducts();
#pragma unroll
  for (int k = 0; k < kRowBytes / kTermBytes; ++k) {
#pragma unroll
    for (int r = 0; r < g.products(); ++r) {
      const int pixel = k * kTermBytes + g.pixels_are_m * r * kM / kGroup * kGroupBytes;
      const int weight = k * kWeightTermBytes + !g.pixels_are_m * r * kM * kRowBytes;
      const auto x = Descriptor(first_pixel + LowWord(pixel), kGroupBytes, kRowBytes);
      const auto w =
          Descriptor(first_weight + LowWord(weight), kGroup * kWeightRowBytes, kWeightRowBytes);
      if constexpr (g.pixels_are_m) {
        Multiply<false, g.weights_across>(sums[r], x, w);
      } else {
        Multiply<g.weights_across, false>(sums[r], w, x);
      }
    }
  }
  CommitProducts();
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
                           const Slices& slices, unsigned turns, const Bias* bias,
                           const TallyTensors& tallied, unsigned blocks) {
  // A product of few columns is over before a loop has found the next.
  constexpr int kUnrolled = g.alike_taps && g.alike_taps <= 9 && g.n() < 128 ? g.alike_taps : 1;
#pragma unroll 1
  for (unsigned i = warpgroup; i < g.Jobs(blockIdx.x, blocks); i += 2) {
    if (i > 0) Skip(g.JobOf(blockIdx.x, blocks, i - 1), patches, weights);
    const Job job = g.JobOf(blockIdx.x, blocks, i);
    Sums sums = {};
    Held held_patch, held_weights;
    Pin(sums);
    Await(turns + warpgroup * kBarrierBytes, (i / 2 ^ warpgroup ^ 1) % 2);
    EachPatch(job, [&](const Patch& patch, int chunk) {
      patches.AwaitFilled();
#pragma unroll kUnrolled
      for (int t = 0; t < (g.alike_taps ? g.alike_taps : patch.taps); ++t) {
        const int shift = kTaps[g.alike_taps ? t : patch.first_tap + t].shift;
        if constexpr (g.resident) weights.stage = chunk * g.taps + patch.first_tap + t;
        if (!g.resident || i < 2) weights.AwaitFilled();
        MultiplyTap(sums, patches.data() + shift * kRowBytes, weights.data());
        if (!g.resident || t == 0) {
          AwaitProducts<1>();
          held_patch.Release();
        }
        if constexpr (!g.resident) {
          held_weights.Release();
          held_weights = {weights.drained()};
          weights.Next();
        }
      }
      held_patch = {patches.drained()};
      patches.Next();
    });
    Arrive(turns + (warpgroup ^ 1) * kBarrierBytes, IsFirstLane());
    AwaitProducts<0>();
    held_patch.Release();
    held_weights.Release();
    Pin(sums);
    slices.Write(sums, i, job, bias, tallied);
    if (g.resident && i < 2) {  // Later jobs do not wait, and may need weights that this did not.
#pragma unroll 1
      for (weights.stage = 0; weights.stage < g.weight_stages; ++weights.stage) {
        weights.AwaitFilled();
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(g.team().threads(), 1) hopper_fprop_dgrad(
    const __grid_constant__ TensorMap source, const __grid_constant__ TensorMap weights,
    const __grid_constant__ TensorMap result, const __grid_constant__ TensorMap residual,
    const __grid_constant__ TensorMap input, const __grid_constant__ TensorMap output,
    const Bias* bias, const float* centre, const float* scale, const float* shift, Partial* parts,
    unsigned blocks) {
  const unsigned memory = SharedMemory(), turns = memory + g.barriers_at();
  const Patches patch_ring{memory, turns + 2 * kBarrierBytes};
  const Weights weight_ring{memory + g.weights_at(), patch_ring.barriers + Patches::kBarriersBytes};
  const Slices slices(memory + g.slices_at(), weight_ring.barriers + Weights::kBarriersBytes);
  patch_ring.Init(kWarps);
  weight_ring.Init(kWarps);
  slices.Init();
  if (threadIdx.x < 2) InitBarrier(turns + threadIdx.x * kBarrierBytes, kWarps);
  PublishShared();
  __syncthreads();

  constexpr Team kTeam = g.team();
  const int warp = Uniform(threadIdx.x / 32);
  if (warp < 2 * kWarps) {
    if constexpr (kTeam.trades()) TakeRegisters<kTeam.multiplier_registers()>();
    Compute(warp / kWarps, patch_ring, weight_ring, slices, turns, bias,
            {nullptr, nullptr, {centre, scale, shift}, parts}, blocks);
  } else {
    if constexpr (kTeam.trades()) KeepRegisters<kTeam.copier_registers()>();
    if (!IsFirstLane()) return;
    if (warp % kWarps == 0) LoadPatches(patch_ring, source, blocks);
    if (warp % kWarps == 1) LoadWeights(weight_ring, weights, blocks);
    if (warp % kWarps == 2) slices.Serve({result, residual, input, output}, blocks);
  }
}

}  // namespace jcc::hopper
