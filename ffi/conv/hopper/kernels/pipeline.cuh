// Stages in shared memory that TMA fills and the tensor cores drain, in order.
#pragma once

#include "conv/hopper/kernels/tiling.h"
#include "jit/kernels/hopper.cuh"

namespace jcc::hopper {

INLINE inline bool IsFirstLane() { return threadIdx.x % 32 == 0; }

// The maps of a tensor whose first `kFirstChannels` lie in one piece, and the rest in another. With
// none, it is whole.
template <int kFirstChannels>
struct PieceMaps {
  const TensorMap &first, &second;

  INLINE void Load(unsigned to, unsigned barrier, int channel, const Point& pixel) const {
    TmaLoad(to, MapOf(channel), barrier, InPiece(channel), pixel.at);
  }
  INLINE void Store(unsigned from, int channel, const Point& pixel) const {
    TmaStore(from, MapOf(channel), InPiece(channel), pixel.at);
  }

 private:
  INLINE static bool IsSecond(int channel) { return kFirstChannels && channel >= kFirstChannels; }
  INLINE static int InPiece(int channel) { return channel - IsSecond(channel) * kFirstChannels; }
  INLINE const TensorMap& MapOf(int channel) const {
    if constexpr (kFirstChannels == 0) return first;
    return IsSecond(channel) ? Opaque(second) : Opaque(first);
  }
};

// The producer and each consumer have their own copy, which tracks the stage that they are at.
template <unsigned kStages, unsigned kStageBytes>
struct Pipeline {
  unsigned memory, barriers;
  unsigned stage = 0, parity = 0;  // The parity is that of the barriers' current phase.

  static constexpr unsigned kBarriersBytes = 2 * kStages * kBarrierBytes;

  INLINE unsigned data() const { return memory + stage * kStageBytes; }
  INLINE unsigned full_barrier() const { return barriers + stage * 2 * kBarrierBytes; }
  // One lane of each reading warp arrives here.
  INLINE unsigned empty_barrier() const { return full_barrier() + kBarrierBytes; }

  // The whole block must call this.
  INLINE void Init(unsigned reading_warps) const {
    for (unsigned i = threadIdx.x; i < 2 * kStages; i += kWarpgroup) {
      if (threadIdx.x < kWarpgroup)
        InitBarrier(barriers + i * kBarrierBytes, i % 2 ? reading_warps : 1);
    }
  }

  // Waits until the stage is empty. The producer must then load `bytes` into it.
  INLINE void Acquire(unsigned bytes) const {
    Await(empty_barrier(), parity ^ 1);
    ArriveAndExpectTx(full_barrier(), bytes);
  }

  INLINE void AwaitFull() const { Await(full_barrier(), parity); }

  INLINE void Next() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
  INLINE void Skip(unsigned stages) {
    parity ^= (stage + stages) / kStages % 2;
    stage = (stage + stages) % kStages;
  }
};

// A stage that MMAs in flight may still read.
struct Held {
  unsigned empty_barrier = 0;

  INLINE void Release() {
    Arrive(empty_barrier, empty_barrier && IsFirstLane());
    empty_barrier = 0;
  }
};

// Calls `body.operator()<i>()` for each i below kCount.
template <int kCount>
INLINE inline void Unroll(auto body) {
  if constexpr (kCount > 1) Unroll<kCount - 1>(body);
  body.template operator()<kCount - 1>();
}

// Keeps the compiler from moving its own use of the accumulators in among the MMAs.
template <int kMmas, int kHalfN>
INLINE inline void Pin(float (&accumulators)[kMmas][kHalfN]) {
#pragma unroll
  for (int i = 0; i < kMmas * kHalfN; ++i) jcc::Pin(accumulators[i / kHalfN][i % kHalfN]);
}

}  // namespace jcc::hopper
