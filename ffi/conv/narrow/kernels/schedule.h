// Everything that a kernel for narrow groups is specialised to. The host fills one in (recipes.cc)
// and hands it to NVRTC as the constant `kSchedule`, so this file is compiled for both.
//
// A block owns a few groups and visits tiles of positions. It copies what a tile reads of the
// source (x, or y in the input gradient) to shared memory, as a patch. A warp owns a slab of
// channels, and multiplies it on the tensor cores, for a fragment of the tile's positions at a
// time.
#pragma once

#include "conv/tiling/kernels/axis.h"

namespace jcc::narrow {

constexpr int kSlab = 16, kFragment = 16;
constexpr int kElementBytes = 2, kChunkBytes = 16;

// Tap r links position t of a tile with position t * stride + r * dilation - low of the source. The
// input gradient, which has no stride, takes the taps in reverse.
struct Axis {
  int source_size, tiled_size;
  int window, stride, dilation, low;
  int tile;

  constexpr int tiles() const { return DivUp(tiled_size, tile); }
  constexpr int span() const { return (tile - 1) * stride + (window - 1) * dilation + 1; }
};

// A block of a tensor as it lies in shared memory.
struct Patch {
  int images, rows, columns, channels;
  int used_columns;  // How many of a row a fragment takes before it goes on in the next.

  // Both are padded, so that any 8 positions of a fragment lie in different banks.
  constexpr int pixel_bytes() const { return channels * kElementBytes + kChunkBytes; }
  constexpr int row_bytes() const {
    return columns * pixel_bytes() + ((used_columns - columns) * pixel_bytes() & 127);
  }
  constexpr int bytes() const { return images * rows * row_bytes(); }
};

struct Schedule {
  int transposed, wgrad;  // Whether this is the input gradient, or the weight gradient.
  int batch, groups;
  int source_width, tiled_width;  // The channels that one group has.
  // Layers with 2, 4 or 8 channels to a group run as groups of one slab, with block-diagonal
  // weights. This is then their own width, and otherwise 0.
  int merged_width;
  Axis height, width;
  int images;  // In a tile.
  int block_groups;
  // How many warps share a slab. They divide the fragments, or in the weight gradient the taps.
  int sharers;
  int stages;  // How many tiles are in shared memory at once.

  constexpr int taps() const { return height.window * width.window; }
  constexpr int positions() const { return images * height.tile * width.tile; }
  constexpr int fragments() const { return DivUp(positions(), kFragment); }
  constexpr long long tiles() const {
    return 1LL * DivUp(batch, images) * height.tiles() * width.tiles();
  }
  // Whether a fragment can have positions that the tensor lacks.
  constexpr bool is_ragged() const {
    return positions() % kFragment || batch % images || height.tiled_size % height.tile ||
           width.tiled_size % width.tile;
  }
  constexpr int columns() const { return groups / block_groups; }
  // The weight gradient has a warp for each pair of an input and an output slab.
  constexpr int slabs() const {
    return block_groups * tiled_width / kSlab * (wgrad ? source_width / kSlab : 1);
  }
  constexpr int threads() const { return 32 * slabs() * sharers; }

  constexpr Patch source() const {
    return {images, height.span(), width.span(), block_groups * source_width, width.tile};
  }
  constexpr Patch tiled() const {
    return {images, height.tile, width.tile, block_groups * tiled_width, width.tile};
  }
  constexpr int stage_bytes() const { return source().bytes() + (wgrad ? tiled().bytes() : 0); }
  // The last chunk holds zeros.
  constexpr int shared_bytes() const { return stages * stage_bytes() + kChunkBytes; }

  // How many blocks a multiprocessor should have registers for, and can have shared memory for.
  constexpr int min_blocks() const {
    const int held = wgrad ? 8 * DivUp(taps(), sharers) : 4 * taps() * source_width / kSlab;
    const int by_registers =
        65536 / (threads() * (held + 44 + 12 * wgrad + 4 * (merged_width > 0)));
    const int by_memory = (227 << 10) / (shared_bytes() + 1024);
    return Max(Min(by_registers, by_memory), 1);
  }
};

}  // namespace jcc::narrow
