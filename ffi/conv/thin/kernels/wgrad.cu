// The weight gradient, with split-K over the tiles. A block owns a part of the im2col matrix's
// columns and a slice of the other operand's channels. Every sum has a fixed order.
#include "conv/thin/kernels/patch.cuh"
#include "conv/tiling/kernels/split_k.cuh"

namespace jcc::thin {

constexpr Patch kPlain = kSchedule.plain;
constexpr bool kIsAdjoint = kSchedule.is_adjoint();
constexpr unsigned kRows = kA.rows(), kPositions = kSchedule.positions();
constexpr unsigned kPlainAt = kSchedule.plain_at(), kMasksAt = kSchedule.masks_at();
constexpr unsigned kOffsetsAt = kSchedule.offsets_at(), kPlacesAt = kSchedule.places_at();
constexpr unsigned kColumns = kSchedule.columns(), kPitch = kSchedule.sum_pitch();
constexpr int kUnit = kA.unit, kPlainUnit = kSchedule.plain_unit;
constexpr int kLanePositions = kK / 4;  // What a lane has of one step along K.
constexpr int kAllTaps = -1;

static_assert(kA.phases() == 1 && kA.axes[2].n_taps == 1);
static_assert(kA.longest() <= kWarps.rows() && kGemm.slice <= kWarps.columns());
static_assert(2 * kMTiles % kUnit == 0 && kNTiles % kPlainUnit == 0, "a lane loads whole units");
static_assert(kA.patch.elements() < 1 << 16 && kPlain.elements() < 1 << 16,
              "two offsets share a word");

// What a block owns of M and of N.
struct Column {
  static constexpr unsigned kSlices = kGemm.slices(), kPieces = kA.pieces();

  const unsigned number = blockIdx.x % kColumns, piece = number % kPieces;
  const int output = number / kPieces % kSlices * kGemm.slice;
  const int group = number / (kPieces * kSlices) * kA.block_groups;
};

// The tables of positions are in the lanes' order. A quad takes adjacent positions, which spreads
// its loads over the banks.
INLINE inline unsigned PositionAt(unsigned index) {
  return index / kK * kK + index % kLanePositions * 4 + index % kK / kLanePositions;
}

// Whether every position of the tile lies in the plain operand.
INLINE inline bool IsWhole(Point tile) {
  constexpr Im2col a = kA;
  bool is_whole =
      kRows == kPositions && (a.batch % a.images == 0 || tile.image + a.images <= a.batch);
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    is_whole &= a.axes[i].positions() % a.axes[i].tile == 0 || tile.at[i] < a.axes[i].tiles() - 1;
  }
  return is_whole;
}

// Whether a position lies in the plain operand, and the piece's `tap` links it with the other one.
INLINE inline bool Counts(Point tile, unsigned position, const Part& part, int tap) {
  constexpr Im2col a = kA;
  const Point row = a.RowOf(position), origin = a.Origin(tile, part);
  const Point taps = Numbered(tap, a.axes[0].piece, a.axes[1].piece, a.axes[2].piece);
  bool counts = position < kRows && tile.image + row.image < a.batch;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Walk& w = a.axes[i];
    counts &= tile.at[i] * w.tile + row.at[i] < w.positions();
    if (kIsAdjoint && tap != kAllTaps) {
      const unsigned source = origin.at[i] + row.at[i] + taps.at[i] * w.source_step();
      counts &= source < w.source_size();
    }
  }
  return counts;
}

