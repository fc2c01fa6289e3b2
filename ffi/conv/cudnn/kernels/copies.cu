// Copies that put an operand into the layout or the dtype that cuDNN wants.
#include "jit/kernels/instructions.cuh"
#include "specialisation.h"  // Written by copies.cc.

namespace jcc::cudnn {

template <typename To, typename From>
INLINE inline To Convert(From value) {
  if constexpr (sizeof(To) == sizeof(From)) {
    return value;
  } else {
    return Widen(From{}, value.bits, false);
  }
}

// A block takes a square of the matrix through shared memory, so that both its reads and its writes
// coalesce. The square's rows are one element longer, to lie in different banks.
extern "C" __global__ void __launch_bounds__(kThreads)
    cudnn_transpose(const Element* __restrict__ from, Element* __restrict__ to, unsigned rows,
                    unsigned columns) {
  __shared__ Element square[kSide][kSide + 1];
  const unsigned across = (columns + kSide - 1) / kSide;
  const unsigned top = blockIdx.x / across * kSide, left = blockIdx.x % across * kSide;
  const unsigned x = threadIdx.x % kSide;
#pragma unroll
  for (unsigned i = 0; i < kSide; i += kThreads / kSide) {
    const unsigned y = i + threadIdx.x / kSide;
    if (top + y < rows && left + x < columns) square[y][x] = from[(top + y) * columns + left + x];
  }
  __syncthreads();
#pragma unroll
  for (unsigned i = 0; i < kSide; i += kThreads / kSide) {
    const unsigned y = i + threadIdx.x / kSide;
    if (left + y < columns && top + x < rows) {
      to[(left + y) * rows + top + x] = square[x][y];
    }
  }
}

// A thread loads all of its elements before it stores any.
extern "C" __global__ void __launch_bounds__(kThreads)
    cudnn_widen(const Element* __restrict__ from, Wide* __restrict__ to, long long count) {
  const long long first = 1LL * blockIdx.x * kThreads * kRounds + threadIdx.x;
  Element values[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (first + i * kThreads < count) values[i] = from[first + i * kThreads];
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    if (first + i * kThreads < count) to[first + i * kThreads] = Convert<Wide>(values[i]);
  }
}

}  // namespace jcc::cudnn
