// A region's sums: in a thread, then in parts in the workspace, and then in all. Every step adds in
// a fixed order, so the bits repeat.
#pragma once

#include "specialisation.h"  // Written by region/source.cc.

namespace jcc {

constexpr unsigned kEachSum = (1u << kSums) - 1;
constexpr int kPartColumns = kSumColumnCount ? kSumColumnCount : 1;

// Moments have two columns: the sums of the values and of their squares. Those are in double,
// which has digits to spare when the square of the mean is taken off.
constexpr bool IsMoments(int sum) { return kMoments >> sum & 1; }
constexpr int ColumnOfSum(int sum) { return sum + BitsOf(kMoments % (1u << sum)); }

// The partial sums of one channel.
struct alignas(kPartColumns % 2 ? sizeof(PartialSum) : 2 * sizeof(PartialSum)) Part {
  PartialSum at[kPartColumns];
};

// One channel's sums in one thread. Moments are taken about one of the values, or their squares
// would cancel in float when the mean is large.
struct RunningSums {
  float origin[kMaxSums] = {}, first[kMaxSums] = {}, second[kMaxSums] = {};

  template <int N>
  INLINE void Centre(const Values<N>& values, int i) {
    ForEachBit<kMoments>([&]<int j>() INLINE { CentreOne<j>(values.terms[j].at[i]); });
  }
  template <int j>
  INLINE void CentreOne(float value) {
    origin[j] = IsFinite(value) ? value : 0;
  }

  template <int N>
  INLINE void Add(const Values<N>& values, int i, bool counts = true) {
    ForEachBit<kEachSum>([&]<int j>() INLINE { AddOne<j>(values.terms[j].at[i], counts); });
  }
  template <int j>
  INLINE void AddOne(float value, bool counts = true) {
    const float term = !counts ? 0 : IsMoments(j) ? value - origin[j] : value;
    first[j] += term;
    if constexpr (IsMoments(j)) second[j] = fmaf(term, term, second[j]);
  }

  INLINE Part Close(unsigned count) const {
    Part part;
    ForEachBit<kEachSum>([&]<int j>() INLINE {
      constexpr int kColumn = ColumnOfSum(j);
      part.at[kColumn] = first[j];
      if constexpr (IsMoments(j)) {
        const double centre = origin[j], sum = count * centre + first[j];
        part.at[kColumn] = sum;
        part.at[kColumn + 1] = second[j] + centre * (sum + first[j]);
      }
    });
    return part;
  }
};

// A thread's N adjacent channels.
template <int N>
struct ThreadSums {
  RunningSums at[N];
  unsigned count = 0;

  INLINE void Add(const Values<N>& values) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (count == 0) at[i].Centre(values, i);
      at[i].Add(values, i);
    }
    ++count;
  }

  // All kThreads of a block call this, and it writes the block's `parts` from the channel `first`
  // on. Each of so many lanes has its own channels, and has a thread in every slot.
  template <int kThreads>
  INLINE void Merge(Part* parts, unsigned first, unsigned channels, unsigned lane, unsigned lanes,
                    unsigned slot, unsigned slots) const {
    __shared__ PartialSum staged[N][kThreads];
#pragma unroll
    for (int column = 0; column < kSumColumnCount; ++column) {
      if (column > 0) __syncthreads();
#pragma unroll
      for (int i = 0; i < N; ++i) staged[i][slot * lanes + lane] = at[i].Close(count).at[column];
      __syncthreads();
      for (unsigned c = threadIdx.x; c < N * lanes && first + c < channels; c += kThreads) {
        double sum = 0;  // So long a chain in float would lose more than a tree does.
        for (unsigned i = 0; i < slots * lanes; i += lanes) sum += staged[c % N][i + c / N];
        parts[first + c].at[column] = sum;
      }
    }
  }
};

#if JCC_HAS_SUMS
struct Total {
  double at[kPartColumns];

  INLINE void Add(const auto& other) {
#pragma unroll
    for (int column = 0; column < kPartColumns; ++column) at[column] += other.at[column];
  }

  // Writes element `index` of the results, once all `positions` are in.
  INLINE void Finish(float* const (&results)[6], unsigned index, long long positions) const {
    ForEachBit<kEachSum>([&]<int j>() INLINE {
      constexpr int kColumn = ColumnOfSum(j), kResult = kColumn + BitsOf(kRemainders % (1u << j));
      if constexpr (IsMoments(j)) {
        const double mean = at[kColumn] / positions;
        const double variance = at[kColumn + 1] / positions - mean * mean;
        results[kResult][index] = mean;
        results[kResult + 1][index] = variance < 0 ? 0 : variance;
        if constexpr (kRemainders >> j & 1)
          results[kResult + 2][index] = mean - static_cast<float>(mean);
      } else {
        results[kResult][index] = at[kColumn];
      }
    });
  }
};

// Adds up `count` parts that lie `step` apart. The first `width` threads of a block get a total.
// Each of those has a channel, and helpers in so many `slots`.
INLINE inline Total AddParts(const Part* parts, unsigned count, unsigned step, unsigned channel,
                             unsigned channels, unsigned width, unsigned slots) {
  constexpr unsigned kLoadsInFlight = sizeof(Part) > 16 ? 4 : 8;
  __shared__ Total totals[1024];
  Total own{};
#pragma unroll 1
  for (unsigned start = threadIdx.x / width; start < count; start += kLoadsInFlight * slots) {
    Part loaded[kLoadsInFlight] = {};
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      if (start + i * slots < count && channel < channels)
        loaded[i] = parts[1ull * (start + i * slots) * step * channels + channel];
    }
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) own.Add(loaded[i]);
  }
  for (unsigned half = slots / 2 * width; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x < half) own.Add(totals[threadIdx.x + half]);
  }
  return own;
}

// Merges each run of `length` parts into its first.
extern "C" __global__ void __launch_bounds__(1024)
    region_runs(Part* parts, unsigned count, unsigned length, unsigned channels, unsigned width,
                unsigned slots) {
  const unsigned columns = (channels + width - 1) / width, runs = (count + length - 1) / length;
  const unsigned channel = blockIdx.x % columns * width + threadIdx.x % width;
  const unsigned row = blockIdx.x / columns / runs, start = blockIdx.x / columns % runs * length;
  parts += (1ull * row * count + start) * channels;
  const unsigned taken = count - start < length ? count - start : length;
  const Total total = AddParts(parts, taken, 1, channel, channels, width, slots);
  if (threadIdx.x >= width || channel >= channels) return;
#pragma unroll
  for (int column = 0; column < kPartColumns; ++column)
    parts[channel].at[column] = total.at[column];
}

// Adds up a row's `count` parts, which have been merged in runs if their `length` is more than 1.
extern "C" __global__ void __launch_bounds__(1024)
    region_total(const Part* __restrict__ parts, float* r0, float* r1, float* r2, float* r3,
                 float* r4, float* r5, long long positions, unsigned count, unsigned length,
                 unsigned channels, unsigned width, unsigned slots) {
  const unsigned columns = (channels + width - 1) / width, row = blockIdx.x / columns;
  const unsigned channel = blockIdx.x % columns * width + threadIdx.x % width;
  const Total total = AddParts(parts + 1ull * row * count * channels, (count + length - 1) / length,
                               length, channel, channels, width, slots);
  if (threadIdx.x >= width || channel >= channels) return;
  total.Finish({r0, r1, r2, r3, r4, r5}, row * channels + channel, positions);
}
#endif

}  // namespace jcc
