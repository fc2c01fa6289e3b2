#include <algorithm>

#include "conv/depthwise/schedules.h"
#include "conv/families.h"

namespace jcc::depthwise {
namespace {

std::optional<Support> SupportFor(const Problem& p) {
  if (!p.is_depthwise() || !p.outputs_last || p.dtype == DType::kF64) return std::nullopt;
  // A block's sums are of one row, and a large window leaves no registers for whole operands.
  const bool is_large = Elements(p.w) > 9 * p.inputs() * p.w.front();
  if (!p.region.sums.empty() &&
      (p.region.rows() > 1 || (is_large && !p.region.Reads(true).empty())))
    return std::nullopt;
  // There cuDNN has one good engine, which takes half a second to compile.
  const bool suits_cudnn = p.rank() == 2 && std::max(p.w[1], p.w[2]) <= 7;
  // Summing over a group's channels takes uncoalesced loads.
  const double fmas =
      1.0 * p.positions() * Elements(p.w) * std::min<int64_t>(p.summed_channels(), 16);
  return Support{.least_workspace = std::max(PartialSumBytes(p, kMaxParts), RegionSumBytes(p, 16)),
                 .microseconds = WithMemoryAndLaunches(p, fmas / 2e7),
                 .is_favourite = p.inputs() * p.outputs() <= 2 && !suits_cudnn};
}

std::vector<jit::Recipe> Propose(const Problem& p, const Target& target) {
  std::vector<jit::Recipe> recipes;
  for (const Schedule& schedule : ProposeSchedules(p, target.multiprocessors)) {
    recipes.push_back(MakeRecipe(p, KernelOf(p, schedule)));
  }
  return recipes;
}

}  // namespace

const Family kFamily = {"depthwise", "depthwise layers in 16 and 32 bits", SupportFor, Propose};

}  // namespace jcc::depthwise
