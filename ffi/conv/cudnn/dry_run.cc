#include "conv/cudnn/dry_run.h"

#include <algorithm>

#include "base/error.h"

namespace jcc::cudnn {
namespace {

constexpr int64_t kFewGroups = 32;

Problem WithFewGroups(Problem p) {
  // The remainder keeps the channels' alignment, which decides what engines apply.
  const int64_t groups = p.groups(), few = kFewGroups + groups % 8;
  p.x.back() = p.x.back() / groups * few;
  p.w.front() = p.y.back() = p.y.back() / groups * few;
  p.x.front() = p.y.front() = 1;
  p.region.operand_rows = 1;
  return p;
}

}  // namespace

DryRun::DryRun(const Graph& graph, const Problem& problem, Device& device)
    : graph_(graph), twin_problem_(WithFewGroups(problem)), device_(device) {}

size_t DryRun::CountLaunches(const Graph::Plan& plan) {
  if (!twin_) twin_.emplace(twin_problem_, device_);
  const Graph::Plan borrowed = twin_->Borrow(graph_, plan);
  int64_t bytes = twin_->Build(borrowed, INT64_MAX);
  for (Tensor t : {kX, kW, kY}) bytes = std::max(bytes, twin_problem_.bytes(t));
  // Nothing runs, but the driver looks at addresses. So one buffer stands for all.
  const CUstream stream = device_.tuning_stream.get();
  const std::shared_ptr<void> memory = cuda::Allocate(bytes, stream);
  if (!memory) throw Failure("no memory for a dry run");
  Buffers buffers{{}, memory.get()};
  buffers.tensors.fill(memory.get());
  return cuda::CountNodes(stream, [&] { twin_->Launch(borrowed, stream, buffers); });
}

bool DryRun::MayLaunchEachGroup(const Graph::Plan& plan) {
  if (plan.compiles) return false;
  const std::string kind = KindOf(plan.name);
  if (verdicts_.contains(kind)) return verdicts_.at(kind);
  try {
    return verdicts_[kind] = CountLaunches(plan) >= kFewGroups;
  } catch (const Failure& failure) {
    Log("  no dry run of ", plan.name, ": ", failure.what());
    return true;
  }
}

}  // namespace jcc::cudnn
