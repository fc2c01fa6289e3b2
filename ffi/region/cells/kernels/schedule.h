// The geometry of a region that goes by cells, for the host and the kernel alike.
//
// A cell is a few neighbouring positions, its taps, with all their channels. Without pooling it has
// one tap. With pooling it is a window, or where a gradient is spread over windows that overlap, a
// block that is a stride long. A value of the region has one number for each tap or one for them
// all, and likewise for the channels.
#pragma once

namespace jcc::region::cells {

constexpr int kAxes = 3, kThreads = 256;

struct Point {
  int at[kAxes];
};

// Padding at one end of an axis. Its position j is a copy of position start + j * step. With a
// start of -1 it is a copy of none, and is neither written nor read.
struct Halo {
  int length = 0, start = -1, step = 0;

  // The positions of the halo that are copies of position i lie next to each other.
  constexpr int FirstCopy(int i) const { return (i - start) * step; }
  constexpr int Copies(int i) const {
    if (step == 0) return i == start ? length : 0;
    return static_cast<unsigned>(FirstCopy(i)) < static_cast<unsigned>(length);
  }
};

// Tap r of window t is position t * stride + r - low.
struct Axis {
  int size = 1, pooled = 1, window = 1, stride = 1, low = 0;
  int taps = 1, cells = 1;
  Halo before = {}, after = {};

  constexpr int padded() const { return before.length + size + after.length; }
  // How many windows reach into a block.
  constexpr int lags() const { return (window + stride - 1) / stride; }
  constexpr int Position(int cell, int tap) const { return cell * stride + tap - low; }
  constexpr bool MayOverhang(int tap) const {
    return tap < low || Position(cells - 1, tap) >= size;
  }
  // Whether each position is a tap of just one cell.
  constexpr bool is_tiled() const { return taps == stride && cells * stride >= low + size; }

  // The places of position i in the padded axis. The first is between the halos.
  constexpr int Places(int i) const { return 1 + before.Copies(i) + after.Copies(i); }
  constexpr int Place(int i, int number) const {
    if (number == 0) return before.length + i;
    if (number <= before.Copies(i)) return before.FirstCopy(i) + number - 1;
    return before.length + size + after.FirstCopy(i) + number - 1 - before.Copies(i);
  }
};

struct Geometry {
  Axis axes[kAxes];  // From the slowest.
  int channels;

  constexpr Point Along(auto size) const { return {size(axes[0]), size(axes[1]), size(axes[2])}; }
  constexpr Point whole() const {
    return Along([](const Axis& a) { return a.size; });
  }
  constexpr Point pooled() const {
    return Along([](const Axis& a) { return a.pooled; });
  }
  constexpr Point padded() const {
    return Along([](const Axis& a) { return a.padded(); });
  }
  constexpr Point window() const {
    return Along([](const Axis& a) { return a.window; });
  }
  constexpr Point taps() const {
    return Along([](const Axis& a) { return a.taps; });
  }
  constexpr Point lags() const {
    return Along([](const Axis& a) { return a.lags(); });
  }
  constexpr Point cells() const {
    return Along([](const Axis& a) { return a.cells; });
  }

  // In the window that lies `lag` before a block, the number of one of the block's taps, or -1.
  constexpr int NumberInWindow(Point tap, Point lag) const {
    int number = 0;
    for (int i = 0; i < kAxes; ++i) {
      const int own = tap.at[i] + lag.at[i] * axes[i].stride;
      if (own >= axes[i].window) return -1;
      number = number * axes[i].window + own;
    }
    return number;
  }
};

constexpr int Volume(Point sizes) { return sizes.at[0] * sizes.at[1] * sizes.at[2]; }

constexpr Point Unravel(unsigned number, Point sizes) {
  Point p{};
  for (int i = kAxes - 1; i >= 0; number /= sizes.at[i--]) p.at[i] = number % sizes.at[i];
  return p;
}

// The number of a position, over all examples.
constexpr unsigned Ravel(unsigned example, Point p, Point sizes) {
  for (int i = 0; i < kAxes; ++i) example = example * sizes.at[i] + p.at[i];
  return example;
}

// A cell's channels go to so many lanes, each of which has a vector in each of a few chunks. A
// block takes one column of such channels, and some cells at a time for each group of lanes.
struct Schedule {
  Geometry geometry;
  int vector, chunks, lanes, cells;
  int blocks;  // For each multiprocessor.
  int prefetches;
  int cells_in_a_row;

  constexpr int width() const { return vector * chunks * lanes; }
  constexpr int columns() const { return (geometry.channels + width() - 1) / width(); }
  constexpr int slots() const { return kThreads / lanes; }
  constexpr int step() const { return slots() * cells; }
};

}  // namespace jcc::region::cells
