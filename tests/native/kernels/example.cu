// The kernels of ../example.cc. Each block takes a row.
#include "specialisation.h"

extern "C" __global__ void copy_plain(const float* matrix, float* copy, unsigned columns) {
  const unsigned at = blockIdx.x * columns + threadIdx.x;
  if (threadIdx.x < columns) copy[at] = matrix[at];
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
struct alignas(64) TensorMap {
  char opaque[128];
};

extern "C" __global__ void copy_mapped(const __grid_constant__ TensorMap matrix, float* copy,
                                       unsigned columns) {
  __shared__ __align__(128) float row[kMaxColumns];
  __shared__ unsigned long long arrival;
  const unsigned to = __cvta_generic_to_shared(row), barrier = __cvta_generic_to_shared(&arrival);
  if (threadIdx.x == 0) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; fence.proxy.async;"
        "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;"
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%2], [%3, {%4, %5}], [%0];" ::"r"(barrier),
        "r"(4 * kMaxColumns), "r"(to), "l"(&matrix), "r"(0), "r"(blockIdx.x)
        : "memory");
  }
  __syncthreads();
  for (unsigned tries = 0, done = 0; !done; ++tries) {
    if (tries == 1 << 16) __trap();  // Rather than hang the GPU.
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], 0; selp.u32 %0, 1, 0, p; }"
        : "=r"(done)
        : "r"(barrier)
        : "memory");
  }
  if (threadIdx.x < columns) copy[blockIdx.x * columns + threadIdx.x] = row[threadIdx.x];
}
#endif

extern "C" __global__ void sum_rows(const float* matrix, float* sums, long long columns) {
  float sum = 0;
  for (long long i = 0; i < columns; ++i) sum += matrix[blockIdx.x * columns + i];
  sums[blockIdx.x] = sum;
}
