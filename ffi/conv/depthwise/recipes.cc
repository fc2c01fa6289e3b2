#include "conv/depthwise/recipes.h"

#include <algorithm>

#include "conv/depthwise/specialise.h"
#include "conv/depthwise/tilings.h"

namespace jcc::depthwise {
namespace {

std::optional<Offer> MakeOffer(const Problem& p) {
  const int64_t inputs = p.w.back(), outputs = p.w.front() / p.groups();
  const bool is_depthwise = inputs == 1 || (outputs == 1 && p.groups() > 1);
  if (!is_depthwise || !p.outputs_last || p.dtype == DType::kF64 || p.epilogue.tally.rows > 1)
    return std::nullopt;
  // A larger window leaves no registers for the backward sums.
  if (p.epilogue.tally.is_gradient() && Elements(p.w) > 9 * inputs * p.w.front())
    return std::nullopt;
  // Summing over a group's channels takes uncoalesced loads.
  const int64_t summed = p.pass == Pass::kFprop ? inputs : p.pass == Pass::kDgrad ? outputs : 1;
  // It has one good engine, which takes half a second to compile.
  const bool suits_cudnn = p.rank() == 2 && std::max(p.w[1], p.w[2]) <= 7;
  return Offer{.least_workspace = std::max(PartialSumBytes(p, kMaxParts), TallyBytes(p, 16)),
               .leads = true,
               .products_per_microsecond = 2.5e7 / std::min<int64_t>(summed, 16),
               .is_favourite = inputs * outputs <= 2 && !suits_cudnn};
}

std::vector<jit::Recipe> Propose(const Problem& p, int multiprocessors) {
  std::vector<jit::Recipe> recipes;
  for (const Schedule& schedule : ProposeSchedules(p, multiprocessors)) {
    recipes.push_back(MakeRecipe(p, KernelOf(p, schedule)));
  }
  return recipes;
}

}  // namespace

const Family kFamily = {"depthwise layers in 16 and 32 bits", MakeOffer, Propose};

}  // namespace jcc::depthwise
