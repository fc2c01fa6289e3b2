// Where tiles and their positions lie, and a block's walk over its tiles.
#pragma once

#include "jit/kernels/tensor_cores.cuh"
#include "jit/kernels/vector.cuh"
#include "specialisation.h"  // Written by the host: Element and kSchedule.

namespace jcc::narrow {

constexpr Axis kH = kSchedule.height, kW = kSchedule.width;
constexpr Patch kSource = kSchedule.source(), kTiled = kSchedule.tiled();
constexpr unsigned kThreads = kSchedule.threads(), kColumns = kSchedule.columns();
constexpr unsigned kSlabs = kSchedule.slabs(), kSharers = kSchedule.sharers;
constexpr unsigned kTaps = kSchedule.taps();
constexpr unsigned kPositions = kSchedule.positions(), kFragments = kSchedule.fragments();
constexpr int kBatch = kSchedule.batch, kImages = kSchedule.images;
constexpr int kSourceWidth = kSchedule.source_width, kTiledWidth = kSchedule.tiled_width;
constexpr int kMergedWidth = kSchedule.merged_width;
constexpr int kSourceChannels = kSchedule.groups * kSourceWidth;
constexpr int kTiledChannels = kSchedule.groups * kTiledWidth;
constexpr int kSlabBytes = kSlab * kElementBytes, kChunkElements = kChunkBytes / kElementBytes;

static_assert(kSourceWidth % kSlab == 0 && kTiledWidth % kSlab == 0);
static_assert(!kMergedWidth ||
                  (kSourceWidth == kSlab && kTiledWidth == kSlab && kMergedWidth % 2 == 0),
              "a pair of weights lies within one of the merged groups");

// The inputs of a group as the weights have them, if a kernel's group has `width`.
constexpr int StoredInputs(int width) { return kMergedWidth ? kMergedWidth : width; }

// Whether a slab's input and an output belong to the same of the layer's groups.
constexpr bool AreLinked(int input, int output) {
  return !kMergedWidth || input / StoredInputs(1) == output % kSlab / StoredInputs(1);
}

struct Position {
  int image, row, column;

  // The n-th, row by row, in a box of that size.
  INLINE static Position Numbered(unsigned n, unsigned rows, unsigned columns) {
    return {static_cast<int>(n / (rows * columns)), static_cast<int>(n / columns % rows),
            static_cast<int>(n % columns)};
  }
  INLINE static Position InTile(unsigned n) { return Numbered(n, kH.tile, kW.tile); }

  INLINE Position operator+(const Position& other) const {
    return {image + other.image, row + other.row, column + other.column};
  }
  INLINE Position Strided() const { return {image, row * kH.stride, column * kW.stride}; }

  // These two are for a tensor of that size.
  INLINE bool IsInside(unsigned rows, unsigned columns) const {
    return image < kBatch && static_cast<unsigned>(row) < rows &&
           static_cast<unsigned>(column) < columns;
  }
  INLINE long long Offset(long long rows, long long columns, long long channels) const {
    return image * (rows * columns * channels) + row * (columns * channels) + column * channels;
  }

  INLINE unsigned BytesInto(Patch patch) const {
    return (image * patch.rows + row) * patch.row_bytes() + column * patch.pixel_bytes();
  }
};

INLINE inline unsigned TapBytes(unsigned tap) {
  const Position at = Position::Numbered(tap, kH.window, kW.window);
  return Position{0, at.row * kH.dilation, at.column * kW.dilation}.BytesInto(kSource);
}

// A lane's row for Ldmatrix, whose matrices are then a fragment's two halves for the first half
// of a slab, and the same for the second.
INLINE inline unsigned LanePosition(unsigned fragment) {
  return fragment * kFragment + threadIdx.x % kFragment;
}
INLINE inline unsigned LaneBytes() { return threadIdx.x % 32 / kFragment * kChunkBytes; }

// Past the tile's end, the last position stands in.
INLINE inline unsigned SourceBytes(unsigned position) {
  const unsigned n = position < kPositions ? position : kPositions - 1;
  return Position::InTile(n).Strided().BytesInto(kSource) + LaneBytes();
}

// Copies this block's channels, from `corner` on, with zeros for what lies outside the tensor.
INLINE inline void StartPatch(unsigned to, Patch patch, const Element* tensor, int rows,
                              int columns, int channels, Position corner) {
  // A thread goes down a column of chunks, which takes little index arithmetic.
  const unsigned chunks = patch.channels / kChunkElements, across = patch.columns * chunks;
  const unsigned teams = across < kThreads ? kThreads / across : 1;
  const unsigned lines = patch.images * patch.rows;
  tensor += blockIdx.x % kColumns * patch.channels;
#pragma unroll 1
  for (unsigned item = threadIdx.x; item < teams * across; item += kThreads) {
    const int column = item % across / chunks, chunk = item % chunks;
    const Element* top = tensor +
                         (corner + Position{0, 0, column}).Offset(rows, columns, channels) +
                         chunk * kChunkElements;
#pragma unroll 4
    for (unsigned line = teams > 1 ? item / across : 0; line < lines; line += teams) {
      const Position down = patch.images > 1 ? Position::Numbered(line, patch.rows, 1)
                                             : Position{0, static_cast<int>(line), 0};
      const Position within = down + Position{0, 0, column};
      CpAsync(to + line * patch.row_bytes() + column * patch.pixel_bytes() + chunk * kChunkBytes,
              top + down.Offset(rows, columns, channels),
              (corner + within).IsInside(rows, columns));
    }
  }
}

INLINE inline void StartSource(unsigned to, const Element* source, Position corner) {
  StartPatch(to, kSource, source, kH.source_size, kW.source_size, kSourceChannels,
             corner.Strided() + Position{0, -kH.low, -kW.low});
}

// For each of this block's tiles, `start` begins to copy it, and `use` is called once it has
// arrived. Both take an address in shared memory and the tile's corner. `prepare` runs once, while
// the first copies are under way.
template <typename Start, typename Prepare, typename Use>
INLINE inline void ForEachTile(unsigned splits, Start start, Prepare prepare, Use use) {
  constexpr unsigned kTiles = kSchedule.tiles(), kStages = kSchedule.stages;
  constexpr unsigned kStageBytes = kSchedule.stage_bytes(), kRows = kH.tiles(),
                     kAcross = kW.tiles();
  auto tile = [&](unsigned step) INLINE { return blockIdx.x / kColumns + step * splits; };
  auto with_tile = [&](unsigned step, auto act) INLINE {
    const Position at = Position::Numbered(tile(step), kRows, kAcross);
    act(SharedMemory() + step % kStages * kStageBytes,
        Position{at.image * kImages, at.row * kH.tile, at.column * kW.tile});
  };
  auto fetch = [&](unsigned step) INLINE {
    if (tile(step) < kTiles) with_tile(step, start);
    CpAsyncCommit();
  };
#pragma unroll 1
  for (unsigned step = 0; step < kStages; ++step) fetch(step);
  prepare();
#pragma unroll 1
  for (unsigned step = 0; tile(step) < kTiles; ++step) {
    CpAsyncWait<kStages - 1>();
    __syncthreads();
    with_tile(step, use);
    __syncthreads();
    fetch(step + kStages);
  }
}

}  // namespace jcc::narrow