// Loads kCount adjacent channels at each of the lane's positions, and transposes them into pairs of
// registers that run along K.
template <int kCount, bool kIsMasked>
INLINE inline void LoadTransposed(unsigned (*pairs)[2], const unsigned (&positions)[kLanePositions],
                                  unsigned offset, const Words<float, 2>& masks) {
  Words<Element, kCount> loaded[kLanePositions];
#pragma unroll
  for (int i = 0; i < kLanePositions; ++i) {
    if constexpr (kCount * kElementBytes == 2) {
      loaded[i].at[0] = Shared<unsigned short>(positions[i] + offset);
    } else {
      loaded[i] = Shared<Words<Element, kCount>>(positions[i] + offset);
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kCount; ++i) {
    const int e = i / 2, half = i % 2;
    unsigned word;
    if constexpr (kElementBytes == 4) {
      word = loaded[half].at[e];
    } else {
      word = Interleave(loaded[2 * half].at[e / 2], loaded[2 * half + 1].at[e / 2], e % 2);
    }
    pairs[e][half] = AsOperand(Element{}, kIsMasked ? word & masks.at[half] : word);
  }
}

// Of M or N, the index that lane g's register number `i` holds, when it loads units of kCount.
template <int kCount>
INLINE inline unsigned IndexOf(int i, unsigned g) {
  return (i / kCount * 8 + g) * kCount + i % kCount;
}

// Where a lane's units lie from a position on, in bytes of a stage. Units that only pad M or N read
// something else, and their results are thrown away.
struct Units {
  unsigned a[2 * kMTiles / kUnit], b[kNTiles / kPlainUnit];

  INLINE Units(const Lane& lane, const Part& part) {
    constexpr Im2col im2col = kA;
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; i += kUnit) {
      const unsigned row = lane.m * kMTiles * kM + IndexOf<kUnit>(i, lane.g);
      a[i / kUnit] = (im2col.Locate(part, row).offset + lane.group * kA.chunk) * kElementBytes;
    }
#pragma unroll
    for (int j = 0; j < kNTiles; j += kPlainUnit) {
      unsigned column = lane.n * kNTiles * kN + IndexOf<kPlainUnit>(j, lane.g);
      if (kGemm.slice < kWarps.columns() && column >= kGemm.slice) column = 0;
      b[j / kPlainUnit] = kPlainAt + (lane.group * kGemm.slice + column) * kElementBytes;
    }
  }
};

// Positions that do not count are zero in both operands, so that no NaN comes of them.
template <bool kIsMasked>
INLINE inline void MultiplyTile(Accumulators& accumulators, const Lane& lane, const Units& units,
                                unsigned stage) {
  constexpr int kUnrolled = kIsMasked ? 1 : Max(Min(32 / (kMTiles * kNTiles), 4), 1);
#pragma unroll kUnrolled
  for (unsigned step = 0; step < kPositions / kK; step += kWarps.k) {
    const unsigned first = (step + lane.k) * kK + lane.t * kLanePositions;
    const auto offsets =
        Shared<Words<float, kLanePositions>>(SharedMemory() + kOffsetsAt + 4 * first);
    Words<float, 2> masks{};
    if (kIsMasked) masks = Shared<Words<float, 2>>(stage + kMasksAt + first * kElementBytes);
    unsigned in_a[kLanePositions], in_b[kLanePositions], a[2 * kMTiles][2], b[kNTiles][2];
#pragma unroll
    for (int i = 0; i < kLanePositions; ++i) {
      in_a[i] = stage + (offsets.at[i] & 0xffff) * kElementBytes;
      in_b[i] = stage + (offsets.at[i] >> 16) * kElementBytes;
    }
#pragma unroll
    for (int j = 0; j < kNTiles; j += kPlainUnit) {
      LoadTransposed<kPlainUnit, kIsMasked>(b + j, in_b, units.b[j / kPlainUnit], masks);
    }
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i) {
      if (i % kUnit == 0) LoadTransposed<kUnit, kIsMasked>(a + i, in_a, units.a[i / kUnit], masks);
      if (i % 2 == 0) continue;
      const unsigned fragment[4] = {a[i - 1][0], a[i][0], a[i - 1][1], a[i][1]};
#pragma unroll
      for (int j = 0; j < kNTiles; ++j) {
        MmaSync(Element{}, accumulators[i / 2][j], fragment, b[j][0], b[j][1]);
      }
    }
  }
}

