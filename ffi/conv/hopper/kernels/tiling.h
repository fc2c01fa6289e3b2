// What the two kernels share of their index arithmetic. Like the schedules, it is compiled for the
// host and by NVRTC.
//
// A tile is a block of pixels. A patch is the block of source pixels that some taps read for a
// tile, halo included. In shared memory a pixel is a row of 32, 64 or 128 bytes of channels, and
// the tensor cores read rows in groups of 8, which may start at any row. So a tap is only a shift.
#pragma once

#include "conv/tiling/kernels/axis.h"

namespace jcc::hopper {

// Images, width, height and depth, which is their order in shared memory from the innermost out.
// With the images inside, a group can be 2 x 4 or 4 x 2 pixels where 1 x 8 would not fit the width.
constexpr int kAxes = 4;
constexpr int kGroup = 8;
constexpr int kM = 64;           // wgmma's M.
constexpr int kMaxN = 256;       // wgmma's largest N.
constexpr int kKBytes = 32;      // wgmma's K.
constexpr int kWarpgroup = 128;  // Threads.
constexpr int kWarps = kWarpgroup / 32;
constexpr int kAlignment = 1024;  // After so many bytes, every swizzle repeats.
constexpr int kBarrierBytes = 8;
// TMA loads no less of a pixel. Of a mask in bits, that covers a slice and its neighbours.
constexpr int kBitRowBytes = 16, kBitRowChannels = 8 * kBitRowBytes;
constexpr int kSharedBytes = 227 << 10;

constexpr int Aligned(int bytes) { return DivUp(bytes, kAlignment) * kAlignment; }

struct Point {
  int at[kAxes];

  constexpr int volume() const { return at[0] * at[1] * at[2] * at[3]; }
};

struct Tiling {
  Point counts, tile, patch;

  // The tile's first pixel. Neighbours along the width come first, as they share most.
  constexpr Point Corner(unsigned number) const {
    Point corner{};
    for (int i = 1; i <= kAxes; ++i) {
      const int axis = i % kAxes;
      corner.at[axis] = number % counts.at[axis] * tile.at[axis];
      number /= counts.at[axis];
    }
    return corner;
  }

  constexpr int RowAt(Point p) const {
    return p.at[0] + patch.at[0] * (p.at[1] + patch.at[1] * (p.at[2] + patch.at[2] * p.at[3]));
  }

  // The row of a patch that holds the tile's pixel number `pixel`.
  constexpr int RowOf(int pixel) const {
    Point p{};
    for (int axis = 0; axis < kAxes; pixel /= tile.at[axis++]) p.at[axis] = pixel % tile.at[axis];
    return RowAt(p);
  }

  // The reverse. For a row that is no pixel of the tile, it is one past the last.
  constexpr int PixelOf(unsigned row) const {
    const unsigned line = patch.at[0] * patch.at[1], used = tile.at[0] * tile.at[1];
    const unsigned x = row % line, y = row / line % patch.at[2], z = row / line / patch.at[2];
    const bool is_inside = x < used && y < 1u * tile.at[2] && z < 1u * tile.at[3];
    return is_inside ? (z * tile.at[2] + y) * used + x : tile.volume();
  }
};

// The patch of a tile at `corner` starts at `corner * step + offset`.
constexpr Point Place(Point corner, Point step, Point offset) {
  for (int i = 0; i < kAxes; ++i) offset.at[i] += corner.at[i] * step.at[i];
  return offset;
}

// TMA steps over at most this many pixels. For a longer step, the tensor map splits the axis into a
// quotient and a remainder, and the remainder takes the place of the depth.
constexpr int kMaxTmaStep = 8;
constexpr int TmaStep(int step) { return step > kMaxTmaStep ? 1 : step; }

// A pixel's coordinates in the map of a tensor that is read or written with those steps.
constexpr Point InMap(Point pixel, Point step) {
  for (int i = 1; i < kAxes - 1; ++i) {
    if (step.at[i] <= kMaxTmaStep) continue;
    pixel.at[kAxes - 1] = (pixel.at[i] % step.at[i] + step.at[i]) % step.at[i];
    pixel.at[i] = (pixel.at[i] - pixel.at[kAxes - 1]) / step.at[i];
  }
  return pixel;
}

// Where TMA puts a byte, in an aligned tile with rows of that width.
constexpr unsigned Swizzled(unsigned row, unsigned byte, unsigned row_bytes) {
  return row * row_bytes + (byte ^ (row * row_bytes / 128 % (row_bytes / 16) * 16));
}

// A matrix descriptor. Its start and the step between blocks of a row's width are in the low word,
// to which an offset can be added. The step between groups and the swizzle are in the high one.
// Rows of 16 bytes have no swizzle.
constexpr unsigned LowWord(unsigned start, unsigned block_step = 0) {
  return start >> 4 | block_step >> 4 << 16;
}
constexpr unsigned long long Descriptor(unsigned low, unsigned group_step, int row_bytes) {
  const unsigned swizzle = row_bytes == 128 ? 1 : row_bytes == 64 ? 2 : row_bytes == 32 ? 3 : 0;
  return low | 1ull * (group_step >> 4 | swizzle << 30) << 32;
}

// A block has consumer warpgroups that issue MMAs, and a producer that drives TMA. That needs few
// registers, and gives the others the rest, if their accumulators call for that.
struct Warpgroups {
  int consumers, accumulators;  // Warpgroups, and registers in each thread.
  // Whether the producer also transposes tiles, which is faster with more registers.
  bool transposes = false;

  constexpr int threads() const { return (consumers + 1) * kWarpgroup; }
  constexpr bool moves_registers() const {
    return consumers > 1 && accumulators > (consumers == 2 ? 96 : 64);
  }
  constexpr int consumer_registers() const {
    const int most = consumers == 3 ? 160 : 232;
    return transposes && accumulators + 48 < most ? most - 8 : most;
  }
  constexpr int producer_registers() const {
    return (consumers == 3 ? 512 : 504) - consumers * consumer_registers();
  }
  // What is left for the MMAs' other operands. The assembler keeps 26 for all else.
  constexpr int spare_registers() const {
    const int even_share = Min(512 / (consumers + 1) / 8 * 8, 248);
    return (moves_registers() ? consumer_registers() : even_share) - accumulators - 26;
  }
  constexpr bool fits() const { return accumulators <= (consumers == 3 ? 128 : 192); }
};

}  // namespace jcc::hopper
