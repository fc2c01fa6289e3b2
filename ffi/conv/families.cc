#include "conv/families.h"

#include <algorithm>

#include "base/error.h"
#include "conv/dense/recipes.h"
#include "conv/direct/recipes.h"

namespace jcc {
namespace {

// The most promising first.
constexpr const Family* kFamilies[] = {&depthwise::kFamily, &narrow::kFamily, &hopper::kFamily,
                                       &dense::kFamily, &direct::kFamily};

}  // namespace

std::vector<Offer> FindOffers(const Problem& p) {
  std::vector<Offer> offers;
  for (const Family* family : kFamilies) {
    if (const auto offer = family->offer(p)) offers.push_back(*offer);
  }
  return offers;
}

std::vector<jit::Recipe> ProposeRecipes(const Problem& p, int multiprocessors) {
  std::vector<jit::Recipe> recipes;
  for (const Family* family : kFamilies) {
    const std::optional<Offer> offer = family->offer(p);
    if (!offer) continue;
    for (jit::Recipe& recipe : family->propose(p, multiprocessors)) {
      // A reduction's parts may be too many.
      const int64_t bytes = recipe.fixed_bytes + !recipe.loops * recipe.steps * recipe.split_bytes;
      if (!p.epilogue.reduction || bytes <= offer->least_workspace)
        recipes.push_back(std::move(recipe));
    }
  }
  return recipes;
}

std::optional<int64_t> SpecificWorkspace(const Problem& p, int capability, int multiprocessors) {
  std::optional<int64_t> most;
  for (const Family* family : kFamilies) {
    const std::optional<Offer> offer = family->offer(p);
    if (!offer || !offer->architecture.is_specific || !offer->architecture.Suits(capability))
      continue;
    for (const jit::Recipe& recipe : family->propose(p, multiprocessors)) {
      // A block of these fills a multiprocessor.
      const int64_t splits = std::clamp<int64_t>(
          multiprocessors / recipe.launches.front().grid.blocks, 1, recipe.steps);
      most = std::max({most.value_or(0), offer->least_workspace, splits * recipe.split_bytes});
    }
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
