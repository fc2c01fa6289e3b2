// The two sums of a norm, taken as values pass through a kernel. fusion/reduction.h says what they
// are.
#pragma once

#include "fusion/kernels/parts.cuh"

namespace jcc {

constexpr bool kReduces = kTakesMoments || kTakesGradientSums;

struct Coefficients {
  const float *centre, *scale, *shift;
};

// What a kernel needs for a reduction, beside the values.
struct ReductionTensors {
  const Input* input;
  const Result* output;
  Coefficients coefficients;
  Partial* parts;
};
#define JCC_REDUCTION_PARAMETERS                                                     \
  const Input *reduction_input, const Result *reduction_output, const float *centre, \
      const float *scale, const float *shift, Partial *parts
#define JCC_REDUCTION_TENSORS \
  ReductionTensors { reduction_input, reduction_output, {centre, scale, shift}, parts }

// One channel's sums in one thread. Moments are taken about one of the values, or their squares
// would cancel when the mean is large.
struct Reduction {
  float centre = 0, scale = 0, shift = 0, first = 0, second = 0;

  INLINE void Start(const Coefficients& given, unsigned row, unsigned channel, unsigned channels) {
    if (kTakesGradientSums && channel < channels) {
      const unsigned at = row * channels + channel;
      centre = given.centre[at], scale = given.scale[at], shift = given.shift[at];
    }
  }

  INLINE float TimesDerivative(float value, float input, float output) const {
    const float z = kReadsOutput ? output : fmaf(input - centre, scale, shift);
    return Tangent<kDerivative, KernelMath>(z, kDerivativeSlope, value);
  }

  INLINE void Add(float value, float input, bool counts = true) {
    const float deviation = counts ? (kTakesMoments ? value : input) - centre : 0;
    const float term = kTakesMoments ? deviation : counts ? value : 0;
    first += term;
    second = fmaf(term, deviation, second);
  }

  INLINE Partial Close(unsigned count) const {
    if (!kTakesMoments) return {first, second};
    if (count == 0) return {0, 0};
    const float offset = first / count;
    return Partial::Of(centre, offset, fmaf(-first, offset, second));
  }
};

// A thread's N adjacent channels.
template <int N>
struct Reductions {
  Reduction at[N];
  unsigned count = 0;

  INLINE void Start(const Coefficients& given, unsigned row, unsigned channel, unsigned channels) {
#pragma unroll
    for (int i = 0; i < N; ++i) at[i].Start(given, row, channel + i, channels);
  }

  // Returns what is to be stored. If it is, the sums are those of the rounded values.
  template <bool kIsStored>
  INLINE Vector<N> Take(Vector<N> values, const Vector<N>& inputs, const Vector<N>& outputs) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (kTakesGradientSums)
        values.at[i] = at[i].TimesDerivative(values.at[i], inputs.at[i], outputs.at[i]);
    }
    if constexpr (kIsStored) values = Rounded<Result>(values);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (kTakesMoments && count == 0) at[i].centre = values.at[i];
      at[i].Add(values.at[i], inputs.at[i]);
    }
    ++count;
    return values;
  }

  // By all kThreads of a block, which writes its `part` from the channel `first` on. Each of so
  // many lanes has its own channels, and has a thread in every slot.
  template <int kThreads>
  INLINE void Merge(Partial* part, unsigned first, unsigned channels, unsigned lane, unsigned lanes,
                    unsigned slot, unsigned slots) const {
    __shared__ Partial partials[N][kThreads];
    __shared__ float counts[kThreads];
    const unsigned own = slot * lanes + lane;
    counts[own] = count;
#pragma unroll
    for (int i = 0; i < N; ++i) partials[i][own] = at[i].Close(count);
    __syncthreads();
    for (unsigned c = threadIdx.x; c < N * lanes && first + c < channels; c += kThreads) {
      const Partial* each = partials[c % N] + c / N;
      const float origin = kTakesMoments ? each->first : 0;
      float total = 0, sum = 0, second = 0;
      for (unsigned i = 0; i < slots * lanes; i += lanes) {
        const float weight = kTakesMoments ? counts[i + c / N] : 1;
        total += weight;
        sum = fmaf(weight, each[i].first - origin + each[i].remainder, sum);
        second += each[i].second;
      }
      if (kTakesMoments) {
        sum = total > 0 ? sum / total : 0;
        for (unsigned i = 0; i < slots * lanes; i += lanes) {
          const float distance = each[i].first - origin + each[i].remainder - sum;
          second = fmaf(counts[i + c / N] * distance, distance, second);
        }
      }
      part[first + c] = Partial::Of(origin, sum, second);
      if (first + c == 0) part[channels] = {total, 0};
    }
  }
};

// An `Output` that also reduces what it stores, in a single row.
template <int N>
struct ReducingOutput : Output {
  const Input* input;
  const Result* output;
  Reductions<N> reductions;

  INLINE ReducingOutput(const Output& whole, const ReductionTensors& tensors, long long channel,
                        unsigned channels)
      : Output(whole.From(channel)),
        input(kTakesGradientSums ? tensors.input + channel : nullptr),
        output(kReadsOutput ? tensors.output + channel : nullptr) {
    reductions.Start(tensors.coefficients, 0, channel, channels);
  }

  // What the reduction reads at one position. A load between two stores would wait for memory
  // alone.
  struct Known {
    Words<Input, N> input;
    Words<Result, N> output;
  };
  INLINE Known FetchKnown(const Result* address, bool valid) const {
    Known known{};
    if constexpr (kTakesGradientSums) known.input = Fetch<N>(input + (address - result), valid);
    if constexpr (kReadsOutput) known.output = Fetch<N>(output + (address - result), valid);
    return known;
  }

  INLINE void Finish(Result* address, Vector<N> sum, const Known& known = {}) {
    sum = Value(address, sum);
    if constexpr (kReduces) {
      sum = reductions.template Take<true>(sum, Unpack(known.input), Unpack(known.output));
    }
    Store(address, sum);
  }
};

}  // namespace jcc
