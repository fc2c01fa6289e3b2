// Everything that the dense weight gradient is specialised to. The host fills one in (recipes.cc)
// and hands it to NVRTC as the constant `kSchedule`, so this file is compiled for both.
//
// A group's gradient is a matrix with a row for each tap and input channel, and a column for each
// output channel. A block owns a tile of it, and each of its warps some slabs of that tile. The
// block sums over y's positions, which are numbered in one line, a step of `depth` at a time.
#pragma once

#include "conv/tiling/kernels/axis.h"

namespace jcc::dense {

constexpr int kSlab = 16;
constexpr int kElementBytes = 2, kChunkBytes = 16, kChunk = kChunkBytes / kElementBytes;

// How a tile's rows, or its outputs, are dealt out.
struct Side {
  int length;        // Of the whole matrix.
  int warps, slabs;  // A block's warps along this side, and the slabs of each.

  constexpr int tile() const { return warps * slabs * kSlab; }
  constexpr int tiles() const { return (length + tile() - 1) / tile(); }
};

struct Schedule {
  int batch, groups, inputs;
  bool outputs_last;
  Axis axes[3];
  Side rows, outputs;
  int depth;
  int stages;  // How many steps are in shared memory at once.
  // After so many steps, the tensor cores' sums are added to the block's own, and start afresh.
  int run_steps;

  constexpr long long positions() const {
    return 1LL * batch * axes[0].out * axes[1].out * axes[2].out;
  }
  constexpr long long steps() const { return (positions() + depth - 1) / depth; }
  constexpr long long tiles() const { return 1LL * groups * rows.tiles() * outputs.tiles(); }
  constexpr int threads() const { return 32 * rows.warps * outputs.warps; }

  // A position holds the tile's rows and then its outputs. It is padded to an odd number of chunks,
  // so that any 8 in a row lie in different banks.
  constexpr int position_bytes() const {
    return (rows.tile() + outputs.tile()) * kElementBytes + kChunkBytes;
  }
  constexpr int stage_bytes() const { return depth * position_bytes(); }
  constexpr int shared_bytes() const { return stages * stage_bytes(); }

  // How many blocks a multiprocessor can have registers for.
  constexpr int min_blocks() const {
    const int blocks = 65536 / (threads() * (8 * rows.slabs * outputs.slabs + 88));
    return blocks > 1 ? blocks : 1;
  }
};

}  // namespace jcc::dense
