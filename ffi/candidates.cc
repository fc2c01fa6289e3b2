#include "candidates.h"

#include <algorithm>

#include "cudnn/engines.h"
#include "cudnn/transposed_kernel.h"
#include "error.h"
#include "jit/engines.h"
#include "stack.h"

namespace jcc {
namespace {

Candidates FindCudnnEngines(const Request& request, Device& device) {
  if (!request.policy.AdmitsFamily("cudnn")) return {};
  try {
    return request.problem.outputs_last ? cudnn::FindEnginesForOutputsLast(request, device)
                                        : cudnn::FindEngines(request, device);
  } catch (const Failure& failure) {
    return {{}, {failure.what()}};
  }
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
                          Device& device) {
  // Ours compile while cuDNN builds its plans, some of which it compiles too.
  const jit::Binaries binaries = jit::StartCompiling(request, upcoming, device);
  Candidates theirs = FindCudnnEngines(request, device);
  Candidates found = FindKernels(request, binaries, device);
  std::ranges::move(theirs.engines, std::back_inserter(found.engines));
  std::ranges::move(theirs.refusals, std::back_inserter(found.refusals));
  for (auto& engine : found.engines) engine = Stacked(request, device.ordinal, std::move(engine));
  return found;
}

}  // namespace jcc
