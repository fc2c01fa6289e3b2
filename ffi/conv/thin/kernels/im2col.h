// The geometry of the thin kernels' operands, for the host and the kernels alike.
//
// Every pass is an implicit GEMM on mma.sync. A block copies the pixels that a tile of positions
// reads to shared memory, as a patch. The im2col matrix is never built: its element (position, k)
// lies at the sum of an offset for the position and one for k, which runs over taps and channels.
// So few channels fill K as well as many do, and data meets only the taps that reach it.
#pragma once

#include "conv/tiling/kernels/axis.h"

// A loop over the axes must be unrolled in a kernel, or the schedule ends up in local memory.
#ifdef __CUDA_ARCH__
#define JCC_FOR_EACH_AXIS(i) _Pragma("unroll") for (int i = 0; i < 3; ++i)
#else
#define JCC_FOR_EACH_AXIS(i) for (int i = 0; i < 3; ++i)
#endif

namespace jcc::thin {

constexpr int kWarp = 32;
constexpr int kM = 16, kN = 8, kKBytes = 32;  // The shape of one mma.sync.
constexpr int kVectorBytes = 16;

constexpr int Padded(int length, int multiple) { return DivUp(length, multiple) * multiple; }

struct Point {
  int image, at[3];
};

// Point number `n` of a block with those sides, the last axis fastest.
constexpr Point Numbered(unsigned n, unsigned depth, unsigned height, unsigned width) {
  return {static_cast<int>(n / (depth * height * width)),
          {static_cast<int>(n / (height * width) % depth), static_cast<int>(n / width % height),
           static_cast<int>(n % width)}};
}

// The taps that reach one phase of the result, in the order of the source.
struct Taps {
  int count;
  int source, tap;  // The first one's offset in the source, and its index in the window.
};

// How a tile walks one spatial axis of the source, which is x, or y if the walk is `backward`.
// Backward, the result falls into one phase for each remainder of the stride, each with its own
// taps.
struct Walk {
  Axis axis;
  int backward;
  // With few outputs, this many adjacent taps of the last axis go into N instead of K. The MMAs
  // then give one partial result for each of those taps, and col2im adds them up.
  int n_taps;
  int tile;   // Positions of one phase of the result.
  int piece;  // The most taps that one patch serves. A longer window takes several.
  // The least source offset over all phases, and how far beyond it the taps of a piece reach.
  int first, reach;
  int row_multiple;  // The rows of the MMAs along this axis are padded to it.

  constexpr int source_size() const { return backward ? axis.out : axis.size; }
  constexpr int result_size() const { return backward ? axis.size : axis.out; }
  constexpr int result_stride() const { return backward ? axis.stride : 1; }
  constexpr int positions() const { return DivUp(result_size(), result_stride()); }
  constexpr int tiles() const { return DivUp(positions(), tile); }
  // The source pixels from one tile to the next.
  constexpr int advance() const { return backward ? tile : tile * axis.stride; }

  // These describe the taps in K. With taps in N, col2im sees to the phases.
  constexpr int phases() const { return n_taps > 1 ? 1 : Min(result_stride(), result_size()); }
  constexpr int stride() const { return backward ? 1 : axis.stride; }
  constexpr int tap_step() const { return n_taps > 1 ? n_taps : backward ? axis.tap_step() : 1; }
  constexpr int source_step() const { return tap_step() * axis.dilation / result_stride(); }
  constexpr int taps() const { return DivUp(axis.window, tap_step()); }
  constexpr int pieces() const { return DivUp(taps(), piece); }

  // If the taps in N do not divide the window, its first block in the source moves this far into
  // the second. The repeated taps have zero weights, which meet only data that those taps do reach.
  constexpr int overlap() const { return n_taps > 1 ? taps() * n_taps - axis.window : 0; }

  constexpr Taps TapsOf(int phase) const {
    if (!backward) return {taps(), -axis.low - overlap() * axis.dilation, -overlap()};
    if (n_taps > 1) {
      return {taps(), first_row() - (taps() - 1) * source_step(), (taps() - 1) * n_taps};
    }
    for (int tap = axis.window - 1; tap >= Max(axis.window - tap_step(), 0); --tap) {
      const int distance = phase + axis.low - tap * axis.dilation;
      if (distance % axis.stride == 0) return {tap / tap_step() + 1, distance / axis.stride, tap};
    }
    return {0, first, 0};
  }
  // Whether every piece of every phase has `piece` taps.
  constexpr bool is_uniform() const {
    const bool has_one_phase = n_taps > 1 || result_stride() == 1;
    const bool are_phases_alike = tap_step() == axis.stride && axis.window % axis.stride == 0;
    return taps() % piece == 0 && (has_one_phase || are_phases_alike);
  }

