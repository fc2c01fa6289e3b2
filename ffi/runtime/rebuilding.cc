#include "runtime/rebuilding.h"

#include "base/error.h"
#include "runtime/compiling.h"

namespace jcc {

disk::Entry RecordOf(const Plan& plan) {
  disk::Entry record{"", plan.engine->name(), plan.trials, plan.refusals, {}};
  plan.engine->Save(record.code);
  return record;
}

std::unique_ptr<Plan> Rebuild(Request request, disk::Entry record, Plan::Origin origin,
                              Device& device) {
  request.policy.engine = record.engine;
  request.key += Concat(", as ", record.engine);
  const Binaries ours = StartKernels(request, record.code, device);
  Candidates found = request.operation->FindCandidates(request.policy, ours, record.code, device);
  if (found.engines.empty()) {
    throw Failure(Concat("cannot rebuild ", record.engine, " for the ",
                         request.operation->Describe(),
                         found.refusals.empty() ? "" : ": " + found.refusals.back().text()));
  }
  return std::make_unique<Plan>(std::move(found.engines.front()), origin, std::move(record.trials),
                                std::move(record.refusals));
}

}  // namespace jcc
