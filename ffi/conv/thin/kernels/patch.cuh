// Copies patches to shared memory, through a cp.async pipeline.
#pragma once

#include "jit/kernels/tensor_cores.cuh"
#include "jit/kernels/vector.cuh"
#include "specialisation.h"  // Written by the host: Element and kSchedule.

namespace jcc::thin {

// Device code cannot take the address of a constant at namespace scope, as a method call does. So
// the functions that call methods at run time make a local copy, which the compiler folds away.
constexpr Gemm kGemm = kSchedule.gemm;
constexpr Im2col kA = kGemm.a;
constexpr Warps kWarps = kGemm.warps;
constexpr unsigned kThreads = kGemm.threads(), kStages = kGemm.stages, kK = kGemm.k();
constexpr unsigned kElementBytes = sizeof(Element), kTiles = kA.tiles();
constexpr int kMTiles = kWarps.m_tiles, kNTiles = kWarps.n_tiles;

static_assert(kGemm.element_bytes == kElementBytes);
static_assert(kA.block_groups == 1 || kA.chunk == kA.channels, "groups are adjacent in a patch");
static_assert(kA.patch.position_pitch % kA.unit == 0 && kA.patch.row_pitch % kA.unit == 0,
              "a unit is aligned at every position");

using Accumulators = float[kMTiles][kNTiles][4];

// Lane 4 * g + t, in the names of the PTX manual's fragment layouts, and its warp's place.
struct Lane {
  const unsigned g = threadIdx.x % kWarp / 4, t = threadIdx.x % 4, warp = threadIdx.x / kWarp;
  const unsigned n = warp % kWarps.n, group = warp / kWarps.n % kA.block_groups;
  const unsigned m = warp / (kWarps.n * kA.block_groups) % kWarps.m;
  const unsigned k = warp / (kWarps.n * kA.block_groups * kWarps.m);
};

// By the whole block. The patch starts at that pixel and channel, and has zeros for what lies
// outside the tensor or past the channel `end`.
template <Patch kPatch>
INLINE inline void CopyPatch(unsigned to, const Element* tensor, Point origin, int channel,
                             int end) {
  constexpr Patch patch = kPatch;
  constexpr unsigned kAcross = patch.row_vectors(), kCount = patch.lines() * kAcross;
  constexpr unsigned kBytes = patch.vector * kElementBytes;
  static_assert(patch.row_pitch % patch.vector == 0);
  static_assert(patch.is_dense || patch.position_pitch % patch.vector == 0);
  struct Copy {
    unsigned to;
    const Element* from;
    bool is_inside;
  };
  auto locate = [&](unsigned item) INLINE -> Copy {
    constexpr Patch p = kPatch;
    Point within = Numbered(item, p.extent[0], p.extent[1], kAcross);
    const unsigned image = origin.image + within.image;
    const unsigned depth = origin.at[0] + within.at[0] * p.grain[0];
    const unsigned row = origin.at[1] + within.at[1] * p.grain[1];
    const unsigned line = (image * p.size[0] + depth) * p.size[1] + row;
    const bool has_line = image < kA.batch && depth < p.size[0] && row < p.size[1];
    unsigned element = within.at[2] * p.vector;
    if constexpr (p.is_dense) {
      constexpr unsigned kRow = p.size[2] * p.pixel;
      const unsigned from = origin.at[2] * p.pixel - p.lead + element;
      within.at[2] = 0;
      return {to + (p.Offset(within) + element) * kElementBytes,
              tensor + (1ull * line * kRow + from), has_line && from < kRow};
    } else {
      within.at[2] = element / p.channels;
      element %= p.channels;
      const unsigned column = origin.at[2] + within.at[2] * p.grain[2];
      return {to + (p.Offset(within) + element) * kElementBytes,
              tensor + (1ull * (line * p.size[2] + column) * p.pixel + (channel + element)),
              has_line && column < p.size[2] && channel + element < static_cast<unsigned>(end)};
    }
  };
  if constexpr (kBytes >= 4) {
#pragma unroll 2
    for (unsigned item = threadIdx.x; item < kCount; item += kThreads) {
      const Copy copy = locate(item);
      CpAsync<kBytes>(copy.to, copy.from, copy.is_inside);
    }
  } else {  // cp.async cannot move a lone 16-bit element, so several loads are kept in flight.
    constexpr int kBatch = Min(Pieces(kCount, kThreads), 8);
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < kCount; first += kBatch * kThreads) {
      unsigned places[kBatch], values[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Copy copy = locate(first + i * kThreads);
        places[i] = copy.to;
        values[i] = Fetch<1>(copy.from, copy.is_inside && first + i * kThreads < kCount).at[0];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + i * kThreads < kCount) Shared<unsigned short>(places[i]) = values[i];
      }
    }
  }
}

// Copies the patch that a part of K reads for a tile, from the block's `group` on.
INLINE inline void CopyIm2col(unsigned to, const Element* source, Point tile, const Part& part,
                              int group) {
  constexpr Im2col a = kA;
  CopyPatch<kA.patch>(to, source, a.Origin(tile, part), group * a.channels + part.channel,
                      Min(group + a.block_groups, a.groups) * a.channels);
}

// Hands the block its stages in order. `start(i, address)` begins the copies of stage i, if there
// is one.
template <unsigned kStageBytes, typename Start>
struct Pipeline {
  const Start start;
  unsigned next = 0;

  INLINE explicit Pipeline(Start copy) : start(copy) {
#pragma unroll 1
    for (unsigned i = 0; i < Max(int{kStages} - 1, 1); ++i) Begin(i);
  }

  // Returns the next stage once it has arrived. The one before it may then be overwritten.
  INLINE unsigned Next() {
    if (kStages == 1 && next > 0) {
      __syncthreads();
      Begin(next);
    }
    CpAsyncWait<Max(int{kStages} - 2, 0)>();
    __syncthreads();
    if (kStages > 1) Begin(next + kStages - 1);
    return Address(next++);
  }

 private:
  INLINE static unsigned Address(unsigned i) { return SharedMemory() + i % kStages * kStageBytes; }
  INLINE void Begin(unsigned i) {
    start(i, Address(i));
    CpAsyncCommit();
  }
};

}  // namespace jcc::thin
