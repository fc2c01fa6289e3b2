#include <algorithm>
#include <cmath>
#include <optional>
#include <set>

#include "base/arithmetic.h"
#include "base/error.h"
#include "conv/families.h"
#include "conv/narrow/kernels/schedule.h"

namespace jcc::narrow {
namespace {

// A warp holds four registers of weights for each tap and slab, or eight of sums for each tap.
constexpr int kMaxSlabTaps = 25, kMaxSummedTaps = 9;
constexpr int kMaxWarps = 16, kCapability = 80;
// These keep every position, and the size of any patch that is considered, within an int.
constexpr int64_t kMaxSize = 1 << 29, kMaxStep = 1 << 8;

// How a block uses shared memory, and about how many warps it has.
struct Style {
  int stages, stage_kib, warps;
};
// All fit the 99 KiB of the smallest GPUs with these instructions.
constexpr Style kStyles[] = {{1, 48, 4}, {2, 48, 8}, {1, 24, 4},  {2, 24, 4},
                             {3, 16, 4}, {1, 96, 8}, {2, 48, 16}, {1, 72, 12}};

Axis MakeAxis(const Problem& p, int i) {
  const auto [x, y, window, stride, dilation, low] = p.axis(i);
  if (p.pass != Pass::kDgrad) return {x, y, window, stride, dilation, low, 1};
  return {y, x, window, 1, dilation, (window - 1) * dilation - low, 1};
}

bool Merges(const Problem& p) {
  const int64_t width = p.inputs();
  return width == p.outputs() && (width == 2 || width == 4 || width == 8) &&
         p.x.back() % kSlab == 0;
}

Schedule Untiled(const Problem& p) {
  const int inputs = Merges(p) ? kSlab : p.inputs(), outputs = Merges(p) ? kSlab : p.outputs();
  Schedule s{};
  s.transposed = p.pass == Pass::kDgrad;
  s.wgrad = p.pass == Pass::kWgrad;
  s.batch = p.x.front();
  s.groups = p.x.back() / inputs;
  s.merged_width = Merges(p) ? p.inputs() : 0;
  s.source_width = s.transposed ? outputs : inputs;
  s.tiled_width = s.transposed ? inputs : outputs;
  s.height = MakeAxis(p, 1);
  s.width = MakeAxis(p, 2);
  return s;
}

// Limits for a tile's side, about an eighth apart.
std::vector<int> TileLimits() {
  std::vector<int> limits;
  for (int limit = 1; limit <= 1024; limit += 1 + limit / 8) limits.push_back(limit);
  return limits;
}

// The busiest multiprocessor's cycles in shared memory and the L1 cache, which limit these kernels.
double Cycles(const Schedule& s, const Style& style, int multiprocessors) {
  auto copy = [](const Patch& patch) {
    // A position costs more than its bytes unless it is whole cache lines.
    const double lines = patch.channels * kElementBytes / 128.0;
    return 3.0 * patch.images * patch.rows * patch.columns * (lines + std::ceil(lines)) / 2;
  };
  const int loads = s.wgrad ? s.taps() + s.sharers : s.taps() * s.source_width / kSlab + 4;
  const int fragments = s.wgrad ? s.fragments() : CeilDiv(s.fragments(), s.sharers) * s.sharers;
  const double tile =
      copy(s.source()) + s.wgrad * copy(s.tiled()) + 4.0 * loads * fragments * s.slabs();
  const double misfit = std::abs(std::log2(s.threads() / (32.0 * style.warps)));
  return CeilDiv(s.tiles() * s.columns(), multiprocessors) * (tile + 200) * (1 + 0.1 * misfit);
}

int ChooseSharers(const Schedule& s, const Style& style) {
  const int wanted = CeilDiv(style.warps, s.slabs());
  if (!s.wgrad) return wanted;
  return CeilDiv(s.taps(), std::min<int64_t>(CeilDiv(s.taps(), wanted), kMaxSummedTaps));
}

bool Fits(const Schedule& s, const Style& style) {
  const Patch patch = s.source();
  return 1LL * patch.rows * patch.columns < 1 << 12 && s.stage_bytes() <= style.stage_kib << 10;
}

std::optional<Schedule> BestInStyle(Schedule s, const Style& style, int multiprocessors) {
  std::optional<Schedule> best;
  double least = INFINITY;
  const std::set<int> heights = EvenPieces(s.height.tiled_size, TileLimits());
  const std::set<int> widths = EvenPieces(s.width.tiled_size, TileLimits());
  s.stages = style.stages;
  for (s.block_groups = 1; s.block_groups <= 8; ++s.block_groups) {
    s.sharers = ChooseSharers(s, style);
    if (s.groups % s.block_groups != 0 || s.threads() > 32 * kMaxWarps) continue;
    for (int height : heights) {
      for (int width : widths) {
        s.height.tile = height;
        s.width.tile = width;
        const bool whole = s.height.tiles() == 1 && s.width.tiles() == 1;
        for (s.images = 1; s.images <= (whole ? s.batch : 1) && Fits(s, style); ++s.images) {
          const double cycles = Cycles(s, style, multiprocessors);
          if (cycles >= least) continue;
          least = cycles;
          best = s;
        }
      }
    }
  }
  return best;
}

UsualKernel KernelOf(Pass pass, const Schedule& s) {
  return {.name = Concat(Name(pass), "/kernel_narrow_g", s.block_groups, "_t", s.images, "x",
                         s.height.tile, "x", s.width.tile, "_w", s.sharers, "_s", s.stages),
          .family = "narrow",
          .constants = DefineSchedule("Schedule", s),
          .capability = kCapability,
          .threads = s.threads(),
          .shared_bytes = s.shared_bytes(),
          .columns = s.columns(),
          .steps = s.tiles(),
          .loops = true,
          .parts = s.wgrad};
}

bool Covers(const Problem& p) {
  const int64_t inputs = Merges(p) ? kSlab : p.inputs(), outputs = Merges(p) ? kSlab : p.outputs();
  auto is_narrow = [](int64_t width) { return width == kSlab || width == 2 * kSlab; };
  auto largest = [](const auto&... sizes) { return std::max({std::ranges::max(sizes)...}); };
  return p.outputs_last && ByteWidth(p.dtype) == kElementBytes && p.rank() <= 2 &&
         is_narrow(inputs) && is_narrow(outputs) &&
         p.taps() * std::max(inputs, outputs) <= kMaxSlabTaps * kSlab &&
         (p.pass != Pass::kDgrad || largest(p.strides) == 1) &&
         std::max({Elements(p.x) / p.x.back(), p.positions(), largest(p.x, p.y, p.pad_low)}) <=
             kMaxSize &&
         largest(p.strides, p.dilation) <= kMaxStep;
}

std::optional<Support> SupportFor(const Problem& p) {
  // Sums keep their operands in registers, and its pipeline does not bring in whole ones.
  const region::Region& r = p.region;
  if (!Covers(p) || (!r.sums.empty() && (r.rows() > 1 || !r.Reads(true).empty())))
    return std::nullopt;
  // A dilated window may span more than a block can hold.
  Schedule smallest = Untiled(p);
  smallest.images = smallest.block_groups = 1;
  if (!Fits(smallest, std::ranges::max(kStyles, {}, &Style::stage_kib))) return std::nullopt;
  const double products = 1.0 * p.positions() * p.taps() * smallest.groups * smallest.source_width *
                          smallest.tiled_width;
  return Support{std::max(PartialSumBytes(p, 1), RegionSumBytes(p, 1024)),
                 WithMemoryAndLaunches(p, products / (p.pass == Pass::kWgrad ? 1.1e8 : 1.6e8)),
                 {kCapability}};
}

std::vector<jit::Recipe> Propose(const Problem& p, const Target& target) {
  std::vector<jit::Recipe> recipes;
  for (const Style& style : kStyles) {
    // Merging a region's sums takes up to 18 KiB of shared memory besides.
    if (!p.region.sums.empty() && style.stages * style.stage_kib > 72) continue;
    if (const auto schedule = BestInStyle(Untiled(p), style, target.multiprocessors)) {
      jit::Recipe recipe = MakeRecipe(p, KernelOf(p.pass, *schedule));
      if (!std::ranges::count(recipes, recipe.name, &jit::Recipe::name)) {
        recipes.push_back(std::move(recipe));
      }
    }
  }
  return recipes;
}

}  // namespace

const Family kFamily = {"narrow",
                        "most layers with groups of 2, 4, 8, 16 or 32 channels in 16 bits",
                        SupportFor, Propose};

}  // namespace jcc::narrow
