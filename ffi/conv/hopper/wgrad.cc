
#include <algorithm>
#include <bit>
#include <list>

#include "base/arithmetic.h"
#include "conv/family.h"
#include "conv/hopper/cost.h"
#include "conv/hopper/recipes.h"
#include "conv/hopper/tma.h"
#include "conv/tiling/shortlist.h"

namespace jcc::hopper {
namespace {

constexpr int kMaxPixels = 256, kMaxN = 256, kMaxStages = 8;
constexpr int kMaxSetTaps = 64;  // More would not fit the registers.
constexpr int kMaxMmas = 1024;   // In constant memory, for all sets.
constexpr int kMaxOwnMmas = 8;   // Each takes a register of the warp's, and much code.
constexpr int kSumBlock = 256, kInFlight = 6;

struct Candidate {
  Wgrad g;
  const Window* window;
};

// How many taps a set has along each axis. It is cut along one, and whole along those within.
std::vector<Point> SetShapes(const Problem& p) {
  const Point window = WindowOf(p);
  std::vector<Point> shapes = {{1, 1, 1, 1}};
  Point shape = shapes.front();
  for (int axis = 1; axis < kAxes; ++axis) {
    for (int taps : EvenPieces(window.at[axis], {2, 3, 4, 8, window.at[axis]})) {
      shape.at[axis] = taps;
      if (taps > 1 && shape.volume() <= kMaxSetTaps) shapes.push_back(shape);
    }
  }
  return shapes;
}

// How far the last tile would overhang y, along the axes where x goes on beyond y's end.
Point Overlap(const Problem& p, const Tiling& tiling) {
  Point overlap{};
  for (int i = 1; i < kAxes; ++i) {
    const Axis a = p.axis(3 - i);
    if (int64_t{a.out} * a.stride - a.low < a.size)
      overlap.at[i] = tiling.counts.at[i] * tiling.tile.at[i] - a.out;
  }
  return overlap;
}

// For each size of tile, the one that leaves least to multiply and to load.
std::vector<Tiling> Tilings(const Problem& p, const Window& window) {
  const Window::Part& set = window.parts.front();
  Shortlist<Tiling> list;
  EachTiling(SizeOf(p.y), {1, 1, 1, 1}, window, kMaxPixels, true, [&](const Tiling& tiling) {
    const int pixels = tiling.tile.volume();
    int unbroken = 1;  // No halo may fall within a group.
    for (int i = 0; i < kAxes; ++i) {
      unbroken *= tiling.tile.at[i];
      if (window.halo.at[i]) break;
    }
    if (pixels % kK || unbroken % kGroup) return;
    const Point overlap = Overlap(p, tiling);
    for (int i = 1; i < kAxes; ++i) {
      if (overlap.at[i] && tiling.counts.at[i] == 1) return;  // It has no neighbour to overlap.
    }
    const double work = set.taps * pixels + set.patches.size() * Loading(tiling.patch);
    list.Add({Pieces(pixels, 32)}, work * tiling.counts.volume(), tiling);
  });
  return list.Best();
}

// Joins a set's slabs into MMAs, for the first of the column's outputs.
std::vector<Mma> Spans(const Wgrad& g, const Window::Part& set) {
  const int row_bytes = g.x_block * kElementBytes;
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

int64_t SplitBytes(const Wgrad& g) { return int64_t{16} * g.columns() * g.fours(); }

// Visits the ways to deal a column's MMAs out to warpgroups.
void EachTeam(Wgrad g, const Window& window, auto visit) {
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
        g.mmas = Pieces(most, g.consumers);
        // The assembler wants each MMA to fit the registers that a thread starts with.
        if (g.consumers == 3 && g.n() > 192) continue;
        if ((g.consumers == 1) == (most == 1) && g.team().fits() && g.mmas <= kMaxOwnMmas &&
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

void EachSchedule(Wgrad g, const Window& window, auto visit) {
  constexpr int kMostAccumulators = 2 * kWarpgroup * 192;
  const int taps = window.parts.front().taps;
  for (int x_block : Blocks(g.inputs)) {
    for (int y_block : Blocks(g.outputs)) {
      g.x_block = x_block, g.y_block = y_block;
      for (g.input_tile = x_block; g.input_tile - x_block < g.inputs && g.input_tile <= 384;
           g.input_tile += x_block) {
        for (g.output_tile = y_block; g.output_tile - y_block < g.outputs && g.output_tile <= kMaxN;
             g.output_tile += y_block) {
          g.stages = std::min(kSharedBytes / (g.stage_bytes() + 2 * kBarrierBytes), kMaxStages);
          if (g.stages < 2 || taps * g.input_tile * g.output_tile > kMostAccumulators) break;
          EachTeam(g, window, visit);
        }
      }
    }
  }
}

std::string Constants(const Wgrad& g, const Window& window) {
  std::vector<TapSet> sets;
  std::vector<Point> offsets;
  std::vector<Mma> mmas;
  Mma idle{};
  std::ranges::fill(idle.slabs, -1);
  for (const Window::Part& set : window.parts) {
    sets.push_back({static_cast<int>(offsets.size()), static_cast<int>(set.patches.size())});
    for (const Window::Patch& patch : set.patches) offsets.push_back(patch.offset);
    for (Mma mma : Spans(g, set)) {
      for (int i = 0; i < YMmas(g); ++i, mma.output += kM) mmas.push_back(mma);
    }
    mmas.resize(sets.size() * g.consumers * g.mmas, idle);
  }
  return Concat(DefineSchedule("Wgrad", g), DefineTable("TapSet", "kSets", sets),
                DefineTable("Point", "kOffsets", offsets), DefineTable("Mma", "kMmas", mmas));
}

// For the tiles that overlap their neighbours along those axes, which have a bit each.
jit::TensorMap YMap(const Problem& p, const Wgrad& g, unsigned axes) {
  jit::TensorMap map = PixelMap(p, kY, g.y_block, g.tiling.tile, {1, 1, 1, 1});
  for (int i = 1; i < kAxes; ++i) {
    if (!(axes >> (i - 1) & 1)) continue;
    const int start = (g.tiling.counts.at[i] - 1) * g.tiling.tile.at[i];
    map.offset += start * map.layout.byte_strides[i];
    map.layout.sizes[i + 1] -= start;
  }
  return map;
}

jit::Recipe RecipeOf(const Problem& p, const Wgrad& g, const Window& window, int multiprocessors) {
  const int sharers =
      std::min<int>(std::bit_ceil<unsigned>(Pieces(Splits(g, multiprocessors), kInFlight)), 8);
  const std::string settings =
      Concat(g.x_is_m ? "m" : "n", g.span, "x", g.x_block, "_t", Name(g.tiling.tile, p.rank()),
             "_p", Name(g.tiling.patch, p.rank()), "_c", window.parts.front().taps, "x",
             g.input_tile, "x", g.output_tile, "_b", g.y_block, "_w", g.consumers, "x", g.mmas,
             "_s", g.stages, g.is_direct ? "_direct" : "");
  jit::Recipe recipe =
      StartRecipe(p, "wgrad", settings, g.n(),
                  Concat(Constants(g, window), "constexpr unsigned kSumBlock = ", kSumBlock,
                         ", kSharers = ", sharers, ", kInFlight = ", kInFlight, ";\n"));
  std::vector<jit::Argument> arguments = {PixelMap(p, kX, g.x_block, g.tiling.patch, g.stride)};
  for (unsigned axes = 0; axes < kYMaps; ++axes) arguments.push_back(YMap(p, g, axes));
  arguments.insert(arguments.end(), {jit::Address{kW}, jit::Workspace{}, jit::Splits{}});
  recipe.launches = {
      {"hopper_wgrad", {g.columns(), g.team().threads(), g.shared_bytes()}, true, arguments}};
  if (g.is_direct) return recipe;
  recipe.launches.push_back({"hopper_sum",
                             {CeilDiv(SplitBytes(g) / 16, kSumBlock / sharers), kSumBlock},
                             false,
                             {jit::Workspace{}, jit::Address{kW}, jit::Splits{}}});
  recipe.steps = g.tiling.counts.volume();
  recipe.split_bytes = SplitBytes(g);
  return recipe;
}

}  // namespace

int64_t MostSplitBytes(const Problem& p) {
  // Half as much again as the accumulators of whole blocks.
  return 6 * WindowOf(p).volume() * RoundUp(p.w.back(), kM) * RoundUp(p.w.front(), kM);
}

std::vector<jit::Recipe> ProposeWgrads(const Problem& p, int multiprocessors) {
  std::list<Window> windows;
  Shortlist<Candidate> list;
  const int64_t most_bytes = MostSplitBytes(p), bytes = p.bytes(kX) + p.bytes(kY);
  for (Point shape : SetShapes(p)) {
    for (Window& made : MakeWindows(p, shape)) {
      const Window& window = windows.emplace_back(std::move(made));
      Wgrad g{};
      g.stride = window.step;
      g.inputs = p.w.back(), g.outputs = p.w.front();
      g.sets = window.parts.size();
      g.patches = window.parts.front().patches.size();
      for (const Tiling& tiling : Tilings(p, window)) {
        g.tiling = tiling;
        g.overlap = Overlap(p, tiling);
        g.run = kRunPositions / tiling.tile.volume();
        EachSchedule(g, window, [&](Wgrad full) {
          if (SplitBytes(full) > most_bytes) return;
          full.is_direct = Splits(full, multiprocessors) == 1 && tiling.counts.volume() <= full.run;
          list.Add({full.sets, full.patches, full.input_tile, full.output_tile},
                   Cycles(full, bytes, multiprocessors), {full, &window});
        });
      }
    }
  }
  std::vector<jit::Recipe> recipes;
  for (const Candidate& c : list.Best(kProposals)) {
    recipes.push_back(RecipeOf(p, c.g, *c.window, multiprocessors));
  }
  return recipes;
}

}  // namespace jcc::hopper
