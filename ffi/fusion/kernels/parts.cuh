// The parts in which a kernel leaves a norm's sums, and the kernels that add them up in a fixed
// order. A part has a Partial for each channel, and then one that holds how many positions it
// covers.
#pragma once

#include "fusion/kernels/finish.cuh"

namespace jcc {

// For moments, the mean and the sum of squared deviations from it.
#if JCC_KEEPS_REMAINDERS
struct Partial {
  float first, second, remainder;  // The last is what rounding has taken off the mean.

  INLINE static Partial Of(float origin, float offset, float second) {
    const float mean = origin + offset;
    return {mean, second, offset - (mean - origin)};
  }
};
#else
struct alignas(8) Partial {
  float first, second;
  static constexpr float remainder = 0;

  INLINE static Partial Of(float origin, float offset, float second) {
    return {origin + offset, second};
  }
};
#endif

#if JCC_REDUCES
// In double, plain sums of squares have digits to spare.
struct Total {
  double first, second, positions;

  INLINE float remainder() const {
    return JCC_KEEPS_REMAINDERS ? first - static_cast<float>(first) : 0;
  }
};

// Of `count` parts that lie `step` apart, for the first `width` threads of a block. Each of those
// has a channel, and helpers in so many `slots`.
INLINE inline Total AddParts(const Partial* parts, unsigned count, unsigned step, unsigned channel,
                             unsigned channels, unsigned width, unsigned slots) {
  constexpr unsigned kLoadsInFlight = 8;
  __shared__ Total totals[1024];
  Total own{};
#pragma unroll 1
  for (unsigned start = threadIdx.x / width; start < count; start += kLoadsInFlight * slots) {
    Partial loaded[kLoadsInFlight] = {}, covered[kLoadsInFlight] = {};
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      if (start + i * slots >= count || channel >= channels) continue;
      const Partial* part = parts + 1ull * (start + i * slots) * step * (channels + 1);
      loaded[i] = part[channel];
      if (kTakesMoments) covered[i] = part[channels];
    }
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      const double weight = !kTakesMoments ? 1 : step > 1 ? covered[i].second : covered[i].first;
      double first = loaded[i].first;
      if (JCC_KEEPS_REMAINDERS) first += loaded[i].remainder;
      const double sum = weight * first;
      own.first += sum;
      own.second += loaded[i].second + (kTakesMoments ? sum * first : 0);
      own.positions += weight;
    }
  }
  for (unsigned half = slots / 2 * width; half >= width; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) totals[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x >= half) continue;
    const Total& other = totals[threadIdx.x + half];
    own = {own.first + other.first, own.second + other.second, own.positions + other.positions};
  }
  if (kTakesMoments && own.positions > 0) {
    own.first /= own.positions;
    own.second -= own.positions * own.first * own.first;
    if (own.second < 0) own.second = 0;
  }
  return own;
}

// Merges each run of `length` parts into its first. Other blocks may still be reading that one's
// own positions, so the run's go beside them.
extern "C" __global__ void __launch_bounds__(1024)
    reduction_runs(Partial* parts, unsigned count, unsigned length, unsigned channels,
                   unsigned width, unsigned slots) {
  const unsigned columns = (channels + width - 1) / width, runs = (count + length - 1) / length;
  const unsigned channel = blockIdx.x % columns * width + threadIdx.x % width;
  const unsigned row = blockIdx.x / columns / runs, start = blockIdx.x / columns % runs * length;
  parts += (1ull * row * count + start) * (channels + 1);
  const unsigned taken = count - start < length ? count - start : length;
  const Total total = AddParts(parts, taken, 1, channel, channels, width, slots);
  if (threadIdx.x >= width || channel >= channels) return;
  parts[channel] = Partial::Of(total.first, total.remainder(), total.second);
  if (channel == 0) parts[channels].second = total.positions;
}

// Of a row's `count` parts, which have been merged in runs if their `length` is more than 1.
extern "C" __global__ void __launch_bounds__(1024)
    reduction_total(const Partial* __restrict__ parts, float* __restrict__ first_sums,
                    float* __restrict__ second_sums, float* __restrict__ remainders, unsigned count,
                    unsigned length, unsigned channels, unsigned width, unsigned slots) {
  const unsigned columns = (channels + width - 1) / width, row = blockIdx.x / columns;
  const unsigned channel = blockIdx.x % columns * width + threadIdx.x % width;
  const Total total =
      AddParts(parts + 1ull * row * count * (channels + 1), (count + length - 1) / length, length,
               channel, channels, width, slots);
  if (threadIdx.x >= width || channel >= channels) return;
  first_sums[row * channels + channel] = total.first;
  second_sums[row * channels + channel] =
      kTakesMoments ? total.second / total.positions : total.second;
  if (JCC_KEEPS_REMAINDERS) remainders[row * channels + channel] = total.remainder();
}
#endif

}  // namespace jcc
