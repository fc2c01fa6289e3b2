// Everything that a depthwise kernel is specialised to. The host fills one in (specialise.cc) and
// hands it to NVRTC as the constant `kSchedule`, so this file is compiled for both.
//
// A thread owns a few adjacent channels and a tile of positions, and unrolls a chunk of the
// window's taps at a time. Along every axis, whatever the pass, stride and dilation, that is
// arranged so that
//
//     tap j of the chunk links position t of the tile with element t * slide + j of the source,
//
// where the source is x (y in the input gradient) and the tile lies in the other one. Each source
// element is therefore loaded once for all the products that use it.
#pragma once

namespace jcc::depthwise {

struct Axis {
  long long source_size, tiled_size;
  long long window, stride, dilation, low;

  int tile, chunk;
  long long tiles;  // How many tiles cover the axis.

  // A tile's positions are `spacing` apart, so that under stride or dilation they still share their
  // taps and source elements. Tiles interleave to fill the gaps.
  long long spacing;
  long long slide;
  long long source_step;  // From one source element to the next. Negative in the input gradient.

  // In the input gradient only every `tap_step`-th tap meets a given position, and only every
  // `common`-th position meets any. `inverse` is 1 / (dilation / common), modulo `tap_step`.
  long long tap_step, common, inverse;

  // What lets checks be compiled away: how many taps every chunk has, the range of a chunk's first
  // source element, and whether any tile overhangs the end.
  long long sure_taps, least_source, most_source;
  int overhangs;

  int chunks;  // How many chunks cover the taps of one position.

  // The most taps that meet one position.
  constexpr long long taps() const { return (window + tap_step - 1) / tap_step; }
  constexpr int span() const { return (tile - 1) * slide + chunk; }

  // Whether source element i is padding for every tile, so that its products can be left out.
  constexpr bool is_always_padding(int i) const {
    return most_source + i * source_step < 0 || least_source + i * source_step >= source_size;
  }
};

struct Schedule {
  long long batch, groups;
  // The channels that one group has. At least one of the two is 1.
  long long source_width, tiled_width;
  // A tap's weights are the kernel's last two axes, in which groups and their channels lie so.
  long long weight_group_step, weight_member_step;
  Axis axes[3];  // Depth, height and width. Missing ones have a size of 1.

  // A tile is either unrolled whole, or swept by a loop down its height (sweep.cuh).
  int sweeps;
  int step;  // How many rows of the tile are unrolled.

  int transposed;      // Whether this is the input gradient.
  int vector;          // Channels for each thread.
  long long channels;  // All the channels that threads own.
  // A block is `lanes` threads across the channels, times `slots` tiles. Tiles are numbered down
  // strips that are `strip` tiles wide, so that those of a block overlap in the L1 cache.
  int lanes, slots;
  long long strip;
  int min_blocks;  // For each multiprocessor, which sets the registers that a thread may use.

  int parts;  // How many partial sums a block of the weight gradient writes for each weight.

  constexpr int threads() const { return lanes * slots; }
  // How many rows of the tile a step of a sweep leaves unfinished.
  constexpr int carried_rows() const { return sweeps ? (axes[1].chunk - 1) / axes[1].slide : 0; }
  constexpr long long lane_blocks() const { return (channels / vector + lanes - 1) / lanes; }
  constexpr long long tiles() const {
    return batch * axes[0].tiles * axes[1].tiles * axes[2].tiles;
  }
  constexpr long long chunks() const {
    return 1LL * axes[0].chunks * axes[1].chunks * axes[2].chunks;
  }
  constexpr long long tap_weights() const { return groups * source_width * tiled_width; }
  constexpr long long weights() const {
    return axes[0].window * axes[1].window * axes[2].window * tap_weights();
  }
};

// How many of its accumulators a thread passes through shared memory at once.
constexpr int kStagedAccumulators = 16;
constexpr int kMaxParts = 16;

}  // namespace jcc::depthwise
