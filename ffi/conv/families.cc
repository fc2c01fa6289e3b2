#include "conv/families.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "conv/cudnn/engines.h"
#include "conv/direct/recipes.h"

namespace jcc {
namespace {

constexpr const Family* kFamilies[] = {&depthwise::kFamily, &narrow::kFamily, &hopper::kFamily,
                                       &thin::kFamily, &direct::kFamily};

// The estimates are rough, so a family races unless another's is this many times as good. Compiling
// it costs seconds of a core.
constexpr double kMargin = 2.2;

// A family whose estimate is this many times as good as cuDNN's is the favourite.
constexpr double kClearLead = 3;
// A plan is rebuilt from its engine's name and code, so the name must tell who runs the region.
constexpr std::string_view kApartSuffix = "_apart";

// cuDNN's engines would round a wider weight gradient.
double CudnnLimit(const Problem& p, double microseconds) {
  if (p.pass == Pass::kWgrad && p.widens()) return INFINITY;
  // Without one of ours, a long sum is cut into parts, which for 16 bits are widened first.
  return (p.is_long_sum() && ByteWidth(p.dtype) == 2 ? 2 : 1) * kMargin * microseconds;
}

// Joining or splitting one of the problem's activations takes a launch, and a trip through memory.
double CopyMicroseconds(const Problem& p) {
  return 2 + 2 * std::min(p.bytes(kX), p.bytes(kY)) / 4.3e6;
}

// The families that would race if the pass had no region.
std::vector<Contender> ContendersForPass(const Problem& p, const Target& target,
                                         std::string_view engine) {
  std::vector<Contender> found;
  if (engine == "cudnn") return found;
  const double cudnn = cudnn::Microseconds(p);
  double limit = engine == "auto" ? CudnnLimit(p, cudnn) : INFINITY;
  for (const Family* family : kFamilies) {
    std::optional<Support> support = family->support(p);
    if (!support || !support->architecture.Suits(target.compute_capability)) continue;
    support->is_favourite |= kClearLead * support->microseconds < cudnn;
    found.push_back({family, *support});
    // A kernel for that very GPU has a closer estimate, and is beaten only by a better one.
    limit =
        std::min(limit, support->microseconds * (support->architecture.is_specific ? 1 : kMargin));
  }
  std::ranges::stable_sort(found, {}, [](const Contender& c) { return c.support.microseconds; });
  if (engine != "auto" && engine != "kernel") return found;
  std::erase_if(found, [&](const Contender& c) {
    // cuDNN can get depthwise layers wrong (cudnn/bans.h), so ours always race on those.
    const bool is_needed = c.family == &depthwise::kFamily && p.groups() > 1;
    return c.support.microseconds > limit && !c.support.architecture.is_specific && !is_needed;
  });
  return found;
}

// Gives the family all of the region, or else its head, or else none of it.
void ShareRegion(Contender& contender, const Problem& p, bool is_by_choice) {
  std::vector<region::Halves> ways = {{p.region, {}}};
  if (const auto halves = region::SplitAtStore(p.region)) ways.push_back(*halves);
  ways.push_back(region::SplitAtInput(p.region));
  for (region::Halves& way : ways) {
    const std::optional<Support> support = contender.family->support(p.With(way.head));
    if (!support || (way.head.reads_bits() && !support->takes_bits)) continue;
    if (support->is_cramped && is_by_choice) {
      contender.is_apart_by_choice = true;
      continue;
    }
    contender.support.least_workspace = support->least_workspace;
    contender.support.is_favourite |= support->is_favourite;
    contender.support.takes_pieces = support->takes_pieces && way.tail.empty();
    contender.halves = std::move(way);
    return;
  }
}

}  // namespace

std::vector<Contender> FindContenders(const Problem& p, const Target& target,
                                      std::string_view engine) {
  std::vector<Contender> found = ContendersForPass(p.With({}), target, engine);
  if (!p.region.empty()) {
    const bool is_by_choice = engine == "auto" || engine.ends_with(kApartSuffix);
    for (Contender& contender : found) ShareRegion(contender, p, is_by_choice);
  }
  // A further pass over memory leaves no chance against a faster family that needs none.
  auto is_apart = [](const Contender& c) { return !c.halves.tail.empty(); };
  if (engine == "auto" && !found.empty() && !is_apart(found.front()))
    std::erase_if(found, is_apart);
  // The tuner does not time the copies that the others would need for pieces.
  const auto taker =
      std::ranges::find_if(found, [](const Contender& c) { return c.support.takes_pieces; });
  if (taker != found.end() && engine.find('/') == engine.npos &&
      taker->support.microseconds < found.front().support.microseconds + CopyMicroseconds(p)) {
    return {*taker};
  }
  return found;
}

std::vector<jit::Recipe> ProposeRecipes(const Problem& p, const Target& target,
                                        std::string_view engine) {
  std::vector<jit::Recipe> recipes;
  for (const auto& [family, support, halves, is_apart_by_choice] :
       FindContenders(p, target, engine)) {
    for (jit::Recipe& recipe : family->propose(p.With(halves.head), target)) {
      if (is_apart_by_choice) recipe.name += kApartSuffix;
      // The parts of a region's sums may be too many.
      const int64_t bytes = recipe.fixed_bytes + !recipe.loops * recipe.steps * recipe.split_bytes;
      if (halves.head.sums.empty() || bytes <= support.least_workspace)
        recipes.push_back(std::move(recipe));
    }
  }
  return recipes;
}

std::optional<int64_t> SpecificWorkspace(const Problem& p, const Target& target) {
  const std::vector<Contender> contenders = FindContenders(p, target, "auto");
  if (contenders.size() != 1 || !contenders.front().support.architecture.is_specific) return {};
  const Contender& only = contenders.front();
  int64_t most = only.support.least_workspace;
  for (const jit::Recipe& recipe : only.family->propose(p, target)) {
    // A block of these fills a multiprocessor.
    const int64_t splits = std::clamp<int64_t>(
        target.multiprocessors / recipe.launches.front().grid.blocks, 1, recipe.steps);
    most = std::max(most, splits * recipe.split_bytes);
  }
  return most;
}

std::string DescribeFamilies() {
  std::string text;
  for (const Family* family : kFamilies) {
    text += Concat(text.empty() ? "our kernels run " : "; ", family->layers);
  }
  return text;
}

}  // namespace jcc