  // With taps in N, the MMAs also cover this many positions around the tile.
  constexpr int halo() const {
    if (!backward) return (n_taps - 1) * axis.dilation;
    return n_taps == 1 ? 0 : (axis.stride - 1 + axis.low) / axis.stride - first_row();
  }
  constexpr int rows() const { return Padded(tile + halo(), row_multiple); }
  // Backward with taps in N: the first row's position in y, counted from the tile's first position.
  constexpr int first_row() const {
    const int lowest = axis.low - (n_taps - 1) * axis.dilation;
    return lowest > 0 ? DivUp(lowest, axis.stride) : lowest / axis.stride;
  }

  // A patch skips source pixels that no tap reads, and so takes every `grain`-th.
  constexpr int grain() const { return piece > 1 ? Gcd(stride(), source_step()) : stride(); }
  constexpr int extent() const { return ((rows() - 1) * stride() + reach) / grain() + 1; }
};

// A block of a tensor as it lies in shared memory. Offsets and pitches count elements.
struct Patch {
  int size[3], pixel;  // The tensor's sides and channels.
  int images, extent[3], grain[3];
  int channels;
  // A dense patch has all channels, unpadded, so a row is one stretch of memory. That is copied in
  // aligned vectors, and so starts `lead` elements before its first pixel.
  int is_dense, lead;
  int vector;  // Elements in one copy.
  // Adjacent positions are `stride` pixels apart. Padding after each `stride` pixels, and after
  // each row, spreads them over the banks.
  int stride, position_pitch, row_pitch;

  constexpr int lines() const { return images * extent[0] * extent[1]; }
  constexpr int elements() const { return lines() * row_pitch; }
  constexpr int row_vectors() const {
    return is_dense ? DivUp(lead + extent[2] * channels, vector) : extent[2] * channels / vector;
  }
  constexpr unsigned Offset(Point p) const {
    const unsigned line = (p.image * extent[0] + p.at[0]) * extent[1] + p.at[1], column = p.at[2];
    return line * row_pitch + column / stride * position_pitch + column % stride * channels;
  }
};

// The part of K that one patch serves: a piece of the window, and a chunk of the channels.
struct Part {
  Taps taps[3];
  int piece[3], channel;
};

// One index of K. If it only pads K, its offset is still within the patch.
struct KIndex {
  bool exists;
  unsigned offset;
  int tap, channel;  // In the window, and in the group.
  int overlap = 0;   // How many of its taps in N another index has too.
};

// The operand that is read through the window.
struct Im2col {
  Walk axes[3];
  int batch, images;  // `images` is the number in one tile.
  int groups, block_groups;
  int channels, chunk;  // Of one group: all of them, and those in a patch.
  // K is made of runs, whose elements are adjacent in the patch: a tap's channels, or a whole row
  // of taps. A lane loads aligned units of a run. If a run can start within a unit, it has `slack`.
  int joins_taps, unit, slack;
  int k_multiple;  // What one row of the window's taps has of K is padded to it.
  Patch patch;

  constexpr int phases() const { return axes[0].phases() * axes[1].phases() * axes[2].phases(); }
  constexpr int chunks() const { return DivUp(channels, chunk); }
  constexpr int pieces() const {
    return axes[0].pieces() * axes[1].pieces() * axes[2].pieces() * chunks();
  }
  constexpr int group_sets() const { return DivUp(groups, block_groups); }
  constexpr int rows() const { return images * axes[0].rows() * axes[1].rows() * axes[2].rows(); }
  constexpr long long tiles() const {
    return 1LL * DivUp(batch, images) * axes[0].tiles() * axes[1].tiles() * axes[2].tiles();
  }
  constexpr bool is_uniform() const {
    return axes[0].is_uniform() && axes[1].is_uniform() && axes[2].is_uniform();
  }

