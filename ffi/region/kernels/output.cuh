// Runs a region on N adjacent channels whose sums are complete and still float, in a kernel that
// reads the operands and stores the results from registers.
#pragma once

#include "region/kernels/sums.cuh"

namespace jcc {

struct RegionTensors {
  const void* operands[kMaxOperands];
  Result* second_result;

  template <int j>
  INLINE const typename OperandType<j>::Type* operand() const {
    return static_cast<const typename OperandType<j>::Type*>(operands[j]);
  }

  // `row_start` counts only for the operands that go by row.
  template <int N>
  INLINE void LoadSmall(OperandValues<N>& loaded, long long row_start, long long channel) const {
    ForEachBit<Epilogue::kSmall>([&]<int j>() INLINE {
      loaded.at[j] = Load<N>(operand<j>() + (kByRow >> j & 1) * row_start + channel, true);
    });
  }
};

// The whole operands at one position, still packed. A kernel fetches them early, as a load between
// two stores would wait for memory alone.
template <int N>
struct Fetched {
  unsigned words[kMaxOperands][N];

  INLINE Fetched() {}
  INLINE Fetched(const RegionTensors& tensors, long long index, bool valid) {
    ForEachBit<Epilogue::kWhole>([&]<int j>() INLINE {
      if constexpr (kBits >> j & 1) {
        static_assert(8 % N == 0);
        words[j][0] = Fetch<1>(tensors.operand<j>() + (index >> 3), valid).at[0] >> (index & 7);
      } else {
        const auto packed = Fetch<N>(tensors.operand<j>() + index, valid);
#pragma unroll
        for (unsigned i = 0; i < sizeof(packed) / 4; ++i) words[j][i] = packed.at[i];
      }
    });
  }

  INLINE void UnpackInto(OperandValues<N>& operands) const {
    ForEachBit<Epilogue::kWhole>([&]<int j>() INLINE {
      if constexpr (kBits >> j & 1) {
#pragma unroll
        for (int i = 0; i < N; ++i) operands.at[j].at[i] = (words[j][0] & 1u << i) != 0;
      } else {
        Words<typename OperandType<j>::Type, N> packed;
#pragma unroll
        for (unsigned i = 0; i < sizeof(packed) / 4; ++i) packed.at[i] = words[j][i];
        operands.at[j] = Unpack(packed);
      }
    });
  }
};

// The result and the region's tensors, from a thread's first channel on.
struct Output {
  Result* result;
  RegionTensors tensors;
  long long channel = 0;

  INLINE Output From(long long first) const { return {result + first, tensors, channel + first}; }

  // `address` is that channel of `result` at some position. Returns what is to be stored there.
  template <int N>
  INLINE Vector<N> Value(const Result* address, const Vector<N>& sum) const {
    constexpr unsigned long long kRowElements = kRowPositions * kRowChannels;
    OperandValues<N> operands;
    tensors.LoadSmall(operands, kOperandRows > 1 ? Index(address) / kRowElements * kRowChannels : 0,
                      channel);
    return Run(address, sum, operands, {tensors, Index(address), true}).stored[0];
  }

  INLINE long long Index(const Result* address) const { return address - result + channel; }

  template <int N>
  INLINE Values<N> Run(const Result* address, const Vector<N>& sum, OperandValues<N>& operands,
                       const Fetched<N>& whole) const {
    whole.UnpackInto(operands);
    const Values<N> values = Epilogue::Run(sum, operands);
    if constexpr (Epilogue::kStoresSecond)
      Store(tensors.second_result + Index(address), values.stored[1]);
    return values;
  }
};

// An `Output` that also takes the sums, of a single row.
template <int N>
struct SummingOutput : Output {
  ThreadSums<N> sums;
  OperandValues<N> operands;

  INLINE SummingOutput(const Output& whole, long long first) : Output(whole.From(first)) {
    if constexpr (kSums > 0) tensors.LoadSmall(operands, 0, channel);
  }

  INLINE Fetched<N> FetchAt(const Result* address, bool valid) const {
    return kSums > 0 ? Fetched<N>(tensors, Index(address), valid) : Fetched<N>();
  }

  INLINE void Finish(Result* address, const Vector<N>& sum, const Fetched<N>& whole) {
    if constexpr (kSums > 0) {
      const Values<N> values = Run(address, sum, operands, whole);
      sums.Add(values);
      Store(address, values.stored[0]);
    } else {
      Store(address, Value(address, sum));
    }
  }
};

}  // namespace jcc
