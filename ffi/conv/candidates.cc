#include "conv/candidates.h"

#include <algorithm>

#include "base/error.h"
#include "conv/cudnn/engines.h"
#include "conv/cudnn/epilogue.h"
#include "conv/direct/recipes.h"
#include "conv/families.h"

namespace jcc {
namespace {

// cuDNN has no bfloat16 before Ampere. Elsewhere the tuner asks for the fallback by name.
bool NeedsFallback(const Query& query) {
  return (query.problem.dtype == DType::kBF16 && query.device.compute_capability < 80) ||
         query.policy.engine == direct::FallbackName(query.problem);
}

Candidates FindPlans(const Query& query) {
  try {
    if (NeedsFallback(query)) return direct::FallbackEngine(query);
    return query.problem.outputs_last ? cudnn::FindEnginesForOutputsLast(query)
                                      : cudnn::FindEngines(query);
  } catch (const Failure& failure) {
    return {{}, {{"", failure.what()}}};
  }
}

// `run` engines of each list in turn.
Candidates Merge(Candidates a, Candidates b, size_t run = SIZE_MAX / 2) {
  Candidates both{{}, std::move(a.refusals), a.lacks_compiler || b.lacks_compiler};
  std::ranges::move(b.refusals, std::back_inserter(both.refusals));
  for (size_t start = 0; start < std::max(a.engines.size(), b.engines.size()); start += run) {
    for (Candidates* list : {&a, &b}) {
      for (size_t i = start; i < std::min(start + run, list->engines.size()); ++i) {
        both.engines.push_back(std::move(list->engines[i]));
      }
    }
  }
  return both;
}

Candidates FollowedBy(Candidates first, const region::Region& rest, const Query& query) {
  return FollowedBy(std::move(first), query.problem.Then(rest), query.policy, query.stored,
                    query.device);
}

Candidates FindPlansWithRegion(const Query& query) {
  const Problem& p = query.problem;
  Query plain = query, fused = query;
  plain.problem.region = {};
  Candidates separate = FollowedBy(FindPlans(plain), SplitAtInput(p.region).tail, query);
  const auto halves = SplitAtStore(p.region);
  if (!halves || !cudnn::EpilogueOf(p.With(halves->head))) return separate;
  fused.problem.region = halves->head;
  fused.has_rivals = true;
  // In turns, so that both kinds get theirs before the time is up.
  return Merge(FollowedBy(FindPlans(fused), halves->tail, query), std::move(separate), 1);
}

Candidates LoadOurs(const Query& query, const Binaries& binaries) {
  Candidates found;
  if (query.problem.region.empty()) return LoadKernels(query.policy, binaries, query.device);
  for (const Contender& c : FindContenders(query.problem, query.device, query.policy.engine)) {
    Binaries own;
    std::ranges::copy_if(binaries, std::back_inserter(own),
                         [&](const Binary& b) { return b.recipe.family == c.family->name; });
    found = Merge(std::move(found),
                  FollowedBy(LoadKernels(query.policy, own, query.device), c.halves.tail, query));
  }
  return found;
}

Candidates FindCudnnEngines(Query query) {
  const Problem& p = query.problem;
  if (!query.policy.AdmitsSource("cudnn")) return {};
  if (!p.widens() || NeedsFallback(query)) return FindPlansWithRegion(query);
  // cuDNN would round a weight gradient's sums to 16 bits.
  if (p.pass == Pass::kWgrad)
    return query.has_rivals ? Candidates{} : direct::FallbackEngine(query);
  // cuDNN has few engines from 16 bits to 32, and for many layers none.
  Candidates wide = cudnn::OnWideOperands(query, FindPlansWithRegion);
  query.has_rivals |= !wide.engines.empty();
  return Merge(FindPlansWithRegion(query), std::move(wide), 1);
}

}  // namespace

Candidates FindCandidates(Query query, const Binaries& binaries) {
  // Ours compile while cuDNN builds its plans, some of which it compiles too.
  const auto contenders = FindContenders(query.problem, query.device, "auto");
  const bool has_kernels = query.has_rivals = !binaries.empty();
  const double cudnn = cudnn::Microseconds(query.problem);
  query.has_favourite =
      has_kernels && std::ranges::any_of(contenders, &Support::is_favourite, &Contender::support);
  const bool ours_lead = !contenders.empty() && contenders.front().support.microseconds <= cudnn;
  Candidates theirs =
      has_kernels && TakesPieces(contenders) ? Candidates{} : FindCudnnEngines(query);
  Candidates ours = LoadOurs(query, binaries);
  if (binaries.empty() && query.policy.engine == "kernel") {
    ours.refusals.push_back({"", DescribeFamilies()});
  }
  query.has_rivals = query.has_favourite = false;
  if (has_kernels && ours.engines.empty()) theirs = FindCudnnEngines(query);
  return ours_lead ? Merge(std::move(ours), std::move(theirs))
                   : Merge(std::move(theirs), std::move(ours));
}

}  // namespace jcc
