#include "runtime/tuner.h"

#include <algorithm>
#include <span>

#include "base/error.h"
#include "runtime/compiling.h"
#include "runtime/search.h"
#include "runtime/test_bench.h"
#include "runtime/tuning_lock.h"

namespace jcc {
namespace {

class BenchRunner : public Runner {
 public:
  BenchRunner(const Operation& operation, const Candidates& candidates, const TestBench& bench)
      : operation_(operation), engines_(candidates.engines), bench_(bench) {}

  Checked Check(size_t engine) override {
    try {
      bench_.TryCapture(EngineAt(engine));
    } catch (const Failure& failure) {
      return {0, failure.what()};
    }
    bench_.Poison();
    const double time = bench_.Run(EngineAt(engine));
    auto mistake = bench_.FindMistake();
    if (!mistake) mistake = bench_.FindMistakeInSums(EngineAt(engine));
    if (!mistake) return {time, std::nullopt};
    Warn(Concat("dropped the engine ", engines_[engine]->name(),
                ", which gave a wrong result for the ", operation_.Describe(), ": ", *mistake));
    return {time, Concat("gave a wrong result, ", *mistake)};
  }

  double Drift(size_t engine) override { return bench_.Drift(EngineAt(engine)); }
  double Time(size_t engine, int count) override { return bench_.Time(EngineAt(engine), count); }
  double Seconds() override { return TuningLock::Seconds(); }

 private:
  const Engine& EngineAt(size_t engine) const {
    TuningLock::Seconds();  // Yields to Ctrl-C.
    return *engines_[engine];
  }

  const Operation& operation_;
  const std::vector<std::unique_ptr<Engine>>& engines_;
  const TestBench& bench_;
};

[[noreturn]] void ThrowNoEngine(const Policy& policy, const std::vector<Refusal>& refusals) {
  std::string message = Concat("no engine can run it with engine=\"", policy.engine, "\" in ",
                               policy.workspace_bytes, " bytes of workspace.");
  if (refusals.empty()) message += " explain() lists the engines that exist for it.";
  for (const Refusal& refusal : refusals) message += "\n  " + refusal.text();
  throw Failure(message);
}

// Adds the refusals to the plan, and its engine and trials unless no candidate passes the checks.
void Race(const Request& request, const Binaries& ours, Device& device, const Allocate& allocate,
          Plan& plan) {
  const Operation& operation = *request.operation;
  Candidates candidates = operation.FindCandidates(request.policy, ours, {}, device);
  for (const Refusal& refusal : candidates.refusals) Log("  left out ", refusal.text());
  std::ranges::move(candidates.refusals, std::back_inserter(plan.refusals));
  if (candidates.lacks_compiler) plan.origin = Plan::Origin::kProvisional;
  if (candidates.engines.empty()) return;

  std::vector<std::string> names;
  int64_t workspace_bytes = 0;
  for (const auto& engine : candidates.engines) {
    names.push_back(engine->name());
    workspace_bytes = std::max(workspace_bytes, engine->workspace_bytes());
  }
  const TestBench bench(operation, workspace_bytes, device, allocate);
  const bool timed = request.policy.autotune && !bench.is_on_host();
  if (timed != request.policy.autotune) {
    plan.origin = Plan::Origin::kProvisional;
    static std::atomic_flag warned;
    WarnOnce(warned,
             Concat("too little free GPU memory to time the engines for the ", operation.Describe(),
                    ". Here and wherever else that happens, they are "
                    "checked in host memory, and the first that is right runs."));
  }
  BenchRunner runner(operation, candidates, bench);
  Ranking ranking = Search(names, timed, runner);
  std::ranges::move(ranking.refusals, std::back_inserter(plan.refusals));
  if (ranking.timings.empty()) return;
  if (timed) {
    for (const auto& [i, microseconds] : ranking.timings) {
      plan.trials.push_back({names[i], candidates.engines[i]->workspace_bytes(), microseconds});
    }
  }
  plan.engine = std::move(candidates.engines[ranking.timings.front().engine]);
}

}  // namespace

std::unique_ptr<Plan> Tune(const Request& request, std::span<const Request> upcoming,
                           Device& device, const Allocate& allocate) {
  Log("tuning the ", request.operation->Describe());
  const Binaries ours = StartKernels(request, {}, device);
  StartKernelsNext(upcoming, device);
  auto plan = std::make_unique<Plan>();
  plan->origin = Plan::Origin::kTried;
  Race(request, ours, device, allocate, *plan);
  const std::optional<std::string> name = request.operation->Fallback();
  if (!plan->engine && name && request.policy.engine == "auto") {
    Request fallback = request;
    fallback.policy.engine = *name;
    Race(fallback, {}, device, allocate, *plan);
  }
  if (!plan->engine) ThrowNoEngine(request.policy, plan->refusals);
  return plan;
}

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
