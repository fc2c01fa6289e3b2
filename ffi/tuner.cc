#include "tuner.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "candidates.h"
#include "error.h"
#include "test_bench.h"

namespace jcc {
namespace {

// A first look at every engine picks finalists, which are then timed in turns, so that a drifting
// clock speed treats them alike.
constexpr double kFinalistMargin = 1.25;
constexpr size_t kMaxFinalists = 6;
constexpr int kFinalRounds = 7;
// Short kernels are repeated to about this long, to stand out from the timer's own jitter.
constexpr double kSampleMicroseconds = 50;
constexpr int kMaxRepeats = 8;
// Engines come in order of promise, so after a few hopeless ones in a row the rest are not tried.
// cuDNN offers two dozen for a depthwise layer, at up to a thousand times the best one's time, and
// one of those takes seconds to load.
constexpr int kEnoughDespair = 6;

// Three slow engines end the search, or two very slow ones.
int Despair(double microseconds, double best) {
  constexpr double kLeastMicroseconds = 1000;
  if (microseconds < std::max(10 * best, kLeastMicroseconds)) return 0;
  return microseconds < 30 * best ? 2 : 3;
}

struct Contestant {
  std::unique_ptr<Engine> engine;
  double microseconds;
};

void SortByTime(std::span<Contestant> contestants) {
  std::ranges::stable_sort(contestants, {}, &Contestant::microseconds);
}

// Runs each engine once, and keeps those that can be captured and give the right result. Without
// autotuning, it stops at the first of them.
std::vector<Contestant> FirstLook(const Request& request, Candidates& candidates,
                                  const TestBench& bench) {
  std::vector<Contestant> contestants;
  double best = INFINITY;
  int despair = 0;
  for (auto& engine : candidates.engines) {
    Log("  trying ", engine->name());
    std::optional<TestBench::Recording> recording;
    try {
      recording = bench.Record(*engine, 1);
    } catch (const Failure& failure) {
      candidates.refusals.push_back(Concat(engine->name(), ": ", failure.what()));
      continue;
    }
    bench.Poison();
    double time = bench.Time(*recording);
    if (const auto mistake = bench.FindMistake()) {
      candidates.refusals.push_back(Concat(engine->name(), ": gave a wrong result, ", *mistake));
      Warn(Concat("dropped the engine ", engine->name(), ", which gave a wrong result for the ",
                  Describe(request.problem), ": ", *mistake));
      continue;
    }
    // The first replay also uploads the graph, so it only tells the slow apart. Nor does it settle
    // the end of the search, as another process may have held the GPU up.
    const bool decisive = despair + Despair(time, best) >= kEnoughDespair;
    if (request.policy.autotune && (time < 2 * best + 200 || decisive)) {
      bench.Replay(*recording);
      time = std::min(time, bench.Time(*recording));
    }
    Log("    ", time, " us");
    best = std::min(best, time);
    contestants.push_back({std::move(engine), time});
    despair = Despair(time, best) ? despair + Despair(time, best) : 0;
    if (!request.policy.autotune || despair >= kEnoughDespair) break;
  }
  SortByTime(contestants);
  return contestants;
}

void RunFinal(std::span<Contestant> contestants, const TestBench& bench) {
  const double best = contestants.front().microseconds;
  const size_t close = std::ranges::count_if(
      contestants, [&](const Contestant& c) { return c.microseconds <= kFinalistMargin * best; });
  const auto finalists = contestants.first(std::min(close, kMaxFinalists));

  const int repeats = std::clamp(static_cast<int>(kSampleMicroseconds / best) + 1, 1, kMaxRepeats);
  std::vector<TestBench::Recording> recordings;
  for (const Contestant& c : finalists) recordings.push_back(bench.Record(*c.engine, repeats));
  std::vector<std::vector<double>> samples(finalists.size());
  for (int round = 0; round < kFinalRounds; ++round) {
    for (size_t i = 0; i < finalists.size(); ++i) {
      bench.Replay(recordings[i]);
      samples[i].push_back(bench.Time(recordings[i]));
    }
  }
  for (size_t i = 0; i < finalists.size(); ++i) {
    std::ranges::sort(samples[i]);
    finalists[i].microseconds = samples[i][kFinalRounds / 2];
  }
  SortByTime(finalists);
}

[[noreturn]] void ThrowNoEngine(const Policy& policy, const std::vector<std::string>& refusals) {
  std::string message = Concat("no engine can run it with engine=\"", policy.engine, "\" in ",
                               policy.workspace_bytes, " bytes of workspace.");
  if (refusals.empty()) message += " explain() lists the engines that exist for it.";
  for (const std::string& refusal : refusals) message += Concat("\n  ", refusal);
  throw Failure(message);
}

std::optional<TestBench> MakeBench(const Request& request, const Candidates& candidates,
                                   Device& device, const Allocate& allocate) {
  int64_t workspace_bytes = 0;
  for (const auto& engine : candidates.engines) {
    workspace_bytes = std::max(workspace_bytes, engine->workspace_bytes());
  }
  auto bench = TestBench::Make(request, workspace_bytes, device, allocate);
  static std::atomic_flag warned;
  if (!bench) {
    WarnOnce(warned,
             Concat("too little free GPU memory to check and time the engines for the ",
                    Describe(request.problem),
                    ". Here and wherever else that happens, the first of them runs untried."));
  }
  return bench;
}

}  // namespace

std::unique_ptr<Plan> Tune(const Request& request, std::span<const Request> upcoming,
                           Device& device, const Allocate& allocate) {
  Log("tuning the ", Describe(request.problem));
  Candidates candidates = FindCandidates(request, upcoming, {}, device);
  for (const std::string& refusal : candidates.refusals) Log("  left out ", refusal);
  if (candidates.engines.empty()) ThrowNoEngine(request.policy, candidates.refusals);

  auto plan = std::make_unique<Plan>();
  if (const auto bench = MakeBench(request, candidates, device, allocate)) {
    std::vector<Contestant> contestants = FirstLook(request, candidates, *bench);
    if (contestants.empty()) ThrowNoEngine(request.policy, candidates.refusals);
    if (request.policy.autotune) {
      RunFinal(contestants, *bench);
      for (const auto& [engine, microseconds] : contestants) {
        plan->trials.push_back({engine->name(), engine->workspace_bytes(), microseconds});
      }
    }
    plan->origin = Plan::Origin::kTried;
    plan->engine = std::move(contestants.front().engine);
  } else {
    plan->origin = Plan::Origin::kUntried;
    plan->engine = std::move(candidates.engines.front());
  }
  plan->refusals = std::move(candidates.refusals);
  return plan;
}

}  // namespace jcc
