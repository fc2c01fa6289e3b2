// The forward pass and the input gradient. A block keeps its weights in shared memory if they fit,
// and visits its share of the tiles.
#include "conv/thin/kernels/weights.cuh"
#include "fusion/kernels/finish.cuh"

namespace jcc::thin {

constexpr unsigned kRows = kA.rows(), kPhases = kA.phases(), kPieces = kA.pieces();
constexpr unsigned kResultChannels = kA.groups * kGemm.outputs;
constexpr unsigned kWeightsAt = kSchedule.weights_at(), kPartBytes = kSchedule.part_bytes();
constexpr unsigned kStagedAt = kSchedule.staged_at(), kPitch = kSchedule.staged_pitch();
constexpr unsigned kStagedColumns = kSchedule.staged_columns();
constexpr int kVector = kSchedule.vector;
constexpr Walk kD = kA.axes[0], kH = kA.axes[1], kW = kA.axes[2];
constexpr long long kResultElements =
    1LL * kA.batch * kD.result_size() * kH.result_size() * kW.result_size() * kResultChannels;

static_assert(kRows <= kWarps.rows() && kStagedColumns <= kWarps.columns() && kWarps.k == 1);
static_assert(kNTaps == 1 || kSchedule.is_staged, "col2im goes through shared memory");
static_assert(kGemm.outputs % kVector == 0 && kGemm.slice % kVector == 0);
static_assert(kUnitBytes == 2 || kUnitBytes == 4 || kUnitBytes == kVectorBytes);
static_assert(kUnitBytes > 2 || kA.patch.elements() < 1 << 16, "two offsets share a word");

// Where the rows of a warp's A fragments start in a patch. For ldmatrix, a lane names one row of
// each. Rows past the tile's end read its first, and are thrown away.
struct Rows {
  unsigned at[kMTiles][2];

  INLINE explicit Rows(const Lane& lane) {
    constexpr Im2col a = kA;
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i) {
      const unsigned within = kUnitBytes == kVectorBytes ? threadIdx.x % kM : i % 2 * 8 + lane.g;
      const unsigned row = (lane.m * kMTiles + i / 2) * kM + within;
      at[i / 2][i % 2] =
          (a.RowOffset(row < kRows ? row : 0) + lane.group * a.chunk) * kElementBytes;
    }
  }
};

// One step along K. What only pads K is zero in A as in B, so a NaN next to a run stays out of it.
template <bool kIsMasked>
INLINE inline void MultiplyStep(Accumulators& accumulators, const Lane& lane, const Rows& rows,
                                unsigned patch, unsigned step) {
  const KStep k = Shared<KStep>(step + lane.t * sizeof(KStep));
  const unsigned weights = step + kKStepBytes + threadIdx.x % kWarp * 8 +
                           (lane.group * kWarps.n + lane.n) * kNTiles * kWeightTileBytes;
  Words<float, 2> b[kNTiles];
#pragma unroll
  for (int j = 0; j < kNTiles; ++j) b[j] = Shared<Words<float, 2>>(weights + j * kWeightTileBytes);
#pragma unroll
  for (int i = 0; i < kMTiles; ++i) {
    unsigned a[4];
    if constexpr (kUnitBytes == kVectorBytes) {
      const unsigned half = threadIdx.x % kWarp < kM ? k.offsets[0] : k.offsets[1];
      Ldmatrix<false>(a, rows.at[i][0] + (patch + half));
    }
#pragma unroll
    for (int r = 0; r < 4; ++r) {
      const unsigned row = rows.at[i][r % 2], offset = k.offsets[r / 2];
      if constexpr (kUnitBytes == 4) a[r] = Shared<unsigned>(row + (patch + offset));
      if constexpr (kUnitBytes == 2) {
        a[r] = Interleave(Shared<unsigned short>(row + (patch + 2 * (offset & 0xffff))),
                          Shared<unsigned short>(row + (patch + 2 * (offset >> 16))), false);
      }
      a[r] = AsOperand(Element{}, kIsMasked ? a[r] & k.masks[r / 2] : a[r]);
    }
#pragma unroll
    for (int j = 0; j < kNTiles; ++j) {
      MmaSync(Element{}, accumulators[i][j], a, b[j].at[0], b[j].at[1]);
    }
  }
}

INLINE inline void MultiplyPart(Accumulators& accumulators, const Lane& lane, const Rows& rows,
                                unsigned patch, unsigned weights, unsigned length) {
  // Channels that pad a chunk need no mask, as they are zeros in the patch.
  constexpr bool kPadsRuns = kA.slack || kA.chunk % kA.unit;
  constexpr bool kMayPadEnd = !kA.is_uniform() || kA.longest() % kK;
  constexpr int kUnrolled = Max(Min(64 / (kMTiles * kNTiles), 12), 2);
  const unsigned whole = length / kK;
#pragma unroll kUnrolled
  for (unsigned step = 0; step < whole; ++step) {
    MultiplyStep<kPadsRuns>(accumulators, lane, rows, patch, weights + step * kStepBytes);
  }
  if (kMayPadEnd && length % kK) {
    MultiplyStep<true>(accumulators, lane, rows, patch, weights + whole * kStepBytes);
  }
}

