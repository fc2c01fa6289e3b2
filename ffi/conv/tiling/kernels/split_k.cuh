// The second kernel of a weight gradient. Its sums have a fixed order.
#pragma once

#include "jit/kernels/vector.cuh"
#include "specialisation.h"

namespace jcc {

// Adds up the `rows` partial sums of each weight.
extern "C" __global__ void __launch_bounds__(kSumThreads)
    sum_partials(const float* __restrict__ partials, Result* __restrict__ weights, unsigned rows) {
  __shared__ float sums[kSumThreads];
  const long long weight = 1LL * blockIdx.x * kSumColumns + threadIdx.x % kSumColumns;
  float sum = 0;
  constexpr unsigned kRowStep = kSumThreads / kSumColumns, kLoadsInFlight = 8;
#pragma unroll 1
  for (unsigned first = threadIdx.x / kSumColumns; first < rows;
       first += kLoadsInFlight * kRowStep) {
    float loaded[kLoadsInFlight];
#pragma unroll
    for (unsigned i = 0; i < kLoadsInFlight; ++i) {
      const unsigned row = first + i * kRowStep;
      loaded[i] = row < rows && weight < kWeights ? partials[row * kWeights + weight] : 0;
    }
#pragma unroll
    for (float value : loaded) sum += value;
  }
#pragma unroll
  for (unsigned half = kSumThreads / 2; half >= kSumColumns; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) sums[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += sums[threadIdx.x + half];
  }
  if (threadIdx.x < kSumColumns && weight < kWeights) Store(weights + weight, Vector<1>{sum});
}

}  // namespace jcc
