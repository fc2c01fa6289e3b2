// The instructions of sm_90a: barriers in shared memory, TMA, and MMAs by a whole
// warpgroup. The PTX manual has their layouts. Shared addresses are offsets, as in
// tensor_cores.cuh.
#pragma once

#include "jit/kernels/tensor_cores.cuh"
#include "specialisation.h"

namespace jcc {

// Takes a value that is the same in every lane. The compiler can then keep it in a register of the
// warp's.
INLINE inline int Uniform(int value) { return __shfl_sync(~0u, value, 0); }

INLINE inline void SyncWarp() { __syncwarp(); }

// Synchronises a warpgroup, on a named barrier from 1 up. Barrier 0 is the block's.
INLINE inline void SyncWarpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

// A bit for each lane.
INLINE inline unsigned Ballot(bool condition) { return __ballot_sync(~0u, condition); }
INLINE inline unsigned CountBits(unsigned bits) { return __popc(bits); }

// Sums over each four neighbouring lanes.
INLINE inline float SumOfFour(float value) {
  value += __shfl_xor_sync(~0u, value, 1);
  return value + __shfl_xor_sync(~0u, value, 2);
}

// Moves registers between warpgroups. Every thread of one must call it.
template <int kCount>
INLINE inline void SetmaxnregInc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
INLINE inline void SetmaxnregDec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// A barrier takes 8 bytes. A phase ends once `arrivals` threads and all expected bytes have come.
INLINE inline void InitBarrier(unsigned barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

INLINE inline void Arrive(unsigned barrier, bool condition = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::"r"(
          barrier),
      "r"(unsigned{condition})
      : "memory");
}

INLINE inline void ArriveAndExpectTx(unsigned barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the latest phase of that parity. The one before the first has parity 1.
// After about 20 s it traps rather than hang the GPU. It counts the ticks that it sees of a clock
// bit that flips every millisecond, so a pause of any length, as in a debugger, counts once at
// most.
INLINE inline void Await(unsigned barrier, unsigned parity) {
  asm volatile(R"({
    .reg .pred p;
    .reg .u32 ticks, now;
    mbarrier.try_wait.parity.shared.b64 p, [%0], %1;
    @p bra done;
    mov.u32 ticks, 0;
  again:
    mbarrier.try_wait.parity.shared.b64 p, [%0], %1;
    @p bra done;
    mov.u32 now, %%globaltimer_lo;
    shr.u32 now, now, 20;
    xor.b32 now, now, ticks;
    and.b32 now, now, 1;
    add.u32 ticks, ticks, now;
    setp.lt.u32 p, ticks, 20000;
    @p bra again;
    trap;
  done:
  })" ::"r"(barrier),
               "r"(parity)
               : "memory");
}

// Lets TMA see what this thread has written to shared memory.
INLINE inline void FenceProxyAsync() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// A tensor map of five axes. A tile is named by its first element, and may reach outside the
// tensor.
struct alignas(64) TensorMap {
  char opaque[128];
};

// Fetches the map ahead of its first copy.
INLINE inline void PrefetchTensorMap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Hides that the map is a kernel's parameter. NVRTC 13.0 can crash on a choice between two of
// those.
INLINE inline const TensorMap& Opaque(const TensorMap& map) {
  const TensorMap* address = &map;
  asm("" : "+l"(address));
  return *address;
}

INLINE inline void TmaLoad(unsigned to, const TensorMap& map, unsigned barrier, int first,
                           const int (&rest)[4]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(first), "r"(rest[0]), "r"(rest[1]), "r"(rest[2]), "r"(rest[3])
      : "memory");
}

INLINE inline void TmaStore(unsigned from, const TensorMap& map, int first, const int (&rest)[4]) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5, %6}], [%0];" ::
          "r"(from),
      "l"(&map), "r"(first), "r"(rest[0]), "r"(rest[1]), "r"(rest[2]), "r"(rest[3])
      : "memory");
}

// Waits until this thread's stores have left shared memory.
INLINE inline void AwaitTmaStores() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// The reverse of Ldmatrix.
template <bool kTransposed>
INLINE inline void Stmatrix(unsigned row, const unsigned (&m)[4]) {
#define JCC_STMATRIX(suffix)                                                                \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" suffix ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                            \
               : "r"(row), "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3]))
  if constexpr (kTransposed) {
    JCC_STMATRIX(".trans");
  } else {
    JCC_STMATRIX("");
  }
}

INLINE inline float LoadShared(unsigned address) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(address));
  return value;
}
INLINE inline void LoadShared(unsigned address, unsigned& first, unsigned& second) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(first), "=r"(second) : "r"(address));
}
INLINE inline unsigned LoadSharedByte(unsigned address) {
  unsigned value;
  asm volatile("ld.shared.u8 %0, [%1];" : "=r"(value) : "r"(address));
  return value;
}
INLINE inline void StoreShared(unsigned address, float value) {
  asm volatile("st.shared.f32 [%0], %1;" ::"r"(address), "f"(value));
}
INLINE inline void StoreShared(unsigned address, float first, float second) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(first), "f"(second));
}

// MMAs run in the background, in batches. Their accumulators must be left alone until they are
// awaited.
INLINE inline void WgmmaFence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE inline void WgmmaCommit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kPending>
INLINE inline void WgmmaWait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// accumulators += a * b, for a of 64 rows, b of N columns, and K of 32 bytes. The operands are
// matrix descriptors. A transposed one is MN-major, and the other kind K-major.
// Thread 32 * w + 4 * g + t has in accumulators[4 * j + 2 * h + e] row 16 * w + 8 * h + g of column
// 8 * j + 2 * t + e. Inline PTX must name each register, so specialisation.h spells that part out.
template <bool kTransA, bool kTransB, int kHalfN>
INLINE inline void Wgmma(float (&accumulators)[kHalfN], unsigned long long a,
                         unsigned long long b) {
  asm volatile(JCC_WGMMA : JCC_ACCUMULATORS : "l"(a), "l"(b), "n"(int{kTransA}), "n"(int{kTransB}));
}

// This form of wgmma takes `a` from registers, where each warp has its 16 rows as for MmaSync, and
// a K-major `b`.
template <int kHalfN>
INLINE inline void Wgmma(float (&accumulators)[kHalfN], const unsigned (&a)[4],
                         unsigned long long b) {
  asm volatile(JCC_WGMMA_FROM_REGISTERS
               : JCC_ACCUMULATORS
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

}  // namespace jcc
