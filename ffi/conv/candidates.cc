#include "conv/candidates.h"

#include <algorithm>

#include "base/error.h"
#include "conv/cudnn/engines.h"
#include "conv/cudnn/transposed_kernel.h"
#include "conv/cudnn/wide_operands.h"
#include "conv/direct/recipes.h"
#include "conv/families.h"

namespace jcc {
namespace {

// cuDNN has no bfloat16 before Ampere. Elsewhere the tuner asks for the stand-in by name.
bool NeedsStandIn(const Inquiry& inquiry) {
  return (inquiry.problem.dtype == DType::kBF16 && inquiry.device.compute_capability < 80) ||
         inquiry.policy.engine == direct::StandInName(inquiry.problem);
}

Candidates FindPlans(const Inquiry& inquiry) {
  try {
    if (NeedsStandIn(inquiry)) return direct::StandIn(inquiry);
    return inquiry.problem.outputs_last ? cudnn::FindEnginesForOutputsLast(inquiry)
                                        : cudnn::FindEngines(inquiry);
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

Candidates FindPlansWithEpilogue(const Inquiry& inquiry) {
  const Problem& p = inquiry.problem;
  if (!p.epilogue.bias) return FindPlans(inquiry);
  Inquiry plain = inquiry, fused = inquiry;
  plain.problem.epilogue = {};
  Candidates separate =
      fusion::WithSeparateEpilogue(TargetOf(p), FindPlans(plain), inquiry.stored, inquiry.device);
  if (p.exact) return separate;  // cuDNN's fused engines all use tensor cores.
  fused.has_rivals = true;
  // In turns, so that both kinds get theirs before the time is up.
  return Merge(FindPlans(fused), std::move(separate), 1);
}

Candidates FindCudnnEngines(Inquiry inquiry) {
  const Problem& p = inquiry.problem;
  if (!inquiry.policy.AdmitsSource("cudnn")) return {};
  if (p.epilogue.tally) {
    const fusion::TallyTarget target = TallyTargetOf(p);
    inquiry.problem.epilogue.tally = {};
    if (target.other) inquiry.problem.epilogue = {};
    return fusion::WithSeparateTally(target, FindCudnnEngines(inquiry), inquiry.policy,
                                     inquiry.stored, inquiry.device);
  }
  if (!p.widens() || NeedsStandIn(inquiry)) return FindPlansWithEpilogue(inquiry);
  if (p.pass == Pass::kWgrad) {
    if (inquiry.has_rivals) return {};
    Candidates rounding = FindPlans(inquiry);
    static std::atomic_flag warned;
    if (!rounding.engines.empty()) {
      WarnOnce(warned, Concat("cuDNN runs the ", Describe(p),
                              ", and rounds its float32 sums to 16 bits. Where that is for a fold, "
                              "the option rewrites=False avoids it."));
    }
    return rounding;
  }
  // cuDNN has few engines from 16 bits to 32, and for many layers none.
  Candidates wide = cudnn::OnWideOperands(inquiry, FindPlansWithEpilogue);
  inquiry.has_rivals |= !wide.engines.empty();
  return Merge(FindPlansWithEpilogue(inquiry), std::move(wide), 1);
}

}  // namespace

Candidates FindCandidates(Inquiry inquiry, const Binaries& binaries) {
  // Ours compile while cuDNN builds its plans, some of which it compiles too.
  for (const Offer& offer : FindOffers(inquiry.problem)) {
    const bool runs = offer.architecture.Suits(inquiry.device.compute_capability);
    if (binaries.empty() || !offer.leads || !runs) continue;
    inquiry.has_rivals = true;
    inquiry.has_favourite |= offer.is_favourite;
  }
  const bool ours_lead = inquiry.has_rivals;
  Candidates theirs = FindCudnnEngines(inquiry);
  Candidates ours = LoadKernels(inquiry.policy, binaries, inquiry.device);
  if (binaries.empty() && inquiry.policy.engine == "kernel") {
    ours.refusals.push_back({"", DescribeFamilies()});
  }
  inquiry.has_rivals = inquiry.has_favourite = false;
  if (ours_lead && ours.engines.empty()) theirs = FindCudnnEngines(inquiry);
  return ours_lead ? Merge(std::move(ours), std::move(theirs))
                   : Merge(std::move(theirs), std::move(ours));
}

fusion::Target TargetOf(const Problem& p) {
  return {p.epilogue, p.result_dtype, p.shape(p.result()), p.result(), kBias, kResidual};
}

}  // namespace jcc
