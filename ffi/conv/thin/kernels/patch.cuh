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

// Calls `body(i)` for each i below kCount, with kUnrolled calls in a trip of the loop. NVRTC 13.0
// can drop a division of the counter from a loop that it has partly unrolled itself, so the counter
// is hidden from it.
template <int kCount, int kUnrolled>
INLINE inline void Repeat(auto body) {
  constexpr int kTrips = DivUp(kCount, kUnrolled);
#pragma unroll 1
  for (unsigned trip = 0; trip < kTrips; ++trip) {
    unsigned hidden = trip;
    if constexpr (kTrips > 1) Pin(hidden);
#pragma unroll
    for (int i = 0; i < kUnrolled; ++i) {
      const int number = kTrips > 1 ? hidden * kUnrolled + i : i;
      if (kCount % kUnrolled == 0 || number < kCount) body(number);
    }
  }
}

// The whole block calls this to copy a patch. The patch starts at that pixel and channel, and has
// zeros for what lies outside the tensor or past the channel `end`.
template <Patch kPatch>
INLINE inline void CopyPatch(unsigned to, const Element* tensor, Point origin, int channel,
                             int end) {
  constexpr Patch p = kPatch;
  constexpr unsigned kBytes = p.vector * kElementBytes;
  constexpr long long kRow = 1LL * p.size[2] * p.pixel;
  static_assert(p.row_pitch % p.vector == 0 && (p.is_dense || p.position_pitch % p.vector == 0));
  // A thread goes down a column of vectors, which takes little index arithmetic. If a row has fewer
  // than the block has threads, teams of them share the lines.
  constexpr int kAcross = p.row_vectors(), kLines = p.lines();
  constexpr int kTeams = Min(Max(kThreads / kAcross, 1), kLines), kItems = kTeams * kAcross;
  constexpr int kRounds = DivUp(kItems, kThreads), kSteps = DivUp(kLines, kTeams);
  constexpr int kUnrolledSteps = kSteps <= 20 ? kSteps : 8;
  constexpr int kUnrolledRounds = Max(Min(8 / kSteps, kRounds), 1);
  tensor += ((1LL * origin.image * p.size[0] + origin.at[0]) * p.size[1] + origin.at[1]) * kRow;
#pragma unroll kUnrolledRounds
  for (int round = 0; round < kRounds; ++round) {
    const unsigned item = round * kThreads + threadIdx.x;
    const bool has_item = round < kItems / kThreads || item < kItems;
    if (kBytes >= 4 && !has_item) break;
    const unsigned team = kTeams > 1 ? item / kAcross : 0;
    unsigned element = (item - team * kAcross) * p.vector, offset = element;
    int from = origin.at[2] * p.pixel - p.lead + element;
    bool has_column = static_cast<unsigned>(from) < kRow;
    if constexpr (!p.is_dense) {
      const int pixel = element / p.channels, column = origin.at[2] + pixel * p.grain[2];
      element %= p.channels;
      offset = p.Offset({0, {0, 0, pixel}}) + element;
      from = column * (0u + p.pixel) + channel + element;
      has_column = static_cast<unsigned>(column) < p.size[2] && channel + element < end + 0u;
    }
    Repeat<kSteps, kUnrolledSteps>([&](int step) INLINE {
      constexpr Patch p = kPatch;  // A lambda would capture the other, which is then no constant.
      const int line = step * kTeams + team;
      const bool has_line = has_item && (step < kLines / kTeams || line < kLines);
      Point within{0, {0, line, 0}};
      if constexpr (kLines > p.extent[1]) within = Numbered(line, p.extent[0], p.extent[1], 1);
      const int depth = within.at[0] * p.grain[0], row = within.at[1] * p.grain[1];
      const bool is_inside = has_column && has_line &&
                             (kA.batch % p.images == 0 || origin.image + within.image < kA.batch) &&
                             static_cast<unsigned>(origin.at[0] + depth) < p.size[0] &&
                             static_cast<unsigned>(origin.at[1] + row) < p.size[1];
      const Element* source = tensor + from +
                              (within.image * (p.size[0] * (p.size[1] * kRow)) +
                               depth * (p.size[1] * kRow) + row * kRow);
      const unsigned address = to + (line * p.row_pitch + offset) * kElementBytes;
      if constexpr (kBytes >= 4) {
        if (has_line) CpAsync<kBytes, true>(address, source, is_inside);
      } else {  // cp.async cannot move a lone 16-bit element.
        const unsigned short bits = Fetch<1>(source, is_inside).at[0];
        if (has_line) Shared<unsigned short>(address) = bits;
      }
    });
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
