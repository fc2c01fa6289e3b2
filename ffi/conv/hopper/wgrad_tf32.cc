#include <numeric>

#include "base/arithmetic.h"
#include "conv/hopper/wgrad_mmas.h"

namespace jcc::hopper {
namespace {

constexpr int kMaxXBlock = 256 - kWarpSlab;  // TMA's limit, less room for the padding.
constexpr int kMaxStrips = 4;                // Of a warp. Each takes a register.
constexpr int kMaxUnrolled = 256;            // A warpgroup's MMAs for one tile.

// A way to join taps into strips.
struct Joining {
  int span, tap_rows, fragments;
  int strips;  // The most in any set.
  int beyond;  // How many rows after its patch a strip that lacks taps may read.
};

int Fragments(const Wgrad& g) {
  int count = 0;
  for (int pixel = 0; pixel < g.tiling.tile.volume(); pixel += g.k()) {
    for (int tap = 0; tap < g.span; ++tap) {
      const int row = g.tiling.RowOf(pixel) + tap * g.tap_rows;
      int first = 0;
      while (g.StepOf(row, first) < 0) ++first;
      count += first == tap;
    }
  }
  return count;
}

// Each tap alone, and strips along the axes where they spare loads.
std::vector<Joining> Joinings(Wgrad g, const Window& window) {
  const Window::Part& set = window.parts.front();
  const int steps = g.tiling.tile.volume() / g.k();
  std::vector<Joining> joinings = {{1, 0, steps, set.taps, 0}};
  for (int axis = 1; axis < kAxes; ++axis) {
    std::set<int> shifts;
    for (const Window::Tap& tap : set.patches.front().taps) shifts.insert(tap.shift.at[axis]);
    if (shifts.size() == 1) continue;
    Point step{};
    step.at[axis] = *++shifts.begin();
    g.tap_rows = g.tiling.RowAt(step);
    for (int span : EvenPieces(shifts.size(), {2, 3, 4, kMaxSpan})) {
      g.span = span;
      Joining joining{span, g.tap_rows, Fragments(g), 0, 0};
      if (joining.fragments == steps * span) continue;
      const int reach = (span - 1) * g.tap_rows + g.tiling.RowOf(g.tiling.tile.volume() - 1) + 1;
      // Later sets are like the first, but for those that have fewer of its taps.
      const std::vector<Strip> strips = StripsOf(g, set);
      joining.strips = strips.size();
      const int last = std::ranges::max(strips, {}, &Strip::row).row;
      joining.beyond = last + reach - g.tiling.patch.volume();
      joinings.push_back(joining);
    }
  }
  return joinings;
}

// The tiles in whole units that cut so many channels into pieces with least left over.
std::vector<int> EvenTiles(int channels, int unit, int most) {
  std::vector<int> tiles;
  for (int tile = unit; tile <= most && tile - unit < channels; tile += unit) {
    if (tiles.empty() || DivUp(channels, tile) < DivUp(channels, tiles.back()))
      tiles.push_back(tile);
  }
  return tiles;
}

void EachWarpLayout(Wgrad g, const Joining& joining, const VisitWgrad& visit) {
  g.span = joining.span, g.tap_rows = joining.tap_rows, g.fragments = joining.fragments;
  if (joining.beyond * g.x_row_bytes() > g.y_box_bytes()) return;  // It would leave the stage.
  const int rows = DivUp(joining.strips * g.input_tile, kM);  // Each has a strip for four warps.
  for (g.consumers = std::min(rows, 2); g.consumers <= std::min(rows, 3); ++g.consumers) {
    const int strips = DivUp(rows, g.consumers);
    g.mmas = strips * g.span;
    const bool holds_two_fragments = g.warpgroups().spare_registers() >= 8;
    if (FitsRegisters(g) && holds_two_fragments && strips <= kMaxStrips &&
        g.mmas * g.tiling.tile.volume() / g.k() <= kMaxUnrolled)
      visit(g);
  }
}

}  // namespace

void EachTf32Schedule(Wgrad g, const Window& window, const VisitWgrad& visit) {
  const std::vector<Joining> joinings = Joinings(g, window);
  const std::vector<int> output_tiles = EvenTiles(g.outputs, 16, kMaxN);
  g.x_is_m = true;
  for (int inputs : EvenTiles(g.inputs, kWarpSlab, kMaxInputTile)) {
    const int boxes = DivUp(inputs, kMaxXBlock);
    g.x_block = RoundUp(DivUp(inputs, boxes), kWarpSlab);
    g.input_tile = boxes * g.x_block;
    g.x_block = std::gcd(g.x_block, g.x_cut);  // No box may straddle x's two pieces.
    for (int outputs : output_tiles) {
      g.output_tile = g.y_block = outputs;
      g.stages = MostStages(g);
      if (g.stages < 2 || window.parts.front().taps * inputs * outputs > kMaxAccumulators) break;
      for (const Joining& joining : joinings) EachWarpLayout(g, joining, visit);
    }
  }
}

std::vector<Strip> StripsOf(const Wgrad& g, const Window::Part& set) {
  std::vector<Strip> strips;
  for (int number = 0; const Window::Patch& patch : set.patches) {
    const int first = strips.size();
    for (const Window::Tap& tap : patch.taps) {
      const int row = g.tiling.RowAt(tap.shift);
      const auto joined = std::find_if(strips.begin() + first, strips.end(), [&](const Strip& s) {
        return s.count < g.span && s.row + s.count * g.tap_rows == row;
      });
      Strip& strip =
          joined == strips.end() ? strips.emplace_back(Strip{number, row, 0, {}}) : *joined;
      strip.taps[strip.count++] = tap.index;
    }
    ++number;
  }
  return strips;
}

}  // namespace jcc::hopper
