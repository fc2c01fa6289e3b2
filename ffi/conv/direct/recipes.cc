#include "conv/direct/recipes.h"

#include <algorithm>

#include "base/error.h"
#include "runtime/kernel_engines.h"

namespace jcc::direct {
namespace {

// On an H100. Tiles that can be neither wide nor deep reach only the first.
constexpr double kUsualRate = 5e6, kBestRate = 1e7;
// These keep every position and weight, and their sums and small multiples, within an int.
constexpr int64_t kMaxCount = 1 << 29, kMaxStep = 1 << 12;

// Of a tensor whose every axis also has room for its padding, and for a tile's overhang.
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
  return p.dtype != DType::kF64 && !p.epilogue.reduction &&
         std::max({Elements(p.x) / p.x.back(), p.positions(), Elements(p.w)}) <= kMaxCount;
}

// Where the tensor cores would be mostly empty, or cuDNN's launches cost more than the arithmetic.
bool IsPromising(const Problem& p) {
  const int64_t inputs = p.inputs(), outputs = p.outputs();
  const int64_t fewer = std::min(inputs, outputs);
  const double microseconds = 1.0 * p.positions() * Elements(p.w) / kBestRate;
  // The depthwise kernels are only slow at summing over many channels.
  if (p.is_depthwise()) return p.summed_channels() > 4;
  if (p.exact) {
    const bool is_strided = p.pass == Pass::kDgrad && std::ranges::max(p.strides) > 1;
    return fewer <= (p.groups() > 1 ? 32 : 16) || is_strided || microseconds <= 40;
  }
  const int64_t vector = kTensorAlignment / ByteWidth(p.dtype);
  if (p.groups() == 1 && fewer >= 16 && inputs % vector == 0 && outputs % vector == 0) {
    return p.pass == Pass::kWgrad && p.dtype == DType::kF32 && microseconds <= 15;
  }
  // cuDNN reads such groups where they lie, in one launch.
  if (inputs == outputs && inputs >= 32 && 128 % inputs == 0) return microseconds <= 5;
  const double copying = (p.bytes(kX) + p.bytes(kY)) / 3e6;
  return fewer <= 8 || microseconds <= std::max(30.0, 2 * copying);
}

std::optional<Offer> MakeOffer(const Problem& p) {
  if (!CanRun(p) || !IsPromising(p)) return std::nullopt;
  return Offer{p.pass == Pass::kWgrad ? PartialSumBytes(p, 1) : 0, true, kUsualRate};
}

jit::Recipe RecipeOf(const Problem& p, const Schedule& s) {
  const bool is_huge = std::max(PaddedElements(p, p.x), PaddedElements(p, p.y)) > INT32_MAX;
  jit::Recipe recipe =
      MakeRecipe(p, {.name = Concat(Name(p.pass), "/kernel_direct_t", s.rows, "x", s.columns, "x",
                                    s.depth, "_l", s.channel_lanes, "x", s.column_lanes, "x",
                                    s.row_lanes, "x", s.k_lanes, "_s", s.splits),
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
  if (s.wgrad && s.splits == 1) {
    recipe.launches.pop_back();
    recipe.launches.front().arguments[2] = jit::Address{kW};
  }
  return recipe;
}

std::vector<jit::Recipe> Propose(const Problem& p, int multiprocessors) {
  std::vector<jit::Recipe> recipes;
  for (const Schedule& s : ProposeSchedules(p, multiprocessors)) recipes.push_back(RecipeOf(p, s));
  return recipes;
}

}  // namespace

const Family kFamily = {"small and thin layers in 16 and 32 bits", MakeOffer, Propose};

// The name lacks "kernel", so that the engine is looked for among cuDNN's.
std::string FallbackName(const Problem& problem) { return Concat(Name(problem.pass), "/fallback"); }

Candidates FallbackEngine(const Query& query) {
  const auto& [problem, policy, stored, device, has_rivals, has_favourite] = query;
  if (has_rivals) return {};
  if (!CanRun(problem))
    throw Failure("our fallback kernel takes neither float64 nor so large a layer");
  jit::Recipe recipe = Propose(problem, device.multiprocessors).front();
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
