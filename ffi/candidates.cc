#include "candidates.h"

#include <algorithm>

#include "cudnn/engines.h"
#include "cudnn/transposed_kernel.h"
#include "epilogue/separate.h"
#include "error.h"
#include "jit/engines.h"
#include "stack.h"

namespace jcc {
namespace {

Candidates FindPlans(const Request& request, const Code& stored, Device& device, bool has_rivals) {
  try {
    return request.problem.outputs_last ? cudnn::FindEnginesForOutputsLast(request, stored, device)
                                        : cudnn::FindEngines(request, stored, device, has_rivals);
  } catch (const Failure& failure) {
    return {{}, {failure.what()}};
  }
}

// In turns, so that a run of slow engines in one list does not end the search in the other.
Candidates Interleave(Candidates a, Candidates b) {
  Candidates both{{}, std::move(a.refusals)};
  std::ranges::move(b.refusals, std::back_inserter(both.refusals));
  for (size_t i = 0; i < std::max(a.engines.size(), b.engines.size()); ++i) {
    for (Candidates* list : {&a, &b}) {
      if (i < list->engines.size()) both.engines.push_back(std::move(list->engines[i]));
    }
  }
  return both;
}

Candidates FindCudnnEngines(const Request& request, const Code& stored, Device& device) {
  if (!request.policy.AdmitsFamily("cudnn")) return {};
  const Problem& p = request.problem;
  if (!p.epilogue.bias) return FindPlans(request, stored, device, false);
  Request plain = request;
  plain.problem.epilogue = {};
  Candidates separate =
      epilogue::WithSeparateEpilogue(p, FindPlans(plain, stored, device, false), stored, device);
  if (p.exact) return separate;  // cuDNN's fused engines all use tensor cores.
  return Interleave(FindPlans(request, stored, device, true), std::move(separate));
}

Candidates FindKernels(const Request& request, const jit::Binaries& binaries, Device& device) {
  if (!binaries.empty()) return jit::LoadEngines(request, binaries, device);
  if (request.policy.engine != "kernel") return {};
  return {{},
          {"our kernels run depthwise layers in 16 and 32 bits, and most layers with groups of 16 "
           "or 32 channels in 16 bits"}};
}

}  // namespace

Candidates FindCandidates(const Request& request, std::span<const Request> upcoming,
                          const Code& stored, Device& device) {
  // Ours compile while cuDNN builds its plans, some of which it compiles too.
  const jit::Binaries binaries = jit::StartCompiling(request, upcoming, stored, device);
  Candidates theirs = FindCudnnEngines(request, stored, device);
  Candidates found = FindKernels(request, binaries, device);
  std::ranges::move(theirs.engines, std::back_inserter(found.engines));
  std::ranges::move(theirs.refusals, std::back_inserter(found.refusals));
  for (auto& engine : found.engines) engine = Stacked(request, device.ordinal, std::move(engine));
  return found;
}

}  // namespace jcc
