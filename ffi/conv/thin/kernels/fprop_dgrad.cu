// The forward pass and the input gradient. A block keeps its weights in shared memory if they fit,
// and visits its share of the tiles.
#include "conv/thin/kernels/epilogue.cuh"

namespace jcc::thin {

constexpr unsigned kPhases = kA.phases(), kPieces = kA.pieces();
constexpr unsigned kWeightsAt = kSchedule.weights_at(), kPartBytes = kSchedule.part_bytes();
constexpr long long kResultElements =
    1LL * kA.batch * kD.result_size() * kH.result_size() * kW.result_size() * kResultChannels;

static_assert(kNTaps * kGemm.slice <= kWarps.columns());
static_assert(kW.overlap() == 0 || kW.axis.stride == 1);
static_assert(kNTaps == 1 || (kSchedule.is_staged && kW.stride() == 1),
              "col2im goes through shared memory");

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks)
    thin_fprop_dgrad(const Element* __restrict__ source, const Element* __restrict__ weights,
                     Result* __restrict__ result, JCC_REGION_PARAMETERS,
                     float* __restrict__ partials, unsigned splits) {
  constexpr Im2col a = kA;
  const Lane lane;
  const Column block;
  const Writer writer{{result, JCC_REGION_TENSORS}, partials + block.split * kResultElements};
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
  const Col2im col2im(lane);
#pragma unroll 1
  for (unsigned tile = first_tile; tile < kTiles; tile += splits) {
    unsigned patch = 0;
#pragma unroll 1
    for (unsigned phase = 0; phase < kPhases; ++phase) {
      Accumulators accumulators = {};
#pragma unroll 1
      for (unsigned piece = 0; piece < pieces; ++piece) {
        if (!kSharesPatch || phase == 0) patch = pipeline.Next();
        if constexpr (!kSchedule.is_resident) {
          if (kSharesPatch) __syncthreads();
          StorePart(part_at(0, 0), weights, block, a.PartOf(phase, block.first_piece + piece));
          __syncthreads();
        }
        MultiplyPart(accumulators, lane, rows, patch, part_at(phase, piece));
      }
      if constexpr (kSchedule.is_staged) {
        if (kSharesPatch && phase > 0)
          __syncthreads();  // Others may still be reading the last phase's.
        col2im.Stage(accumulators, lane);
        __syncthreads();
        Col2im::Write(block, writer, a.TileOf(tile), a.PhaseOf(phase));
      } else {
        WriteDirectly(accumulators, lane, block, writer, a.TileOf(tile), a.PhaseOf(phase));
      }
    }
  }
}

// The second kernel of split-K adds the splits up in a fixed order, and applies the epilogue.
extern "C" __global__ void __launch_bounds__(kSumThreads)
    thin_sum(const float* __restrict__ partials, Result* __restrict__ result,
             JCC_REGION_PARAMETERS) {
  if constexpr (Column::kSplits > 1) {
    const unsigned element = blockIdx.x * kSumThreads + threadIdx.x;
    if (element >= kResultElements) return;
    Vector<1> sum{};
#pragma unroll 16
    for (unsigned i = 0; i < Column::kSplits; ++i)
      sum.at[0] += partials[i * kResultElements + element];
    const Output own = Output{result, JCC_REGION_TENSORS}.From(element % kResultChannels);
    Store(result + element, own.Value(result + element, sum));
  }
}

}  // namespace jcc::thin
