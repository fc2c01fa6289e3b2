// The search for the schedules of a forward pass or an input gradient, and their recipes.
#include <algorithm>

#include "base/arithmetic.h"
#include "conv/family.h"
#include "conv/hopper/cost.h"
#include "conv/hopper/epilogue.h"
#include "conv/hopper/recipes.h"
#include "conv/hopper/tma.h"
#include "conv/tiling/shortlist.h"
#include "region/source.h"

namespace jcc::hopper {
namespace {

constexpr int kMaxPositions = 512, kMaxStages = 12, kMaxResidentStages = 128;

struct Candidate {
  FpropDgrad g;
  const Window* window;
  Load load;
};

Tensor SourceOf(const Problem& p) { return p.pass == Pass::kFprop ? kX : kY; }

int AlikeTaps(const Window& window) {
  auto shift = [](const Window::Tap& tap) { return std::to_array(tap.shift.at); };
  const std::vector<Window::Tap>* first = nullptr;
  for (const Window::Part& part : window.parts) {
    for (const Window::Patch& patch : part.patches) {
      if (!first) first = &patch.taps;
      if (!std::ranges::equal(*first, patch.taps, {}, shift, shift)) return 0;
    }
  }
  return first->size();
}

FpropDgrad Untiled(const Problem& p, const Window& window) {
  FpropDgrad g{};
  g.source_size = SizeOf(p.shape(SourceOf(p)));
  g.source_step = window.step;
  g.result_size = SizeOf(p.shape(p.result()));
  g.result_step = Along(p.pass == Pass::kDgrad ? p.strides : Sizes{}, 1);
  g.inputs = p.shape(SourceOf(p)).back();
  g.outputs = p.shape(p.result()).back();
  g.element_bytes = ByteWidth(p.dtype);
  g.result_bytes = ByteWidth(p.result_dtype);
  g.phases = window.parts.size();
  g.taps = WindowOf(p).volume();
  const auto [least, most] = std::ranges::minmax(window.parts, {}, &Window::Part::taps);
  g.phases_together = least.taps == most.taps ? 1 : g.phases;
  g.alike_taps = AlikeTaps(window);
  g.mn_major_weights = HasMnMajorWeights(p);
  const Epilogue epilogue = EpilogueOf(p).value();
  g.tail_rows = epilogue.halves.tail.empty() ? 0 : epilogue.halves.tail.rows();
  g.rooms = epilogue.rooms;
  g.masks = epilogue.masks;
  g.part_bytes = PartBytes(p.region, {1});
  g.source_cut = FirstChannels(p, SourceOf(p));
  g.result_cut = FirstChannels(p, p.result());
  for (int operand : epilogue.loaded) {
    if (const int cut = FirstChannels(p, region::kFirstOperandSlot + operand))
      g.operand_cut = cut, g.cut_operand = operand;
  }
  return g;
}

// The share of the tiles for which a patch is more than padding.
double ShareInside(const FpropDgrad& g, Point offset) {
  double share = 1;
  for (int i = 1; i < kAxes; ++i) {
    const int step = g.source_step.at[i], advance = g.tiling.tile.at[i] * step;
    const int last = offset.at[i] + (g.tiling.patch.at[i] - 1) * step,
              count = g.tiling.counts.at[i];
    auto tiles_before = [&](int distance) {
      return std::min(DivUp(std::max(distance, 0), advance), count);
    };
    share *= std::max(tiles_before(g.source_size.at[i] - offset.at[i]) - tiles_before(-last), 0);
    share /= count;
  }
  return share;
}

Load LoadOf(const FpropDgrad& g, const Window& window, double bytes) {
  Load load{0, 0, bytes};
  for (const Window::Part& part : window.parts) {
    for (const Window::Patch& patch : part.patches) {
      const double share = (g.skips ? ShareInside(g, patch.offset) : 1) / g.phases;
      load.patches += share;
      load.taps += share * patch.taps.size();
    }
  }
  return load;
}

// For each number of positions, the tiling that leaves least to multiply and to load.
std::vector<Candidate> Tiled(const Problem& p, const Window& window) {
  FpropDgrad g = Untiled(p, window);
  Point size = g.result_size;
  for (int i = 0; i < kAxes; ++i) size.at[i] = DivUp(size.at[i], g.result_step.at[i]);
  const int64_t further = FurtherBytes(p.region, p.result_dtype, p.shape(p.result()));
  const Load whole = LoadOf(g, window, p.bytes(kX) + p.bytes(kY) + further);
  const int64_t room_for_parts = RegionSumBytes(p, kSummedPixels);
  // Only dilation moves a patch far enough out for skipping to pay.
  const bool may_skip = std::ranges::max(p.dilation) > 1 && g.taps <= 64;
  Shortlist<Candidate> list;
  EachTiling(size, g.result_step, window, kMaxPositions, false, [&](const Tiling& tiling) {
    if (g.tail_rows > 1 && g.result_size.at[0] / g.tail_rows % tiling.tile.at[0]) return;
    if (1.0 * tiling.counts.volume() * g.phases * g.outputs * g.part_bytes > room_for_parts) return;
    g.tiling = tiling;
    g.skips = may_skip;
    Load load = may_skip ? LoadOf(g, window, whole.bytes) : whole;
    if (load.taps > 0.97 * whole.taps) g.skips = false, load = whole;
    // Groups follow each other, or are a line of the tile each.
    const int line = tiling.patch.at[0] * tiling.patch.at[1];
    const bool fits_a_group = tiling.tile.at[0] * tiling.tile.at[1] <= kGroup && line > kGroup;
    g.group_rows = fits_a_group ? line : kGroup;
    const int last = tiling.RowOf(tiling.tile.volume() - 1);
    const int needed = last / g.group_rows * kGroup + last % g.group_rows + 1;
    for (g.pixels_are_m = 0; g.pixels_are_m < 2; ++g.pixels_are_m) {
      g.positions = RoundUp(needed, g.pixels_are_m ? kM : 16);
      if (g.positions > (g.pixels_are_m ? kMaxPositions : kMaxN)) continue;
      const double work = load.taps * g.positions + load.patches * Loading(tiling.patch);
      list.Add({g.pixels_are_m, g.positions}, work * tiling.counts.volume(), {g, &window, load});
    }
  });
  return list.Best();
}

// Visits the ways to share out the memory.
void EachStaging(FpropDgrad g, auto visit) {
  const int all_weights = g.chunks() * g.taps;
  const bool may_reside = g.channel_tiles() == 1 && all_weights <= kMaxResidentStages;
  for (g.slice_stages = 1; g.slice_stages <= (g.tail_rows || g.rooms > 1 ? 3 : 2);
       ++g.slice_stages) {
    for (g.patch_stages = 2; g.patch_stages <= 8; ++g.patch_stages) {
      g.resident = true;
      g.weight_stages = all_weights;
      if (!may_reside || g.shared_bytes() > kSharedBytes) {
        g.resident = false;
        g.weight_stages = kMaxStages;
        const int excess = std::max(g.shared_bytes() - kSharedBytes, 0);
        g.weight_stages -= DivUp(excess, Aligned(g.weight_bytes()));
        if (g.weight_stages < 2 || g.shared_bytes() > kSharedBytes) break;
      }
      visit(g);
    }
  }
}

void EachSchedule(FpropDgrad g, auto visit) {
  const int unit = g.pixels_are_m ? 16 : kM;
  for (int row_bytes : {128, 64, 32}) {
    g.chunk = row_bytes / g.element_bytes;
    // Short rows are slow, and only for sparing the zeros after the last channel.
    if (row_bytes == 32 && RoundUp(g.inputs, g.chunk) == RoundUp(g.inputs, 2 * g.chunk)) continue;
    for (g.channels = unit; g.channels <= kMaxN && g.warpgroups().fits(); g.channels += unit) {
      if (g.channels - unit < g.outputs) EachStaging(g, visit);
    }
  }
}

// If there is a multiprocessor for each job, none need take several phases. The longest then
// counts.
Candidate Spread(Candidate c, int multiprocessors) {
  FpropDgrad& g = c.g;
  if (g.phases_together == 1 || 1ll * g.rounds() * g.phases > multiprocessors) return c;
  const int most = std::ranges::max(c.window->parts, {}, &Window::Part::taps).taps;
  const double share = 1.0 * most * g.phases / g.taps;
  g.phases_together = 1;
  c.load.patches *= share;
  c.load.taps *= share;
  return c;
}

std::string Constants(const FpropDgrad& g, const Window& window) {
  std::vector<Phase> phases;
  std::vector<Patch> patches;
  std::vector<Tap> taps;
  auto count = [](const auto& list) { return static_cast<int>(list.size()); };
  for (const Window::Part& part : window.parts) {
    phases.push_back({part.origin, count(patches), count(part.patches)});
    for (const Window::Patch& patch : part.patches) {
      patches.push_back({patch.offset, count(taps), count(patch.taps)});
      for (const auto& [index, shift] : patch.taps) taps.push_back({index, g.tiling.RowAt(shift)});
    }
  }
  return Concat(DefineSchedule("FpropDgrad", g), DefineTable("Phase", "kPhases", phases),
                DefineTable("Patch", "kPatches", patches), DefineTable("Tap", "kTaps", taps));
}

std::string EpilogueSource(const Problem& p, const FpropDgrad& g, const Epilogue& e) {
  const int room = g.room(g.result_bytes);
  std::string offsets;
  for (int i = 0; const region::Operand& operand : p.region.operands) {
    const int own = e.room_of[i++];
    offsets += Concat(operand.is_mask() ? g.rooms * room + own * g.room(1) : own * room, ", ");
  }
  return Concat(Functor("Head", e.halves.head), Functor("Tail", e.halves.tail),
                "constexpr unsigned kRooms[] = {", offsets,
                "0}, kSecondRoom = ", e.second_room * room, ", kTailCost = ", e.halves.tail.cost(),
                ";\n");
}

jit::Recipe RecipeOf(const Problem& p, const FpropDgrad& g, const Window& window) {
  const std::string settings =
      Concat(g.pixels_are_m ? "m" : "n", g.positions, "_t", Name(g.tiling.tile, p.rank()), "_p",
             Name(g.tiling.patch, p.rank()), "_c", g.channels, "_k", g.chunk, "_s", g.patch_stages,
             "x", g.resident ? 0 : g.weight_stages, "x", g.slice_stages, g.skips ? "_skips" : "");
  const Epilogue epilogue = EpilogueOf(p).value();
  jit::Recipe recipe = StartRecipe(p, "fprop_dgrad", settings, g.n(),
                                   Constants(g, window) + EpilogueSource(p, g, epilogue));
  auto like_result = [&](size_t slot, DType dtype) {
    jit::TensorMap map =
        PixelMap(p, p.result(), g.result_block(), g.tiling.tile, g.result_step, dtype);
    map.slot = slot;
    return map;
  };
  const auto source =
      PieceMaps(p, PixelMap(p, SourceOf(p), g.chunk, g.tiling.patch, g.source_step));
  const jit::TensorMap weights = g.mn_major_weights ? WeightMap(p, g.weight_block(), g.chunk)
                                                    : WeightMap(p, g.chunk, g.channels);
  const auto result = PieceMaps(p, like_result(p.result(), p.result_dtype));
  std::vector<jit::Argument> arguments = {source[0], source[1], weights,
                                          result[0], result[1], weights};
  if (p.region.stores[1]) arguments.back() = like_result(region::kSecondStoreSlot, p.result_dtype);
  // The weights' map also fills the parameters that the kernel does not use.
  std::vector<jit::Argument> operands(kMaxWholeOperands + 1, weights);
  for (int i = 0; int operand : epilogue.loaded) {
    const size_t slot = region::kFirstOperandSlot + operand;
    const auto [dtype, extent] = p.region.operands[operand];
    const auto pieces = PieceMaps(p, extent == region::Operand::Extent::kBits
                                         ? AsBits(like_result(slot, DType::kBool))
                                         : like_result(slot, dtype));
    operands[i++] = pieces[0];
    if (operand == g.cut_operand) operands.back() = pieces[1];
  }
  std::ranges::copy(operands, std::back_inserter(arguments));
  std::ranges::copy(Arguments(p.region), std::back_inserter(arguments));
  arguments.push_back(jit::Splits{});
  recipe.launches = {
      {"hopper_fprop_dgrad", {1, g.warpgroups().threads(), g.shared_bytes()}, true, arguments}};
  if (g.part_bytes) AddTotal(recipe, p.region, p.shape(p.result()), g.parts());
  recipe.steps = g.rounds();
  return recipe;
}

}  // namespace

bool HasMnMajorWeights(const Problem& p) { return (p.pass == Pass::kFprop) == p.outputs_last; }

std::vector<jit::Recipe> ProposeFpropDgrad(const Problem& p, int multiprocessors) {
  const std::vector<Window> windows = MakeWindows(p, WindowOf(p));
  Shortlist<Candidate> list;
  for (int halo = 0; const Window& window : windows) {
    for (const Candidate& tiled : Tiled(p, window)) {
      EachSchedule(tiled.g, [&](const FpropDgrad& g) {
        const Candidate c = Spread({g, &window, tiled.load}, multiprocessors);
        list.Add({halo, g.channels}, Cycles(c.g, c.load, multiprocessors), c);
      });
    }
    ++halo;
  }
  std::vector<jit::Recipe> recipes;
  for (const Candidate& c : list.Best(kProposals)) recipes.push_back(RecipeOf(p, c.g, *c.window));
  return recipes;
}

}  // namespace jcc::hopper
