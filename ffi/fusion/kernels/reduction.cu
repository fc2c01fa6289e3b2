// A reduction as a kernel of its own. `stored` may be `values`.
#include "fusion/kernels/reduction.cuh"

namespace jcc::fusion {

// A block takes a few channels of a row, and every `splits`-th step along its positions. It goes
// from the end, which the kernel before has left in the cache, to the start, where the next will
// begin.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    reduction_separate(const Result* values, const Result* __restrict__ other, Result* stored,
                       JCC_REDUCTION_PARAMETERS, long long positions, unsigned channels,
                       unsigned lanes, unsigned splits) {
  const unsigned columns = (channels / kVector + lanes - 1) / lanes, slots = kThreads / lanes;
  const unsigned part = blockIdx.x / columns, row = part / splits, slot = threadIdx.x / lanes;
  const unsigned first = blockIdx.x % columns * lanes * kVector;
  const unsigned channel = first + threadIdx.x % lanes * kVector;
  Reductions<kVector> reductions;
  reductions.Start({centre, scale, shift}, row, channel, channels);

  const unsigned step = kLoads * slots;
  long long position = slot < slots && channel < channels ? positions - 1 - slot : -1;
  for (position -= 1ll * (part % splits) * step; position >= 0; position -= 1ll * splits * step) {
    const long long start = (row * positions + position) * channels + channel;
    Words<Result, kVector> value[kLoads], addend[kLoads] = {}, output[kLoads] = {};
    Words<Input, kVector> input[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const bool exists = position >= i * slots;
      const long long at = exists ? start - 1ll * i * slots * channels : start;
      value[i] = Fetch<kVector>(values + at, true);
      if constexpr (kHasResidual) addend[i] = Fetch<kVector>(other + at, true);
      if constexpr (kTakesGradientSums) input[i] = Fetch<kVector>(reduction_input + at, true);
      if constexpr (kReadsOutput) output[i] = Fetch<kVector>(reduction_output + at, true);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (position < i * slots) break;
      Vector<kVector> sum = Unpack(value[i]);
      const Vector<kVector> more = Unpack(addend[i]);
#pragma unroll
      for (int j = 0; j < kVector * kHasResidual; ++j) sum.at[j] += more.at[j];
      sum = reductions.Take<kStores>(sum, Unpack(input[i]), Unpack(output[i]));
      if constexpr (kStores) Store(stored + start - 1ll * i * slots * channels, sum);
    }
  }
  reductions.Merge<kThreads>(parts + 1ull * part * (channels + 1), first, channels,
                             threadIdx.x % lanes, lanes, slot, slots);
}

}  // namespace jcc::fusion