// Stores complete sums with their epilogue, or under split-K a block's share of them.
struct Writer {
  Output output;
  float* partials;

  INLINE void Write(long long pixel, unsigned channel, const Vector<kVector>& sums) const {
    const long long offset = pixel * kResultChannels;
    if constexpr (Column::kSplits > 1) {
      Store(partials + offset + channel, sums);
    } else {
      const Output own = output.From(channel);
      Store(own.result + offset, own.Value(own.result + offset, sums));
    }
  }
};

// The index in the result of a tile's position, or -1 if it lies outside.
INLINE inline int PixelOf(Point tile, Point position, Point phase) {
  constexpr Im2col a = kA;
  unsigned pixel = tile.image + position.image;
  bool is_inside = (a.batch % a.images == 0 || pixel < a.batch) && position.image < a.images;
#pragma unroll
  for (int i = 0; i < 3; ++i) {
    const Walk& w = a.axes[i];
    const int at = (tile.at[i] * w.tile + position.at[i]) * w.result_stride() + phase.at[i];
    is_inside &= w.result_size() % (w.tile * w.result_stride()) == 0 || at < w.result_size();
    pixel = pixel * w.result_size() + at;
  }
  return is_inside ? pixel : -1;
}

INLINE inline void WriteDirectly(const Accumulators& accumulators, const Lane& lane,
                                 const Column& block, const Writer& writer, Point tile,
                                 Point phase) {
  constexpr Im2col a = kA;
  constexpr bool kIsFull = kGemm.outputs % kWarps.columns() == 0;
  const unsigned group = block.group + lane.group;
  if (kA.groups % kA.block_groups && group >= kA.groups) return;
#pragma unroll
  for (int i = 0; i < 2 * kMTiles; ++i) {
    const int pixel = PixelOf(tile, a.RowOf(lane.m * kMTiles * kM + 8 * i + lane.g), phase);
    if (pixel < 0) continue;
#pragma unroll
    for (int first = 0; first < 2 * kNTiles; first += kVector) {
      // The lane's accumulators of one row, in the order of their channels.
      auto tile_of = [](int e) INLINE {
        return e / (2 * kInterleaved) * kInterleaved + e % kInterleaved;
      };
      auto side_of = [](int e) INLINE { return e / kInterleaved % 2; };
      const unsigned column =
          ColumnOf(lane.n * kNTiles + tile_of(first), 2 * lane.t + side_of(first));
      if (!kIsFull && (column >= kGemm.slice || block.output + column >= kGemm.outputs)) continue;
      Vector<kVector> sums;
#pragma unroll
      for (int e = 0; e < kVector; ++e) {
        sums.at[e] = accumulators[i / 2][tile_of(first + e)][i % 2 * 2 + side_of(first + e)];
      }
      writer.Write(pixel, group * kGemm.outputs + block.output + column, sums);
    }
  }
}

// The row of partial results that a tap in N has for a position of the result, counted from the
// position's own, or -1 if the tap does not reach that phase.
constexpr int RowOfTap(Walk w, int phase, int tap) {
  if (w.n_taps == 1) return 0;
  if (!w.backward) return tap * w.axis.dilation;
  const int reach = phase + w.axis.low - tap * w.axis.dilation;
  return reach % w.axis.stride ? -1 : reach / w.axis.stride - w.first_row();
}