  // The tile's place counts tiles along each spatial axis, but images along the batch.
  constexpr Point TileOf(unsigned number) const {
    Point tile = Numbered(number, axes[0].tiles(), axes[1].tiles(), axes[2].tiles());
    tile.image *= images;
    return tile;
  }
  constexpr Point RowOf(unsigned number) const {
    return Numbered(number, axes[0].rows(), axes[1].rows(), axes[2].rows());
  }
  constexpr unsigned RowOffset(unsigned number) const {
    Point p = RowOf(number);
    JCC_FOR_EACH_AXIS (i) p.at[i] *= axes[i].stride() / axes[i].grain();
    return patch.Offset(p);
  }
  constexpr Point PhaseOf(unsigned number) const {
    return Numbered(number, axes[0].phases(), axes[1].phases(), axes[2].phases());
  }

  constexpr Part PartOf(unsigned phase, unsigned piece) const {
    const Point phases = PhaseOf(phase);
    const Point pieces =
        Numbered(piece / chunks(), axes[0].pieces(), axes[1].pieces(), axes[2].pieces());
    Part part{};
    part.channel = piece % chunks() * chunk;
    JCC_FOR_EACH_AXIS (i) {
      const Walk& a = axes[i];
      const Taps all = a.TapsOf(a.phases() > 1 ? phases.at[i] : 0);
      const int skipped = pieces.at[i] * a.piece;
      part.piece[i] = pieces.at[i];
      // This avoids a clamp to 0, whose instruction ptxas can get wrong (NVIDIA/cccl#11306).
      const int count =
          a.pieces() == 1 || all.count == 0 ? all.count : Min(all.count - skipped, a.piece);
      part.taps[i] = {a.is_uniform() ? a.piece : count, all.source - a.first,
                      all.tap + (a.backward ? -skipped : skipped) * a.tap_step()};
    }
    return part;
  }

  // The source pixel at which the patch starts.
  constexpr Point Origin(Point tile, const Part& part) const {
    JCC_FOR_EACH_AXIS (i) {
      const Walk& a = axes[i];
      tile.at[i] = tile.at[i] * a.advance() + a.first + part.piece[i] * a.piece * a.source_step();
    }
    return tile;
  }

  constexpr int RunLength(int last_taps) const { return joins_taps ? last_taps * chunk : chunk; }
  constexpr int Runs(int last_taps) const { return joins_taps ? last_taps > 0 : last_taps; }
  // What one row of taps has of K, with each run padded to whole units.
  constexpr int RowLength(int last_taps) const {
    return Padded(Runs(last_taps) * Padded(RunLength(last_taps) + slack, unit), k_multiple);
  }
  constexpr int Length(const Part& part) const {
    return part.taps[0].count * part.taps[1].count * RowLength(part.taps[2].count);
  }
  constexpr int longest() const { return axes[0].piece * axes[1].piece * RowLength(axes[2].piece); }

  constexpr KIndex Locate(const Part& part, unsigned k) const {
    const KIndex padding{false, k % unit, 0, 0};
    if (k >= static_cast<unsigned>(Length(part))) return padding;
    const unsigned length = RunLength(part.taps[2].count), padded = Padded(length + slack, unit);
    Point tap = Numbered(k, part.taps[0].count, part.taps[1].count, RowLength(part.taps[2].count));
    k = tap.at[2];
    tap.at[2] = k / padded;
    if (k_multiple > 1 && tap.at[2] >= Runs(part.taps[2].count)) return padding;
    Point pixel{};
    JCC_FOR_EACH_AXIS (i) {
      pixel.at[i] = (part.taps[i].source + tap.at[i] * axes[i].source_step()) / axes[i].grain();
    }
    const int overlap = part.piece[2] == 0 && tap.at[2] == 0 ? axes[2].overlap() : 0;
    pixel.at[2] += overlap * axes[2].axis.dilation;
    const unsigned start = patch.lead + patch.Offset(pixel), early = slack ? start % unit : 0;
    const unsigned within = k % padded - early;  // Before the run's start, it wraps around.
    if (within >= length) return {false, start + within, 0, 0};
    tap.at[2] += within / chunk;
    int index = 0;
    JCC_FOR_EACH_AXIS (i) {
      const int step = axes[i].backward ? -axes[i].tap_step() : axes[i].tap_step();
      index = index * axes[i].axis.window + part.taps[i].tap + tap.at[i] * step;
    }
    const int channel = part.channel + within % chunk;
    return {channels % chunk == 0 || channel < channels, start + within,
            index + (axes[2].backward ? -overlap : overlap), channel, overlap};
  }
};

}  // namespace jcc::thin
