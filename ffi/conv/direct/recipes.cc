#include "conv/direct/recipes.h"

#include <algorithm>

#include "base/error.h"
#include "runtime/kernel_engines.h"

namespace jcc::direct {
namespace {

constexpr double kFmasPerMicrosecond = 8e6;
// These keep every position and weight, and their sums and small multiples, within an int.
constexpr int64_t kMaxCount = 1 << 29, kMaxStep = 1 << 12;

// The size of a tensor if every axis also had room for its padding, and for a tile's overhang.
double PaddedElements(const Problem& p, const Sizes& shape) {
  double elements = (shape.front() + 1.0) * shape.back();
  for (int i = 0; i < p.rank(); ++i) {
    elements *= shape[i + 1] + p.pad_low[i] + p.pad_high[i] + 2 * p.w[i + 1] * p.dilation[i];
  }
  return elements + 4096.0 * shape.back();
}

bool CanRun(const Problem& p) {
  for (int i = 0; i < p.rank(); ++i) {
    if (std::max(p.strides[i], p.dilation[i]) > kMaxStep ||
        p.pad_low[i] + p.x[i + 1] + p.pad_high[i] > kMaxCount)
      return false;
  }
  return p.dtype != DType::kF64 && p.region.sums.empty() &&
         std::max({Elements(p.x) / p.x.back(), p.positions(), Elements(p.w)}) <= kMaxCount;
}

std::optional<Support> SupportFor(const Problem& p) {
  // The depthwise kernels are only slow at summing over many channels.
  if (!CanRun(p) || (p.is_depthwise() && p.summed_channels() <= 4)) return std::nullopt;
  // With few channels on a side, index arithmetic and loads outweigh the FMAs.
  const double fmas = 1.0 * p.positions() * Elements(p.w);
  const double overhead = 1 + 1.0 / p.inputs() + 1.0 / p.outputs();
  return Support{p.pass == Pass::kWgrad ? PartialSumBytes(p, 1) : 0,
                 WithMemoryAndLaunches(p, fmas * overhead / kFmasPerMicrosecond)};
}

jit::Recipe RecipeOf(const Problem& p, const Schedule& s) {
  const bool is_huge = std::max(PaddedElements(p, p.x), PaddedElements(p, p.y)) > INT32_MAX;
  return MakeRecipe(p, {.name = Concat(Name(p.pass), "/kernel_direct_t", s.rows, "x", s.columns,
                                       "x", s.depth, "_l", s.channel_lanes, "x", s.column_lanes,
                                       "x", s.row_lanes, "x", s.k_lanes, "_s", s.splits),
                        .family = "direct",
                        .constants = Concat("using Index = ", is_huge ? "long long" : "int", ";\n",
                                            DefineSchedule("Schedule", s)),
                        .capability = 50,
                        .threads = s.threads(),
                        .shared_bytes = 0,
                        .columns = s.blocks(),
                        .steps = s.splits,
                        .loops = s.splits > 1,
                        .parts = s.splits > 1});
}

std::vector<jit::Recipe> Propose(const Problem& p, const Target& target) {
  std::vector<jit::Recipe> recipes;
  for (const Schedule& s : ProposeSchedules(p, target.multiprocessors))
    recipes.push_back(RecipeOf(p, s));
  return recipes;
}

}  // namespace

const Family kFamily = {"direct", "any other layer in 16 or 32 bits, slowly", SupportFor, Propose};

// The name lacks "kernel", so that the engine is looked for among cuDNN's.
std::string FallbackName(const Problem& problem) { return Concat(Name(problem.pass), "/fallback"); }

Candidates FallbackEngine(const Query& query) {
  const auto& [problem, policy, stored, device, has_rivals, has_favourite] = query;
  if (has_rivals) return {};
  if (!CanRun(problem))
    throw Failure("our fallback kernel takes neither float64 nor so large a layer");
  jit::Recipe recipe = Propose(problem, device).front();
  recipe.name = FallbackName(problem);
  if (!policy.Admits("cudnn", recipe.name)) return {};
  auto image = std::async(std::launch::deferred, [&] {
    const auto found = query.stored.find(recipe.name);
    if (found != query.stored.end()) return found->second;
    return jit::Compile(recipe, query.device.compute_capability);
  });
  return LoadKernels(policy, {{recipe, std::move(image)}}, device);
}

}  // namespace jcc::direct
