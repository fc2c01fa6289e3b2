// A region as a kernel of its own. Its input, if it has one, lies in `result`.
#include "region/kernels/output.cuh"

namespace jcc::region {

// A block takes a few channels of a row, and every `splits`-th step along its positions. It goes
// from the end, which the kernel before has left in the cache, to the start, where the next will
// begin. If it sees all the terms of its sums, it `finishes` them, and leaves no parts.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    region_separate(Result* result, JCC_REGION_PARAMETERS, long long positions, unsigned channels,
                    unsigned lanes, unsigned splits, unsigned finishes, float* r0, float* r1,
                    float* r2, float* r3, float* r4, float* r5) {
  const unsigned columns = (channels / kVector + lanes - 1) / lanes, slots = kThreads / lanes;
  const unsigned part = blockIdx.x / columns, row = part / splits, slot = threadIdx.x / lanes;
  const unsigned first = blockIdx.x % columns * lanes * kVector;
  const unsigned channel = first + threadIdx.x % lanes * kVector;
  const RegionTensors tensors = JCC_REGION_TENSORS;
  OperandValues<kVector> operands;
  tensors.LoadSmall(operands, row * channels, channel < channels ? channel : 0);
  ThreadSums<kVector> sums;

  const unsigned step = kLoads * slots;
  long long position = slot < slots && channel < channels ? positions - 1 - slot : -1;
  for (position -= 1ll * (part % splits) * step; position >= 0; position -= 1ll * splits * step) {
    const long long start = (row * positions + position) * channels + channel;
    Words<Result, kVector> input[kLoads] = {};
    Fetched<kVector> whole[kLoads];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const long long at = position >= i * slots ? start - 1ll * i * slots * channels : start;
      if constexpr (Epilogue::kReadsInput) input[i] = Fetch<kVector>(result + at, true);
      whole[i] = {tensors, at, true};
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (position < i * slots) break;
      const long long at = start - 1ll * i * slots * channels;
      whole[i].UnpackInto(operands);
      const Values<kVector> values = Epilogue::Run(Unpack(input[i]), operands);
      sums.Add(values);
      if constexpr (Epilogue::kStoresFirst) Store(result + at, values.stored[0]);
      if constexpr (Epilogue::kStoresSecond) Store(second_result + at, values.stored[1]);
    }
  }
#if JCC_HAS_SUMS
  __shared__ Part own[kMaxLanes * kVector];
  static_assert(kMaxLanes * kVector <= kThreads);
  Part* const block_parts = finishes ? own : parts + 1ull * part * channels + first;
  sums.Merge<kThreads>(block_parts, 0, channels - first, threadIdx.x % lanes, lanes, slot, slots);
  // Each thread has merged the channel with its own number.
  if (finishes && threadIdx.x < lanes * kVector && first + threadIdx.x < channels) {
    Total total{};
    total.Add(own[threadIdx.x]);
    total.Finish({r0, r1, r2, r3, r4, r5}, row * channels + first + threadIdx.x, positions);
  }
#endif
}

}  // namespace jcc::region