// Accumulates a run of tiles that are `splits` apart.
INLINE inline void MultiplyRun(Accumulators& accumulators, const Element* windowed,
                               const Element* plain, const Column& block, const Part& part,
                               unsigned first_tile, unsigned splits, int tap) {
  constexpr Im2col a = kA;
  auto is_masked = [&](Point tile)
                       INLINE { return !IsWhole(tile) || (kIsAdjoint && tap != kAllTaps); };
  const unsigned tiles = Min(DivUp(kTiles - first_tile, splits), kSchedule.run);
  auto start = [&](unsigned i, unsigned to) INLINE {
    constexpr Im2col own = kA;
    if (i >= tiles) return;
    const Point tile = own.TileOf(first_tile + i * splits);
    CopyIm2col(to, windowed, tile, part, block.group);
    const Point corner{tile.image,
                       {tile.at[0] * own.axes[0].tile, tile.at[1] * own.axes[1].tile,
                        tile.at[2] * own.axes[2].tile}};
    CopyPatch<kPlain>(to + kPlainAt, plain, corner, block.group * kGemm.outputs + block.output,
                      Min(block.group + own.block_groups, own.groups) * kGemm.outputs);
    if (!is_masked(tile)) return;
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < kPositions; index += kThreads) {
      const unsigned mask = Counts(tile, PositionAt(index), part, tap) ? ~0u : 0;
      if constexpr (kElementBytes == 4) Shared<unsigned>(to + kMasksAt + 4 * index) = mask;
      if constexpr (kElementBytes == 2) Shared<unsigned short>(to + kMasksAt + 2 * index) = mask;
    }
  };
  constexpr unsigned kStageBytes = kSchedule.stage_bytes();
  Pipeline<kStageBytes, decltype(start)> pipeline(start);
  const Lane lane;
  const Units units(lane, part);
#pragma unroll 1
  for (unsigned i = 0; i < tiles; ++i) {
    const unsigned stage = pipeline.Next();
    if (is_masked(a.TileOf(first_tile + i * splits))) {
      MultiplyTile<true>(accumulators, lane, units, stage);
    } else {
      MultiplyTile<false>(accumulators, lane, units, stage);
    }
  }
}

// The index in the window of a piece's tap, or -1 if the piece is too short to have it.
INLINE inline int WindowTap(const Part& part, int tap) {
  constexpr Im2col a = kA;
  const Point taps = Numbered(tap, a.axes[0].piece, a.axes[1].piece, a.axes[2].piece);
  int index = 0;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    if (taps.at[i] >= part.taps[i].count) return -1;
    index = index * a.axes[i].axis.window + part.taps[i].tap - taps.at[i];
  }
  return index;
}

// Moves the accumulators to shared memory, with each row's place in the weights, or -1 if it has
// none or is not for that `tap`.
INLINE inline void Stage(const Accumulators& accumulators, const Part& part, int tap) {
  constexpr Im2col a = kA;
  constexpr unsigned kBlockRows = kWarps.rows(), kGroupColumns = kWarps.columns();
  const Lane lane;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * kMTiles * kNTiles; ++i) {
    const int m = i / 4 / kNTiles, n = i / 4 % kNTiles, e = i % 4;
    const unsigned row = lane.m * kMTiles * kM + IndexOf<kUnit>(2 * m + e / 2, lane.g);
    const unsigned column = lane.n * kNTiles * kN + IndexOf<kPlainUnit>(n, 2 * lane.t + e % 2);
    Shared<float>(SharedMemory() + 4 * ((lane.k * kBlockRows + row) * kPitch +
                                        lane.group * kGroupColumns + column)) =
        accumulators[m][n][e];
  }
