// Shared memory and tensor-core instructions, which need compute capability 8.0. The PTX manual has
// their layouts. In the comments, lane 4 * g + t is "(g, t)".
#pragma once

#include "jit/kernels/instructions.cuh"

namespace jcc {

INLINE inline unsigned SharedMemory() {
  extern __shared__ __align__(1024) char memory[];
  return __cvta_generic_to_shared(memory);
}

// The object at an address in shared memory.
template <typename T>
INLINE inline T& Shared(unsigned address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// Starts to copy 4, 8 or 16 bytes, which are zeros unless `valid`. In that case alone `from` is
// read. With `kPrefetches`, the L2 cache fetches the whole line, for copies of its other bytes that
// follow.
template <int kBytes = 16, bool kPrefetches = false>
INLINE inline void CpAsync(unsigned to, const void* from, bool valid) {
#define JCC_CP_ASYNC(qualifiers)                                                         \
  asm volatile("cp.async." qualifiers " [%0], [%1], %2, %3;" ::"r"(to),                  \
               "l"(__cvta_generic_to_global(from)), "n"(kBytes), "r"(valid ? kBytes : 0) \
               : "memory")
  if constexpr (kBytes < 16) {  // These cannot bypass the L1 cache.
    JCC_CP_ASYNC("ca.shared.global");
  } else if constexpr (kPrefetches) {
    JCC_CP_ASYNC("cg.shared.global.L2::128B");
  } else {
    JCC_CP_ASYNC("cg.shared.global");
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

// In TF32, K is 8, and (g, t) has k = t and t + 4 in place of the pairs.
INLINE inline void MmaSync(float, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// A word as MmaSync takes it. The tensor cores would truncate a float32, so it is rounded to TF32.
template <typename T>
INLINE inline unsigned AsOperand(T, unsigned word) {
  if constexpr (sizeof(T) == 4) {
#if __CUDA_ARCH__ >= 900
    asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#else
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
#endif
  }
  return word;
}

// The low halves of two words as one, or their `high` halves.
INLINE inline unsigned Interleave(unsigned first, unsigned second, bool high) {
  return __byte_perm(first, second, high ? 0x7632 : 0x5410);
}

}  // namespace jcc
