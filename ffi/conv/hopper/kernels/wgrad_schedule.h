// How the weight gradient is cut up.
//
// A block keeps the accumulators of a set of taps, a range of inputs and a range of outputs: its
// column. It takes its share of the tiles of y, whose pixels are the MMAs' K. A slab is some of x's
// channels at one tap.
//
// In 16 bits the tensor cores read both operands as TMA left them. A slab is a row's width of
// channels, and one MMA spans several slabs that lie at even steps in shared memory, as those of a
// row of the window do.
//
// In TF32 they read only K-major operands, and K is the pixels. So y is transposed in shared
// memory, and x goes through registers, where a tap is only an address. A slab is a warp's 16 rows
// of an MMA. Each warp has strips of slabs whose taps follow each other along one axis, so that a
// fragment of x is loaded once and then meets another step of y for each tap.
#pragma once

#include "conv/hopper/kernels/tiling.h"

namespace jcc::hopper {

constexpr int kMaxSpan = 8;
constexpr int kYMaps = 8;  // One for each set of the spatial axes along which a tile overlaps.
constexpr int kWarpSlab = kM / kWarps;
// The channels after a row of x in TF32. A fragment takes 32 bytes from each of four rows, which
// with these fall into different banks.
constexpr int kRowPadding = 8;
constexpr int kTransposers = kWarps - 1;  // The warps of the producer that do not drive TMA.

struct TapSet {
  int first_patch, patches;
  int first_strip, strips;  // In TF32, for one slab's worth of the inputs.
};

// One MMA of a kernel in 16 bits.
struct Mma {
  int x_offset, x_step;  // In bytes of a stage.
  int output;            // The first of the column's.
  // For each slab, `tap * input tile + first input`. It is -1 where the accumulators are thrown
  // away.
  int slabs[kMaxSpan];
};

// One strip of a kernel in TF32.
struct Strip {
  int patch, row;             // Where its first tap reads.
  int count, taps[kMaxSpan];  // The accumulators of further taps are thrown away.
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
  int inputs, outputs, element_bytes;
  int x_cut;          // The channels of x's first piece, or 0 if it is whole.
  int sets, patches;  // `patches` is the most in any set.

  int x_block, y_block;  // The channels in a row.
  int input_tile, output_tile;
  int x_is_m;           // Whether x's channels lie along M, or else y's do.
  int span;             // Slabs in an MMA, or in a strip.
  int tap_rows;         // From one tap of a strip to the next, in rows of their patch.
  int fragments;        // Those that a strip loads for a tile.
  int consumers, mmas;  // Warpgroups, and how many each has.
  int stages;
  int is_direct;  // Whether there is one split and one run, whose accumulators are the result.
  int run;  // After this many tiles the accumulators go to memory, as tensor cores lose bits of
            // long ones.

  constexpr bool is_tf32() const { return element_bytes == 4; }
  constexpr int k() const { return kKBytes / element_bytes; }
  constexpr int n() const { return x_is_m ? output_tile : span * x_block; }
  constexpr Warpgroups warpgroups() const { return {consumers, mmas * n() / 2, is_tf32()}; }

  constexpr int x_row() const { return x_block + (is_tf32() ? kRowPadding : 0); }
  constexpr int x_row_bytes() const { return x_row() * element_bytes; }
  constexpr int y_row_bytes() const { return y_block * element_bytes; }
  constexpr int x_box_bytes() const { return tiling.patch.volume() * x_row_bytes(); }
  constexpr int y_box_bytes() const { return tiling.tile.volume() * y_row_bytes(); }
  constexpr int x_boxes() const { return input_tile / x_block; }  // For each patch.
  constexpr int y_boxes() const { return output_tile / y_block; }
  constexpr int XOffset(int box) const { return box * Aligned(x_box_bytes()); }
  constexpr int YOffset(int box) const {
    return XOffset(patches * x_boxes()) + box * Aligned(y_box_bytes());
  }
  constexpr int stage_bytes() const { return YOffset(y_boxes()); }
  // With the stage's barriers: full, empty, and in TF32 transposed.
  constexpr int stage_room() const { return stage_bytes() + (2 + is_tf32()) * kBarrierBytes; }
  constexpr int shared_bytes() const { return stages * stage_room(); }

  // A thread transposes a square of four channels of four pixels at a time, and keeps its channels.
  // So the transposers together take this many pixels.
  constexpr int transposed_pixels() const { return 32 * kTransposers / (n() / 4) * 4; }
  // Whether that leaves each consumer thread with the accumulators of four neighbouring channels.
  constexpr bool stores_vectors() const { return n() % 32 == 0; }

  // The fragment that starts at that row of a strip serves its tap for the step along K that starts
  // at this pixel of the tile. It is -1 if there is no such step.
  constexpr int StepOf(int row, int tap) const {
    const int own = row - tap * tap_rows;
    const int pixel = own < 0 ? -1 : tiling.PixelOf(own);
    return pixel < tiling.tile.volume() && pixel % kGroup == 0 ? pixel : -1;
  }
  // The first row after that one at which a fragment starts. There must be one.
  constexpr int NextFragment(int row) const {
    while (true) {
      ++row;
      for (int tap = 0; tap < span; ++tap) {
        if (StepOf(row, tap) >= 0) return row;
      }
    }
  }

  constexpr int columns() const {
    return sets * DivUp(inputs, input_tile) * DivUp(outputs, output_tile);
  }
  constexpr Column ColumnOf(unsigned number) const {
    const unsigned across = DivUp(outputs, output_tile);
    return {static_cast<int>(number % sets), static_cast<int>(number / sets / across) * input_tile,
            static_cast<int>(number / sets % across) * output_tile};
  }

  // Partial sums lie in memory as they do in registers: in fours, with the threads innermost.
  constexpr int fours() const { return consumers * kWarpgroup * warpgroups().accumulators / 4; }
};

}  // namespace jcc::hopper
