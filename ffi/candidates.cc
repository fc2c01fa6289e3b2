#include "candidates.h"

#include <algorithm>

#include "cudnn/engines.h"
#include "cudnn/transposed_kernel.h"
#include "error.h"
#include "jit/engines.h"
#include "jit/families.h"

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

}  // namespace

Candidates FindCandidates(const Request& request, std::span<const Request> upcoming,
                          Device& device) {
  if (!jit::Covers(request.problem)) {
    Candidates found = FindCudnnEngines(request, device);
    if (!request.policy.AdmitsFamily("cudnn")) {
      found.refusals.push_back("our kernels run depthwise layers in 16 and 32 bits only");
    }
    return found;
  }
  // cuDNN compiles its depthwise engines at run time too, so the two overlap.
  const jit::Compilation compilation(request, upcoming, device);
  Candidates theirs = FindCudnnEngines(request, device);
  Candidates found = jit::LoadEngines(request, compilation.Wait(), device);
  std::ranges::move(theirs.engines, std::back_inserter(found.engines));
  std::ranges::move(theirs.refusals, std::back_inserter(found.refusals));
  return found;
}

}  // namespace jcc