// col2im: every element of the result adds up its taps' partial results, in a fixed order.
INLINE inline void WriteStaged(const Accumulators& accumulators, const Lane& lane,
                               const Column& block, const Writer& writer, Point tile, Point phase) {
  constexpr Walk w = kW;
  constexpr int kOwnPhases = kNTaps > 1 ? w.result_stride() : 1;
  constexpr unsigned kRowStride = kNTaps > 1 && !w.backward ? w.axis.stride : 1;
  constexpr unsigned kAcross = kA.block_groups * kGemm.slice / kVector;
  constexpr unsigned kItems = kA.images * kD.tile * kH.tile * kW.tile * kAcross;
  const unsigned staged = SharedMemory() + kStagedAt;
  if (kPhases > 1) __syncthreads();  // Other warps may still be reading the last phase's.
#pragma unroll
  for (int i = 0; i < 4 * kMTiles * kNTiles; ++i) {
    const int m = i / 4 / kNTiles, n = i / 4 % kNTiles, e = i % 4;
    const unsigned row = (lane.m * kMTiles + m) * kM + e / 2 * 8 + lane.g;
    const unsigned column = ColumnOf(lane.n * kNTiles + n, 2 * lane.t + e % 2);
    if (column >= kStagedColumns) continue;
    Shared<float>(staged + 4 * (row * kPitch + lane.group * kStagedColumns + column)) =
        accumulators[m][n][e];
  }
  __syncthreads();
#pragma unroll 2
  for (unsigned item = threadIdx.x; item < kItems; item += kThreads) {
    const Point at = Numbered(item / kAcross, kD.tile, kH.tile, kW.tile);
    const unsigned channel = item % kAcross * kVector;
    const unsigned group = channel / kGemm.slice, output = channel % kGemm.slice;
    if (block.group + group >= kA.groups || block.output + output >= kGemm.outputs) continue;
    const unsigned row = item / kAcross / kW.tile * w.rows() + at.at[2] * kRowStride;
    const unsigned first = staged + 4 * (row * kPitch + group * kStagedColumns + output);
#pragma unroll
    for (int own = 0; own < kOwnPhases; ++own) {
      if (kNTaps > 1) phase.at[2] = own;
      const int pixel = PixelOf(tile, at, phase);
      if (pixel < 0) continue;
      Vector<kVector> sums{};
#pragma unroll
      for (int i = 0; i < kNTaps * kVector; ++i) {
        const int tap = i / kVector, e = i % kVector, further = RowOfTap(w, own, tap);
        if (further < 0) continue;
        sums.at[e] += Shared<float>(first + 4 * (further * kPitch + tap * kGemm.slice + e));
      }
      writer.Write(pixel, (block.group + group) * kGemm.outputs + block.output + output, sums);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks)
    thin_fprop_dgrad(const Element* __restrict__ source, const Element* __restrict__ weights,
                     Result* __restrict__ result, const Bias* __restrict__ bias,
                     const Residual* __restrict__ residual, float* __restrict__ partials,
                     unsigned splits) {
  constexpr Im2col a = kA;
  const Lane lane;
  const Column block;
  const Writer writer{{result, bias, residual}, partials + block.split * kResultElements};
  const unsigned first_tile = blockIdx.x / Column::kCount;
  const unsigned pieces = kPieces % Column::kOwnPieces == 0
                              ? Column::kOwnPieces
                              : Min(Column::kOwnPieces, kPieces - block.first_piece);

  // With a single piece, one patch serves all phases.
  constexpr bool kSharesPatch = Column::kOwnPieces == 1;
  auto start = [&](unsigned stage, unsigned to) INLINE {
    constexpr Im2col own = kA;
    const unsigned tile = first_tile + stage / (kSharesPatch ? 1 : kPhases * pieces) * splits;
    if (tile >= kTiles) return;
    const Part part = own.PartOf(0, block.first_piece + stage % pieces);
    CopyIm2col(to, source, own.TileOf(tile), part, block.group);
  };
  constexpr unsigned kStageBytes = kGemm.Bytes(kA.patch);
  Pipeline<kStageBytes, decltype(start)> pipeline(start);

  auto part_at = [](unsigned phase, unsigned piece) INLINE {
    const unsigned number = kSchedule.is_resident ? phase * Column::kOwnPieces + piece : 0;
    return SharedMemory() + kWeightsAt + number * kPartBytes;
  };
  if constexpr (kSchedule.is_resident) {
#pragma unroll 1
    for (unsigned i = 0; i < kPhases * pieces; ++i) {
      StorePart(part_at(i / pieces, i % pieces), weights, block,
                a.PartOf(i / pieces, block.first_piece + i % pieces));
    }
  }

  const Rows rows(lane);
#pragma unroll 1
  for (unsigned tile = first_tile; tile < kTiles; tile += splits) {
    unsigned patch = 0;
#pragma unroll 1
    for (unsigned phase = 0; phase < kPhases; ++phase) {
      Accumulators accumulators = {};
#pragma unroll 1
      for (unsigned piece = 0; piece < pieces; ++piece) {
        const Part part = a.PartOf(phase, block.first_piece + piece);
        if (!kSharesPatch || phase == 0) patch = pipeline.Next();
        if constexpr (!kSchedule.is_resident) {
          if (kSharesPatch) __syncthreads();
          StorePart(part_at(0, 0), weights, block, part);
          __syncthreads();
        }
        MultiplyPart(accumulators, lane, rows, patch, part_at(phase, piece), a.Length(part));
      }
      if constexpr (kSchedule.is_staged) {
        WriteStaged(accumulators, lane, block, writer, a.TileOf(tile), a.PhaseOf(phase));
      } else {
        WriteDirectly(accumulators, lane, block, writer, a.TileOf(tile), a.PhaseOf(phase));
      }
    }
  }
}

// The second kernel of split-K adds the splits up in a fixed order, and applies the epilogue.
extern "C" __global__ void __launch_bounds__(kSumThreads)
    thin_sum(const float* __restrict__ partials, Result* __restrict__ result,
             const Bias* __restrict__ bias, const Residual* __restrict__ residual) {
  if constexpr (Column::kSplits > 1) {
    const unsigned element = blockIdx.x * kSumThreads + threadIdx.x;
    if (element >= kResultElements) return;
    Vector<1> sum{};
#pragma unroll 16
    for (unsigned i = 0; i < Column::kSplits; ++i)
      sum.at[0] += partials[i * kResultElements + element];
    const Output own = Output{result, bias, residual}.From(element % kResultChannels);
    Store(result + element, own.Value(result + element, sum));
  }
}

}  // namespace jcc::thin
