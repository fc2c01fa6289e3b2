// How the direct kernels divide a pass. Each is an implicit GEMM whose operands come straight from
// the L1 cache:
//
//   pass           M (rows)                   N (columns)       K
//   fprop, dgrad   the result's positions     its channels      taps and the source's channels
//   wgrad          taps and x's channels      y's channels      y's positions
#pragma once

#include "conv/tiling/kernels/axis.h"

namespace jcc::direct {

struct Schedule {
  int dgrad, wgrad, outputs_last;  // Each is 0 or 1.
  int batch, groups, inputs, outputs, element_bytes;
  Axis axes[3];

  // A thread's tile. It reads `depth` adjacent channels at once, which in a weight gradient all
  // belong to one row.
  int rows, columns, depth;
  // A block's threads, from the fastest-moving index on. The first and the last kind share out a
  // tile's K: the source's channels, and the taps or positions.
  int channel_lanes, column_lanes, row_lanes, k_lanes;
  int splits;  // At most so many blocks share out a weight gradient's K (split-K).

  constexpr int source_channels() const { return dgrad ? outputs : inputs; }
  constexpr int column_channels() const { return dgrad ? inputs : outputs; }
  constexpr int vectors() const { return source_channels() / depth; }
  // How many of its columns a thread reads or writes at once.
  constexpr int access() const { return Gcd(Gcd(columns, column_channels()), 16 / element_bytes); }
  // Whether a weight's neighbour in memory is in the next column, or else in the next k.
  constexpr bool weights_lie_across() const { return outputs_last != dgrad; }

  constexpr int window() const { return axes[0].window * axes[1].window * axes[2].window; }
  constexpr int taps(int i) const { return DivUp(axes[i].window, dgrad ? axes[i].tap_step() : 1); }
  constexpr int taps() const { return taps(0) * taps(1) * taps(2); }
  constexpr int phases(int i) const {
    return !dgrad ? 1 : axes[i].stride < axes[i].size ? axes[i].stride : axes[i].size;
  }
  constexpr int phases() const { return phases(0) * phases(1) * phases(2); }
  constexpr int side(int i) const {
    return dgrad ? DivUp(axes[i].size, axes[i].stride) : axes[i].out;
  }
  // The number of positions in y, or in one phase of x.
  constexpr int positions() const { return batch * side(0) * side(1) * side(2); }

  constexpr int all_rows() const { return wgrad ? window() * vectors() : positions(); }
  constexpr int row_blocks() const { return DivUp(all_rows(), rows * row_lanes); }
  constexpr int group_tiles() const { return DivUp(column_channels(), columns); }
  constexpr int column_blocks() const { return DivUp(groups * group_tiles(), column_lanes); }
  constexpr long long blocks() const { return 1LL * row_blocks() * column_blocks() * phases(); }

  constexpr int sharers() const { return channel_lanes * k_lanes; }
  constexpr int threads() const { return sharers() * column_lanes * row_lanes; }
  // The rows of a thread's accumulators.
  constexpr int lines() const { return wgrad ? rows * depth : rows; }
  constexpr int products() const { return rows * columns * depth; }  // In one step.
  // Steps whose loads should be in flight together.
  constexpr int unrolled() const {
    const int by_work = 512 / products(), by_registers = 96 / ((rows + columns) * depth);
    const int steps = by_work < by_registers ? by_work : by_registers;
    return steps < 1 ? 1 : steps > 16 ? 16 : steps;
  }
};

}  // namespace jcc::direct
