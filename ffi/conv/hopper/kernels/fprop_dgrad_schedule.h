// How the forward pass and the input gradient are cut up.
//
// Both compute a result from a source: y from x, or x from y. The result falls into phases, each a
// lattice of its pixels: one for the forward pass, and one for each remainder of a stride for the
// input gradient. A phase has its own taps, which are grouped by the patch that they read. No zeros
// are stuffed anywhere.
//
// A job is a tile of one phase, with a range of the result's channels. It goes over the source's
// channels in chunks, and within a chunk over its patches and their taps.
#pragma once

#include "conv/hopper/kernels/tiling.h"

namespace jcc::hopper {

struct Phase {
  Point origin;
  int first_patch, patches;
};
struct Patch {
  Point offset;
  int first_tap, taps;
};
struct Tap {
  int index;  // In the window.
  int shift;  // In rows of its patch.
};

struct Job {
  Point corner;  // On the phase's lattice.
  int phase, channel;
  unsigned part;  // Of the region's sums. The tiles and their phases have one each.
};

struct FpropDgrad {
  Tiling tiling;
  Point source_size, source_step, result_size, result_step;
  int inputs, outputs;  // The source's channels and the result's.
  int element_bytes, result_bytes;
  int phases, taps;
  int phases_together;   // How many a block takes in a row. All, to even out their work.
  int alike_taps;        // How many each patch has, if they all have the same shifts. Or else 0.
  int mn_major_weights;  // Whether they are MN-major, with the result's channels innermost.

  // These describe the region, in the terms of conv/hopper/epilogue.h.
  int tail_rows;     // The tail's rows, or 0 without one. No tile lies in two of them.
  int rooms, masks;  // In each stage of the slices.
  int part_bytes;    // The size of one channel's partial sums.

  // The channels of the first piece, or 0 for a whole tensor. One of the region's operands may be
  // in pieces, and `cut_operand` is its number.
  int source_cut, result_cut, operand_cut, cut_operand;

  int chunk, channels;
  // The MMAs cover `positions` positions, whose groups start `group_rows` apart. Positions that
  // fall on a halo are computed, and thrown away.
  int positions, group_rows;
  int pixels_are_m;  // Whether the pixels lie along M, or else the channels do.
  int skips;         // Whether patches that are all padding are left out.
  int resident;      // Whether the weights are loaded only once, with a stage for each.
  int patch_stages, weight_stages, slice_stages;

  constexpr int chunks() const { return DivUp(inputs, chunk); }
  constexpr int channel_tiles() const { return DivUp(outputs, channels); }
  constexpr int row_bytes() const { return chunk * element_bytes; }
  constexpr int mmas() const { return (pixels_are_m ? positions : channels) / kM; }
  constexpr int n() const { return pixels_are_m ? channels : positions; }
  constexpr Warpgroups warpgroups() const { return {2, mmas() * n() / 2}; }

  // The most channels that divide the tile's, and fit a row.
  constexpr int Block(int bytes) const {
    const int divisor = channels & -channels;
    return divisor * bytes < 128 ? divisor : 128 / bytes;
  }
  constexpr int weight_block() const { return mn_major_weights ? Block(element_bytes) : channels; }
  constexpr int result_block() const { return Block(result_bytes); }

  // The result leaves through shared memory, in slices of one or two blocks of channels.
  constexpr int slice() const { return pixels_are_m ? result_block() : kM; }
  constexpr int slices() const { return channels / slice(); }
  constexpr bool wastes() const { return positions > tiling.tile.volume(); }

