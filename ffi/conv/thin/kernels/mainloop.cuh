// The MMAs of the forward pass and the input gradient, over one part of K.
#pragma once

#include "conv/thin/kernels/weights.cuh"

namespace jcc::thin {

constexpr unsigned kRows = kA.rows();
constexpr Walk kD = kA.axes[0], kH = kA.axes[1], kW = kA.axes[2];
constexpr unsigned kLineRows = kW.rows();
constexpr bool kReusesRows = kSchedule.reuses_rows;

static_assert(kRows <= kWarps.rows() && kWarps.k == 1);
static_assert(kUnitBytes == 2 || kUnitBytes == 4 || kUnitBytes == kVectorBytes);
static_assert(kUnitBytes > 2 || kA.patch.elements() < 1 << 16, "two offsets share a word");
static_assert(!kReusesRows || (kLineRows % kM == 0 && kH.tile % kMTiles == 0 &&
                               kA.k_multiple == kK && kH.stride() == 1 && kH.source_step() == 1));

// The first of the tile's rows that a warp's MMA number `i` covers.
INLINE inline unsigned FirstRow(const Lane& lane, int i) {
  if constexpr (kReusesRows) {
    constexpr unsigned kStrips = kLineRows / kM;
    return (lane.m / kStrips * kMTiles + i) * kLineRows + lane.m % kStrips * kM;
  } else {
    return (lane.m * kMTiles + i) * kM;
  }
}

// Where the rows of a warp's A fragments start in a patch. For ldmatrix, a lane names one row of
// each. Rows past the tile's end read its first, and are thrown away.
struct Rows {
  unsigned at[kMTiles][2];

  INLINE explicit Rows(const Lane& lane) {
    constexpr Im2col a = kA;
#pragma unroll
    for (int i = 0; i < 2 * kMTiles; ++i) {
      const unsigned within = kUnitBytes == kVectorBytes ? threadIdx.x % kM : i % 2 * 8 + lane.g;
      const unsigned row = FirstRow(lane, i / 2) + within;
      at[i / 2][i % 2] =
          (a.RowOffset(row < kRows ? row : 0) + lane.group * a.chunk) * kElementBytes;
    }
  }
};

// What only pads K is masked in A, as it is zero in B, so a NaN next to a run stays out of it.
template <bool kIsMasked>
INLINE inline void LoadA(unsigned (&a)[4], const unsigned (&rows)[2], unsigned patch,
                         const KStep& k) {
  if constexpr (kUnitBytes == kVectorBytes) {
    Ldmatrix<false>(a,
                    rows[0] + (patch + (threadIdx.x % kWarp < kM ? k.offsets[0] : k.offsets[1])));
  }
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const unsigned row = rows[r % 2], offset = k.offsets[r / 2];
    if constexpr (kUnitBytes == 4) a[r] = Shared<unsigned>(row + (patch + offset));
    if constexpr (kUnitBytes == 2) {
      a[r] = Interleave(Shared<unsigned short>(row + (patch + 2 * (offset & 0xffff))),
                        Shared<unsigned short>(row + (patch + 2 * (offset >> 16))), false);
    }
    a[r] = AsOperand(Element{}, kIsMasked ? a[r] & k.masks[r / 2] : a[r]);
  }
}

// A warp's B fragments for one step.
struct Weights {
  Words<float, 2> b[kNTiles];

  INLINE Weights(const Lane& lane, unsigned step) {
    const unsigned first = step + kKStepBytes + threadIdx.x % kWarp * sizeof(b[0]) +
                           (lane.group * kWarps.n + lane.n) * kNTiles * kWeightTileBytes;
#pragma unroll
    for (int j = 0; j < kNTiles; ++j) b[j] = Shared<Words<float, 2>>(first + j * kWeightTileBytes);
  }

  INLINE void Multiply(float (&accumulators)[kNTiles][4], const unsigned (&a)[4]) const {
#pragma unroll
    for (int j = 0; j < kNTiles; ++j)
      MmaSync(Element{}, accumulators[j], a, b[j].at[0], b[j].at[1]);
  }
};

