#include <bit>

#include "conv/hopper/wgrad_mmas.h"

namespace jcc::hopper {
namespace {

constexpr int kMaxMmas = 1024;  // In constant memory, for all sets.
constexpr int kMaxOwnMmas = 8;  // Each takes a register of the warp's, and much code.

// Joins a set's slabs into MMAs, for the first of the column's outputs.
std::vector<Mma> Spans(const Wgrad& g, const Window::Part& set) {
  const int row_bytes = g.x_row_bytes();
  const int reach = (g.tiling.RowOf(g.tiling.tile.volume() - 1) + 1) * row_bytes;
  std::vector<Mma> mmas;
  int count = g.span, box = 0;
  for (const Window::Patch& patch : set.patches) {
    for (int input = 0; input < g.input_tile; input += g.x_block, ++box) {
      for (const Window::Tap& tap : patch.taps) {
        const int offset = g.XOffset(box) + g.tiling.RowAt(tap.shift) * row_bytes;
        if (count == 1 && g.span > 1) {
          // What an MMA reads in place of missing slabs must lie within the stage.
          const int first = mmas.back().x_offset, step = offset - first;
          if (first + (g.span - 1) * step + reach <= g.stage_bytes()) mmas.back().x_step = step;
        }
        if (count == g.span || offset != mmas.back().x_offset + count * mmas.back().x_step) {
          mmas.push_back({offset, 0, 0, {}});
          std::ranges::fill(mmas.back().slabs, -1);
          count = 0;
        }
        mmas.back().slabs[count++] = tap.index * g.input_tile + input;
      }
    }
  }
  return mmas;
}

int YMmas(const Wgrad& g) { return g.x_is_m ? 1 : g.output_tile / kM; }

// Visits the ways to deal a column's MMAs out to warpgroups.
void EachWarpLayout(Wgrad g, const Window& window, const VisitWgrad& visit) {
  const int slabs = window.parts.front().taps * g.x_boxes();
  for (g.x_is_m = 0; g.x_is_m < 2; ++g.x_is_m) {
    for (g.span = 1; g.span <= kMaxSpan; ++g.span) {
      const bool suits = g.x_is_m ? g.span * g.x_block == kM
                                  : g.y_block == kM && g.n() <= kMaxN && slabs % g.span == 0;
      if (!suits || (!g.x_is_m && g.n() <= g.output_tile)) continue;  // That is the other's shape.
      // Later sets are like the first, but for a last one with fewer taps.
      size_t most = 0;
      for (const Window::Part& set : window.parts) {
        const bool is_new = !most || set.taps != window.parts.front().taps;
        if (is_new) most = std::max(most, Spans(g, set).size() * YMmas(g));
      }
      for (g.consumers = 1; g.consumers <= 3; ++g.consumers) {
        g.mmas = DivUp(most, g.consumers);
        if ((g.consumers == 1) == (most == 1) && FitsRegisters(g) && g.mmas <= kMaxOwnMmas &&
            g.sets * g.consumers * g.mmas <= kMaxMmas) {
          visit(g);
        }
      }
    }
  }
}

// Rows of the widest kind that the channels can fill half of, and of the next.
std::vector<int> Blocks(int channels) {
  const int widest = std::min<int>(std::bit_ceil<unsigned>(channels), 64);
  if (channels % widest == 0 || widest == 16) return {widest};
  return {widest, widest / 2};
}

}  // namespace

void Each16BitSchedule(Wgrad g, const Window& window, const VisitWgrad& visit) {
  const int taps = window.parts.front().taps;
  for (int x_block : Blocks(g.inputs)) {
    for (int y_block : Blocks(g.outputs)) {
      g.x_block = x_block, g.y_block = y_block;
      for (g.input_tile = x_block;
           g.input_tile - x_block < g.inputs && g.input_tile <= kMaxInputTile;
           g.input_tile += x_block) {
        for (g.output_tile = y_block; g.output_tile - y_block < g.outputs && g.output_tile <= kMaxN;
             g.output_tile += y_block) {
          g.stages = MostStages(g);
          if (g.stages < 2 || taps * g.input_tile * g.output_tile > kMaxAccumulators) break;
          EachWarpLayout(g, window, visit);
        }
      }
    }
  }
}

std::vector<Mma> MmasOf(const Wgrad& g, const Window& window) {
  std::vector<Mma> mmas;
  Mma idle{};
  std::ranges::fill(idle.slabs, -1);
  for (const Window::Part& set : window.parts) {
    const size_t end = mmas.size() + g.consumers * g.mmas;
    for (Mma mma : Spans(g, set)) {
      for (int i = 0; i < YMmas(g); ++i, mma.output += kM) mmas.push_back(mma);
    }
    mmas.resize(end, idle);
  }
  return mmas;
}

}  // namespace jcc::hopper
