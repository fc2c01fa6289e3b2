// The weight gradient of any layer whose channels are whole vectors, as a matrix product. Every sum
// has a fixed order, so the result is reproducible.
#include "conv/tiling/kernels/split_k.cuh"
#include "jit/kernels/tensor_cores.cuh"

namespace jcc::dense {

constexpr Axis kD = kSchedule.axes[0], kH = kSchedule.axes[1], kW = kSchedule.axes[2];
constexpr Side kRows = kSchedule.rows, kOutputs = kSchedule.outputs;
constexpr unsigned kThreads = kSchedule.threads(), kTiles = kSchedule.tiles();
constexpr unsigned kPositions = kSchedule.positions(), kSteps = kSchedule.steps();
constexpr unsigned kDepth = kSchedule.depth, kStages = kSchedule.stages;
constexpr unsigned kRunSteps = kSchedule.run_steps, kInputs = kSchedule.inputs;
constexpr unsigned kPositionBytes = kSchedule.position_bytes();
constexpr unsigned kStageBytes = kSchedule.stage_bytes();
constexpr unsigned kRowBytes = kRows.tile() * kElementBytes;
constexpr long long kXChannels = 1LL * kSchedule.groups * kInputs;
constexpr long long kYChannels = 1LL * kSchedule.groups * kOutputs.length;
constexpr bool kOutputsLast = kSchedule.outputs_last;
constexpr unsigned kLanes = 8;  // They copy one position together, a cache line at a time.

using Sums = float[kRows.slabs][kOutputs.slabs][2][4];

struct Place {
  int depth, row, column;

  // The n-th in a box of that size.
  INLINE static Place Numbered(unsigned n, unsigned depths, unsigned rows, unsigned columns) {
    return {static_cast<int>(n / (rows * columns) % depths), static_cast<int>(n / columns % rows),
            static_cast<int>(n % columns)};
  }

