// Shared memory and tensor-core instructions, which need compute capability 8.0. The PTX manual has
// their layouts. In the comments, lane 4 * g + t is "(g, t)".
#pragma once

#include "jit/kernels/instructions.cuh"

namespace jcc {

INLINE inline unsigned SharedMemory() {
  extern __shared__ __align__(1024) char memory[];
  return __cvta_generic_to_shared(memory);
}

// Starts to copy 16 bytes, which are zeros unless `valid`. In that case alone `from` is read. They
// pass through the L1 cache if they are `kReadAgain`.
template <bool kReadAgain = false>
INLINE inline void CpAsync(unsigned to, const void* from, bool valid) {
#define JCC_CP_ASYNC(cache)                                                      \
  asm volatile("cp.async." cache ".shared.global [%0], [%1], 16, %2;" ::"r"(to), \
               "l"(__cvta_generic_to_global(from)), "r"(valid ? 16 : 0)          \
               : "memory")
  if constexpr (kReadAgain) {
    JCC_CP_ASYNC("ca");
  } else {
    JCC_CP_ASYNC("cg");
  }
}

// Ends a batch of this thread's copies.
INLINE inline void CpAsyncCommit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all but the latest `kPending` batches.
template <int kPending>
INLINE inline void CpAsyncWait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices. Lanes 8 * i to 8 * i + 7 name the rows of matrix i. Of that, (g, t) gets
// elements 2 * t and 2 * t + 1 of row g, or of column g if `kTransposed`.
template <bool kTransposed>
INLINE inline void Ldmatrix(unsigned (&m)[4], unsigned row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row));
  }
}

// c += a * b, for a of 16 x 16 and b of 16 x 8. With k for the pair 2 * t and 2 * t + 1, (g, t) has
// a[g][k], a[g + 8][k], a[g][k + 8], a[g + 8][k + 8];  b[k][g], b[k + 8][g];  c[g][k], c[g + 8][k].
#define JCC_MMA_SYNC(Type, suffix)                                                      \
  INLINE inline void MmaSync(Type, float (&c)[4], const unsigned (&a)[4], unsigned b0,  \
                             unsigned b1) {                                             \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." suffix "." suffix             \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));       \
  }
JCC_MMA_SYNC(float16, "f16")
JCC_MMA_SYNC(bfloat16, "bf16")

}  // namespace jcc
