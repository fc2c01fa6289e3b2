// The search for a weight gradient's schedules, and their recipes.
#include <algorithm>
#include <bit>
#include <cmath>
#include <list>

#include "base/arithmetic.h"
#include "conv/family.h"
#include "conv/hopper/cost.h"
#include "conv/hopper/recipes.h"
#include "conv/hopper/tma.h"
#include "conv/hopper/wgrad_mmas.h"
#include "conv/tiling/shortlist.h"

namespace jcc::hopper {
namespace {

constexpr int kMaxPixels = 256;
constexpr int kMaxSetTaps = 64;  // More would not fit the registers.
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

// In TF32, the share of the MMAs that load a fragment of their own, with the best strips. Steps
// along K follow each other along an axis only if the axes within it hold whole steps.
double FragmentShare(const Tiling& tiling) {
  double share = 1;
  for (int i = 1, inner = tiling.tile.at[0]; i < kAxes; inner *= tiling.tile.at[i++]) {
    const int tile = tiling.tile.at[i], patch = tiling.patch.at[i];
    if (inner % kGroup == 0) share = std::min(share, 1.0 * patch / tile / (patch - tile + 1));
  }
  return share;
}

// For each size of tile, the one that leaves least to multiply and to load.
std::vector<Tiling> Tilings(const Problem& p, const Window& window) {
  const Window::Part& set = window.parts.front();
  const int k = kKBytes / ByteWidth(p.dtype);
  Shortlist<Tiling> list;
  EachTiling(SizeOf(p.y), {1, 1, 1, 1}, window, kMaxPixels, true, [&](const Tiling& tiling) {
    const int pixels = tiling.tile.volume();
    int unbroken = 1;  // No halo may fall within a group.
    for (int i = 0; i < kAxes; ++i) {
      unbroken *= tiling.tile.at[i];
      if (window.halo.at[i]) break;
    }
    if (pixels % k || unbroken % kGroup) return;
    const Point overlap = Overlap(p, tiling);
    for (int i = 1; i < kAxes; ++i) {
      if (overlap.at[i] && tiling.counts.at[i] == 1) return;  // It has no neighbour to overlap.
    }
    double work = set.taps * pixels + set.patches.size() * Loading(tiling.patch);
    int size = DivUp(pixels, 32);
    if (p.dtype == DType::kF32) {  // Its stages are twice as large, and small tiles matter more.
      work += 0.2 * set.taps * pixels * FragmentShare(tiling);
      size = std::ceil(3 * std::log2(pixels));
    }
    list.Add({size}, work * tiling.counts.volume(), tiling);
  });
  return list.Best();
}

int64_t SplitBytes(const Wgrad& g) { return int64_t{16} * g.columns() * g.fours(); }

std::string Constants(const Wgrad& g, const Window& window) {
  std::vector<TapSet> sets;
  std::vector<Point> offsets;
  std::vector<Strip> strips;
  auto count = [](const auto& list) { return static_cast<int>(list.size()); };
  for (const Window::Part& set : window.parts) {
    const std::vector<Strip> own = g.is_tf32() ? StripsOf(g, set) : std::vector<Strip>{};
    sets.push_back({count(offsets), count(set.patches), count(strips), count(own)});
    for (const Window::Patch& patch : set.patches) offsets.push_back(patch.offset);
    strips.insert(strips.end(), own.begin(), own.end());
  }
  return Concat(DefineSchedule("Wgrad", g), DefineTable("TapSet", "kSets", sets),
                DefineTable("Point", "kOffsets", offsets),
                g.is_tf32() ? DefineTable("Strip", "kStripTable", strips)
                            : DefineTable("Mma", "kMmas", MmasOf(g, window)));
}

jit::TensorMap OperandMap(const Problem& p, Tensor tensor, int channels, Point count, Point step) {
  jit::TensorMap map = PixelMap(p, tensor, channels, count, step);
  // In TF32 it is threads that read what TMA wrote, and they need no swizzle.
  if (p.dtype == DType::kF32) map.layout.swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  return map;
}

// The map of y for the tiles that overlap their neighbours. `axes` has a bit for each axis along
// which they do.
jit::TensorMap YMap(const Problem& p, const Wgrad& g, unsigned axes) {
  jit::TensorMap map = OperandMap(p, kY, g.y_block, g.tiling.tile, {1, 1, 1, 1});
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
      std::min<int>(std::bit_ceil<unsigned>(DivUp(Splits(g, multiprocessors), kInFlight)), 8);
  const std::string settings =
      Concat(g.x_is_m ? "m" : "n", g.span, "x", g.x_block, "_t", Name(g.tiling.tile, p.rank()),
             "_p", Name(g.tiling.patch, p.rank()), "_c", window.parts.front().taps, "x",
             g.input_tile, "x", g.output_tile, "_b", g.y_block, "_w", g.consumers, "x", g.mmas,
             "_s", g.stages, g.is_direct ? "_direct" : "");
  jit::Recipe recipe =
      StartRecipe(p, "wgrad", settings, g.n(),
                  Concat(Constants(g, window), "constexpr unsigned kSumBlock = ", kSumBlock,
                         ", kSharers = ", sharers, ", kInFlight = ", kInFlight, ";\n"));
  const auto x = PieceMaps(p, OperandMap(p, kX, g.x_row(), g.tiling.patch, g.stride));
  std::vector<jit::Argument> arguments(x.begin(), x.end());
  for (unsigned axes = 0; axes < kYMaps; ++axes) arguments.push_back(YMap(p, g, axes));
  arguments.insert(arguments.end(), {jit::Address{kW}, jit::Workspace{}, jit::Splits{}});
  recipe.launches = {
      {"hopper_wgrad", {g.columns(), g.warpgroups().threads(), g.shared_bytes()}, true, arguments}};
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
  // This is 1.5 times the float32 accumulators of whole blocks.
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
      g.inputs = p.w.back(), g.outputs = p.w.front(), g.element_bytes = ByteWidth(p.dtype);
      g.x_cut = FirstChannels(p, kX);
      g.sets = window.parts.size();
      g.patches = window.parts.front().patches.size();
      for (const Tiling& tiling : Tilings(p, window)) {
        g.tiling = tiling;
        g.overlap = Overlap(p, tiling);
        // Each MMA costs an accumulator some precision, and in TF32 one covers half as many pixels.
        g.run = kRunPositions * 2 / g.element_bytes / tiling.tile.volume();
        (g.is_tf32() ? EachTf32Schedule : Each16BitSchedule)(g, window, [&](Wgrad full) {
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