  INLINE long long OffsetInX() const {
    return ((1LL * depth * kH.size + row) * kW.size + column) * kXChannels;
  }
};

INLINE inline bool IsInside(Axis axis, unsigned position) {
  return !axis.overhangs() || position < static_cast<unsigned>(axis.size);
}

// Where a block's tile starts.
struct Tile {
  unsigned row = blockIdx.x % kRows.tiles() * kRows.tile();
  unsigned output = blockIdx.x / kRows.tiles() % kOutputs.tiles() * kOutputs.tile();
  unsigned group = blockIdx.x % kTiles / (kRows.tiles() * kOutputs.tiles());
};

// Calls `copy` with each of this lane's chunks of a side, and whether the matrix has it.
template <typename Copy>
INLINE inline void ForOwnChunks(Side side, unsigned first, Copy copy) {
#pragma unroll
  for (int start = 0; start < side.tile(); start += kLanes * kChunk) {
    const int within = start + threadIdx.x % kLanes * kChunk;
    if (side.tile() % (kLanes * kChunk) != 0 && within >= side.tile()) continue;
    copy(within, side.length % side.tile() == 0 || first + within < 1u * side.length);
  }
}

// Starts to copy what the tile needs of y's position n, with zeros for what does not exist.
INLINE inline void StartPosition(unsigned to, const Element* x, const Element* y, Tile tile,
                                 unsigned n) {
  const bool exists = kPositions % kDepth == 0 || n < kPositions;
  const Place at = Place::Numbered(n, kD.out, kH.out, kW.out);
  const Place corner{at.depth * kD.stride - kD.low, at.row * kH.stride - kH.low,
                     at.column * kW.stride - kW.low};
  const unsigned image = n / (1u * kD.out * kH.out * kW.out);
  x += image * Place{kD.size, 0, 0}.OffsetInX() + corner.OffsetInX() + tile.group * kInputs;
  ForOwnChunks(kRows, tile.row, [&](unsigned within, bool is_row) INLINE {
    const unsigned row = tile.row + within;
    const Place tap = Place::Numbered(row / kInputs, kD.window, kH.window, kW.window);
    const Place shift{tap.depth * kD.dilation, tap.row * kH.dilation, tap.column * kW.dilation};
    CpAsync<true>(to + within * kElementBytes, x + (shift.OffsetInX() + row % kInputs),
                  exists & is_row & IsInside(kD, corner.depth + shift.depth) &
                      IsInside(kH, corner.row + shift.row) &
                      IsInside(kW, corner.column + shift.column));
  });
  y += n * kYChannels + (tile.group * kOutputs.length + tile.output);
  ForOwnChunks(kOutputs, tile.output, [&](unsigned within, bool is_output) INLINE {
    CpAsync<true>(to + kRowBytes + within * kElementBytes, y + within, exists & is_output);
  });
}

// `rows` and `outputs` are this lane's addresses in the warp's first slabs.
INLINE inline void MultiplyStep(Sums& sums, unsigned rows, unsigned outputs) {
#pragma unroll
  for (unsigned k = 0; k < kDepth; k += kSlab) {
    unsigned b[kOutputs.slabs][4];
#pragma unroll
    for (int j = 0; j < kOutputs.slabs; ++j) {
      Ldmatrix<true>(b[j], outputs + k * kPositionBytes + j * kSlab * kElementBytes);
    }
#pragma unroll
    for (int i = 0; i < kRows.slabs; ++i) {
      unsigned a[4];
      Ldmatrix<true>(a, rows + k * kPositionBytes + i * kSlab * kElementBytes);
#pragma unroll
      for (int j = 0; j < kOutputs.slabs; ++j) {
        MmaSync(Element{}, sums[i][j][0], a, b[j][0], b[j][1]);
        MmaSync(Element{}, sums[i][j][1], a, b[j][2], b[j][3]);
      }
    }
  }
}

// Writes a run's sums to the block's partial sums, or `adds` them. `warp` is where its slabs start.
INLINE inline void Deposit(const Sums& sums, float* partials, Tile warp, bool adds) {
  constexpr long long kRowStep = kOutputsLast ? kYChannels : 1;
  constexpr long long kOutputStep = kOutputsLast ? 1 : kRows.length;
  constexpr int kTogether = kOutputsLast ? 2 : 1;
  const unsigned top = warp.row + threadIdx.x % 32 / 4, left = warp.output + threadIdx.x % 4 * 2;
  partials += top * kRowStep + (warp.group * kOutputs.length + left) * kOutputStep;
#pragma unroll
  for (int down = 0; down < kRows.slabs * kSlab; down += 8) {
#pragma unroll
    for (int across = 0; across < kOutputs.slabs * kSlab; across += 8) {
      if (top + down >= kRows.length || left + across >= kOutputs.length) continue;
      const float* pair = &sums[down / kSlab][across / kSlab][across / 8 % 2][down / 8 % 2 * 2];
#pragma unroll
      for (int first = 0; first < 2; first += kTogether) {
        float* address = partials + down * kRowStep + (across + first) * kOutputStep;
        Vector<kTogether> total = Load<kTogether>(address, adds);
#pragma unroll
        for (int i = 0; i < kTogether; ++i) total.at[i] += pair[first + i];
        Store(address, total);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, kSchedule.min_blocks())
    dense_wgrad(const Element* __restrict__ x, const Element* __restrict__ y, float* partials,
                unsigned splits) {
  const Tile tile;
  // The splits take the steps in turns, so that all blocks read the same stretch of memory.
  const unsigned split = blockIdx.x / kTiles, steps = (kSteps - split + splits - 1) / splits;
  const unsigned row = threadIdx.x / 32 % kRows.warps * kRows.slabs * kSlab;
  const unsigned output = threadIdx.x / 32 / kRows.warps * kOutputs.slabs * kSlab;
  // Each operand is loaded in the order that a product takes it, or its registers would be moved.
  const unsigned lane = threadIdx.x % 8, second = threadIdx.x / 8 % 2, late = threadIdx.x / 16 % 2;
  const unsigned in_rows = (lane + 8 * late) * kPositionBytes + second * kChunkBytes;
  const unsigned in_outputs = (lane + 8 * second) * kPositionBytes + late * kChunkBytes;

  auto stage = [&](unsigned step) INLINE { return SharedMemory() + step % kStages * kStageBytes; };
  auto fetch = [&](unsigned step) INLINE {
    if (step < steps) {
#pragma unroll
      for (unsigned start = 0; start < kDepth; start += kThreads / kLanes) {
        const unsigned k = start + threadIdx.x / kLanes;
        StartPosition(stage(step) + k * kPositionBytes, x, y, tile,
                      (split + step * splits) * kDepth + k);
      }
    }
    CpAsyncCommit();
  };
#pragma unroll 1
  for (unsigned step = 0; step + 1 < kStages; ++step) fetch(step);
#pragma unroll 1
  for (unsigned first = 0; first < steps; first += kRunSteps) {
    Sums sums = {};
    const unsigned end = first + kRunSteps < steps ? first + kRunSteps : steps;
#pragma unroll 1
    for (unsigned step = first; step < end; ++step) {
      CpAsyncWait<kStages - 2>();
      __syncthreads();  // This step has arrived, and nobody still reads the one before it.
      fetch(step + kStages - 1);
      MultiplyStep(sums, stage(step) + in_rows + row * kElementBytes,
                   stage(step) + in_outputs + kRowBytes + output * kElementBytes);
    }
    Deposit(sums, partials + split * kWeights, {tile.row + row, tile.output + output, tile.group},
            first > 0);
  }
}

}  // namespace jcc::dense