#pragma unroll 1
  for (unsigned row = threadIdx.x; row < kBlockRows; row += kThreads) {
    const KIndex k = a.Locate(part, row);
    const int place = kIsAdjoint ? k.tap * (kGemm.outputs * a.groups * a.channels) + k.channel
                                 : (k.tap * a.channels + k.channel) * (a.groups * kGemm.outputs);
    const bool is_wanted = k.exists && (tap == kAllTaps || k.tap == WindowTap(part, tap));
    Shared<int>(SharedMemory() + kPlacesAt + 4 * row) = is_wanted ? place : -1;
  }
  __syncthreads();
}

// Adds up the staged accumulators of the warps along K, and calls `use(weight's index, sum)`.
template <typename Use>
INLINE inline void ForEachSum(const Column& block, Use use) {
  constexpr unsigned kBlockRows = kWarps.rows(), kGroupColumns = kWarps.columns();
  constexpr unsigned kAcross = kA.block_groups * kGemm.slice, kUsedRows = kA.longest();
#pragma unroll 4
  for (unsigned item = threadIdx.x; item < kUsedRows * kAcross; item += kThreads) {
    const unsigned row = item / kAcross, within = item % kAcross / kGemm.slice;
    const unsigned column = item % kGemm.slice, group = block.group + within;
    const unsigned output = block.output + column;
    const int place = Shared<int>(SharedMemory() + kPlacesAt + 4 * row);
    if (place < 0 || group >= kA.groups || output >= kGemm.outputs) continue;
    const unsigned first = SharedMemory() + 4 * (row * kPitch + within * kGroupColumns + column);
    float sum = 0;
#pragma unroll
    for (int k = 0; k < kWarps.k; ++k) sum += Shared<float>(first + 4 * k * kBlockRows * kPitch);
    use(place + (kIsAdjoint ? (output * kA.groups + group) * kA.channels
                            : group * kGemm.outputs + output),
        sum);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks)
    thin_wgrad(const Element* __restrict__ x, const Element* __restrict__ y,
               void* __restrict__ result, unsigned splits) {
  constexpr Im2col a = kA;
  constexpr Patch plain = kPlain;
  constexpr int kPieceTaps = a.axes[0].piece * a.axes[1].piece * a.axes[2].piece;
  const Column block;
  const Part part = a.PartOf(0, block.piece);
  const unsigned split = blockIdx.x / kColumns;
  float* partials = static_cast<float*>(result) + split * kWeights;
#pragma unroll 1
  for (unsigned index = threadIdx.x; index < kPositions; index += kThreads) {
    const unsigned position = PositionAt(index) < kRows ? PositionAt(index) : 0;
    Shared<unsigned>(SharedMemory() + kOffsetsAt + 4 * index) =
        a.RowOffset(position) | plain.Offset(a.RowOf(position)) << 16;
  }

  // In the adjoint, the zeros around y meet elements of x that a tap does not reach. That is
  // harmless unless they are not finite. Then the run is repeated for each tap, without those
  // elements.
  int tap = kAllTaps;
#pragma unroll 1
  for (unsigned tile = split; tile < kTiles;) {
    Accumulators accumulators = {};
    MultiplyRun(accumulators, kIsAdjoint ? y : x, kIsAdjoint ? x : y, block, part, tile, splits,
                tap);
    Stage(accumulators, part, tap);
    if (kIsAdjoint && tap == kAllTaps) {
      bool is_finite = true;
      ForEachSum(block, [&](unsigned, float sum) INLINE { is_finite &= IsFinite(sum); });
      if (__syncthreads_or(!is_finite)) {
        tap = 0;
        continue;
      }
    }
    const bool adds = kTiles > kSchedule.run && tile != split;
    ForEachSum(block, [&](unsigned index, float sum) INLINE {
      if constexpr (kSchedule.is_direct) {
        Store(static_cast<Result*>(result) + index, Vector<1>{sum});
      } else {
        partials[index] = adds ? partials[index] + sum : sum;
      }
    });
    __syncthreads();
    if (kIsAdjoint && tap != kAllTaps && ++tap < kPieceTaps) continue;
    tap = kAllTaps;
    tile += kSchedule.run * splits;
  }
}

}  // namespace jcc::thin