  constexpr int patch_bytes() const { return tiling.patch.volume() * row_bytes(); }
  constexpr int weight_bytes() const { return channels * row_bytes(); }
  constexpr int slice_bytes() const { return tiling.tile.volume() * slice() * result_bytes; }
  // The shared memory for one TMA box, with a row for what is thrown away. The tail goes over 16
  // rows at a time.
  constexpr int box_room(int bytes) const {
    const int rows = tiling.tile.volume() + wastes();
    return Aligned((tail_rows ? DivUp(rows, 16) * 16 : rows) * result_block() * bytes);
  }
  constexpr int room(int bytes) const { return slice() / result_block() * box_room(bytes); }
  constexpr int slice_room() const { return rooms * room(result_bytes) + masks * room(1); }
  constexpr unsigned InSlice(unsigned pixel, unsigned channel, unsigned bytes) const {
    const unsigned block = result_block();
    return channel / block * box_room(bytes) +
           Swizzled(pixel, channel % block * bytes, block * bytes);
  }
  constexpr unsigned InSlice(unsigned pixel, unsigned channel) const {
    return InSlice(pixel, channel, result_bytes);
  }

  constexpr int parts() const { return tiling.counts.volume() * phases; }
  constexpr int parts_in_a_row() const { return parts() / (tail_rows ? tail_rows : 1); }
  // Whether any tile overhangs the result.
  constexpr bool is_ragged() const {
    bool overhangs = false;
    for (int i = 0; i < kAxes; ++i) {
      overhangs |= tiling.counts.at[i] * tiling.tile.at[i] * result_step.at[i] > result_size.at[i];
    }
    return overhangs;
  }
  // Whether the result has that pixel of the tile whose first pixel is at `start`.
  constexpr bool HasPixel(Point start, unsigned pixel) const {
    bool is_inside = true;
    for (int i = 0; i < kAxes; pixel /= tiling.tile.at[i++]) {
      is_inside &= start.at[i] + static_cast<int>(pixel % tiling.tile.at[i]) * result_step.at[i] <
                   result_size.at[i];
    }
    return is_inside;
  }

  constexpr int weights_at() const { return patch_stages * Aligned(patch_bytes()); }
  constexpr int slices_at() const { return weights_at() + weight_stages * Aligned(weight_bytes()); }
  constexpr int barriers_at() const { return slices_at() + slice_stages * slice_room(); }
  constexpr int barriers() const {
    return 2 * (patch_stages + weight_stages + 1) + 3 * slice_stages;
  }
  constexpr int shared_bytes() const {
    // Wasted positions may lie beyond their patch.
    const int beyond = RowOf(positions - 1) - tiling.RowOf(tiling.tile.volume() - 1);
    const int read = weights_at() + beyond * row_bytes();
    const int used = barriers_at() + barriers() * kBarrierBytes;
    return read > used ? read : used;
  }

  constexpr int RowOf(unsigned position) const {
    return position / kGroup * group_rows + position % kGroup;
  }
  constexpr int PixelOf(unsigned position) const {
    return wastes() ? tiling.PixelOf(RowOf(position)) : position;
  }

  // Blocks take turns at these.
  constexpr int rounds() const {
    return tiling.counts.volume() * channel_tiles() * (phases / phases_together);
  }
  constexpr unsigned Jobs(unsigned block, unsigned blocks) const {
    return (rounds() - block + blocks - 1) / blocks * phases_together;
  }
  constexpr Job JobOf(unsigned block, unsigned blocks, unsigned i) const {
    const unsigned job =
        (block + i / phases_together * blocks) * phases_together + i % phases_together;
    return {tiling.Corner(job / phases / channel_tiles()), static_cast<int>(job % phases),
            static_cast<int>(job / phases % channel_tiles()) * channels,
            job / phases / channel_tiles() * phases + job % phases};
  }

  constexpr bool Needs(const Job& job, const Patch& patch) const {
    const Point first = Place(job.corner, source_step, patch.offset);
    bool is_inside = true;
    for (int i = 1; i < kAxes; ++i) {
      const int last = first.at[i] + (tiling.patch.at[i] - 1) * source_step.at[i];
      is_inside &= last >= 0 && first.at[i] < source_size.at[i];
    }
    return is_inside || !skips;
  }
};

}  // namespace jcc::hopper