template <bool kIsMasked>
INLINE inline void MultiplyStep(Accumulators& accumulators, const Lane& lane, const Rows& rows,
                                unsigned patch, unsigned step) {
  const KStep k = Shared<KStep>(step + lane.t * sizeof(KStep));
  const Weights weights(lane, step);
#pragma unroll
  for (int i = 0; i < kMTiles; ++i) {
    unsigned a[4];
    LoadA<kIsMasked>(a, rows.at[i], patch, k);
    weights.Multiply(accumulators[i], a);
  }
}

// Multiplies the same step of each of `taps` rows of the window, which are `tap_bytes` apart. Each
// needs only one more row of the image.
template <bool kIsMasked>
INLINE inline void MultiplyColumn(Accumulators& accumulators, const Lane& lane, const Rows& rows,
                                  unsigned patch, unsigned step, int taps, unsigned tap_bytes) {
  const KStep k = Shared<KStep>(step + lane.t * sizeof(KStep));
  // A phase that has any taps lacks at most one.
  constexpr int kSureTaps = Max(kH.pieces() == 1 ? kH.piece - 1 : 0, 1);
  unsigned a[kMTiles + kH.piece - 1][4];
#pragma unroll
  for (int i = 0; i < kMTiles + kH.piece - 1; ++i) {
    const int tap = i - (kMTiles - 1);
    if (tap >= kSureTaps && tap >= taps) break;
    LoadA<kIsMasked>(a[i], rows.at[0], patch + i * kA.patch.row_pitch * kElementBytes, k);
    if (tap < 0) continue;
    const Weights weights(lane, step + tap * tap_bytes);
#pragma unroll
    for (int m = 0; m < kMTiles; ++m) weights.Multiply(accumulators[m], a[tap + m]);
  }
}

INLINE inline void MultiplyPart(Accumulators& accumulators, const Lane& lane, const Rows& rows,
                                unsigned patch, unsigned part) {
  constexpr int kRowLength = kA.RowLength(kW.piece);
  constexpr bool kIsUniform[] = {kD.is_uniform(), kH.is_uniform(), kW.is_uniform()};
  const PartSize size = Shared<PartSize>(part);
  const unsigned planes = kIsUniform[0] ? kD.piece : size.planes,
                 taps = kIsUniform[1] ? kH.piece : size.rows;
  const unsigned row_length = kIsUniform[2] ? kRowLength : size.row_length;
  const unsigned steps = part + sizeof(PartSize);
  // Channels that pad a chunk need no mask, as they are zeros in the patch.
  constexpr bool kPadsRuns = kA.slack || kA.chunk % kA.unit;
  if constexpr (kReusesRows) {
    constexpr bool kPadsRows = kPadsRuns || (kIsUniform[2] ? kW.piece : 1) * kA.chunk % kK;
    constexpr int kUnrolled = Max(Min(96 / (kH.piece * kMTiles * kNTiles), 4), 1);
    constexpr int kUnrolledPlanes = Max(kUnrolled / DivUp(kRowLength, kK), 1);
    const unsigned row_steps = row_length / kK;
    if (!kIsUniform[1] && taps == 0) return;
#pragma unroll kUnrolledPlanes
    for (unsigned plane = 0; plane < planes; ++plane) {
#pragma unroll kUnrolled
      for (unsigned step = 0; step < row_steps; ++step) {
        MultiplyColumn<kPadsRows>(accumulators, lane, rows, patch,
                                  steps + (plane * taps * row_steps + step) * kStepBytes, taps,
                                  row_steps * kStepBytes);
      }
    }
  } else {
    constexpr int kUnrolled = kA.is_uniform() ? Max(Min(64 / (kMTiles * kNTiles), 12), 2) : 2;
    const unsigned length = planes * taps * row_length, whole = length / kK;
#pragma unroll kUnrolled
    for (unsigned step = 0; step < whole; ++step) {
      MultiplyStep<kPadsRuns>(accumulators, lane, rows, patch, steps + step * kStepBytes);
    }
    if (length % kK)
      MultiplyStep<true>(accumulators, lane, rows, patch, steps + whole * kStepBytes);
  }
}

}  // namespace jcc::thin
