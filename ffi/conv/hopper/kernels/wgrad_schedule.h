// How the weight gradient is cut up.
//
// A block keeps the accumulators of a set of taps, a range of inputs and a range of outputs: its
// column. It takes its share of the tiles of y, whose pixels are the MMAs' K. A slab is a row's
// width of x's channels at one tap. One MMA spans several slabs that lie at even steps in shared
// memory, as those of a row of the window do.
#pragma once

#include "conv/hopper/kernels/tiling.h"

namespace jcc::hopper {

constexpr int kElementBytes = 2;
constexpr int kK = kKBytes / kElementBytes;
constexpr int kMaxSpan = 8;
constexpr int kYMaps = 8;  // One for each set of the spatial axes along which a tile overlaps.

struct TapSet {
  int first_patch, patches;
};

struct Mma {
  int x_offset, x_step;  // In bytes of a stage.
  int output;            // The first of the column's.
  // For each slab, `tap * input tile + first input`. It is -1 where the accumulators are thrown
  // away.
  int slabs[kMaxSpan];
};

struct Column {
  int set, input, output;
};

struct Wgrad {
  Tiling tiling;
  Point stride;
  // If a last tile overhung y, the zeros there would meet elements of x that their taps do not
  // reach, and make NaNs of non-finite ones. So along each axis it moves back by this many pixels,
  // and reads y through a tensor map that starts with its own pixels and so has zeros for its
  // neighbour's.
  Point overlap;
  int inputs, outputs;
  int sets, patches;  // The latter is the most in any set.

  int x_block, y_block;  // The channels in a row.
  int input_tile, output_tile;
  int x_is_m;           // Or else y is.
  int span;             // Slabs in an MMA.
  int consumers, mmas;  // Warpgroups, and how many each has.
  int stages;
  int is_direct;  // Whether there is one split and one run, whose accumulators are the result.
  int run;  // After this many tiles the accumulators go to memory, as tensor cores lose bits of
            // long ones.

  constexpr int n() const { return x_is_m ? output_tile : span * x_block; }
  constexpr Team team() const { return {consumers, mmas * n() / 2}; }

  constexpr int x_box_bytes() const { return tiling.patch.volume() * x_block * kElementBytes; }
  constexpr int y_box_bytes() const { return tiling.tile.volume() * y_block * kElementBytes; }
  constexpr int x_boxes() const { return input_tile / x_block; }  // For each patch.
  constexpr int y_boxes() const { return output_tile / y_block; }
  constexpr int XOffset(int box) const { return box * Aligned(x_box_bytes()); }
  constexpr int YOffset(int box) const {
    return XOffset(patches * x_boxes()) + box * Aligned(y_box_bytes());
  }
  constexpr int stage_bytes() const { return YOffset(y_boxes()); }
  constexpr int shared_bytes() const { return stages * (stage_bytes() + 2 * kBarrierBytes); }

  constexpr int columns() const {
    return sets * Pieces(inputs, input_tile) * Pieces(outputs, output_tile);
  }
  constexpr Column ColumnOf(unsigned number) const {
    const unsigned across = Pieces(outputs, output_tile);
    return {static_cast<int>(number % sets), static_cast<int>(number / sets / across) * input_tile,
            static_cast<int>(number / sets % across) * output_tile};
  }

  // Partial sums lie in memory as they do in registers: in fours, with the threads innermost.
  constexpr int fours() const { return consumers * kWarpgroup * team().accumulators / 4; }
};

}  // namespace jcc::hopper
