// Stages in shared memory that the copy engine fills and the tensor cores drain, in order.
#pragma once

#include "conv/hopper/kernels/tiling.h"
#include "jit/kernels/hopper.cuh"

namespace jcc::hopper {

constexpr int kWarps = kWarpgroup / 32;

INLINE inline bool IsFirstLane() { return threadIdx.x % 32 == 0; }

// Each party has its own copy, which holds its place.
template <unsigned kStages, unsigned kStageBytes>
struct Ring {
  unsigned memory, barriers;
  unsigned stage = 0, lap = 0;

  static constexpr unsigned kBarriersBytes = 2 * kStages * kBarrierBytes;

  INLINE unsigned data() const { return memory + stage * kStageBytes; }
  INLINE unsigned filled() const { return barriers + stage * 2 * kBarrierBytes; }
  // One lane of each reading warp arrives here.
  INLINE unsigned drained() const { return filled() + kBarrierBytes; }

  // By the whole block.
  INLINE void Init(unsigned reading_warps) const {
    for (unsigned i = threadIdx.x; i < 2 * kStages; i += kWarpgroup) {
      if (threadIdx.x < kWarpgroup)
        InitBarrier(barriers + i * kBarrierBytes, i % 2 ? reading_warps : 1);
    }
  }

  // Then so many bytes must be loaded into the stage.
  INLINE void Claim(unsigned bytes) const {
    Await(drained(), lap ^ 1);
    ArriveAndPromise(filled(), bytes);
  }

  INLINE void AwaitFilled() const { Await(filled(), lap); }

  INLINE void Next() {
    if (++stage == kStages) stage = 0, lap ^= 1;
  }
  INLINE void Skip(unsigned stages) {
    lap ^= (stage + stages) / kStages % 2;
    stage = (stage + stages) % kStages;
  }
};

// A stage that products in flight may still read.
struct Held {
  unsigned drained = 0;

  INLINE void Release() {
    Arrive(drained, drained && IsFirstLane());
    drained = 0;
  }
};

// Keeps the compiler from moving its own use of the sums in among the products.
template <int kProducts, int kHalfN>
INLINE inline void Pin(float (&sums)[kProducts][kHalfN]) {
#pragma unroll
  for (int i = 0; i < kProducts * kHalfN; ++i) jcc::Pin(sums[i / kHalfN][i % kHalfN]);
}

}  // namespace jcc::hopper
