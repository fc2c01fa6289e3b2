#include "runtime/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "runtime/engine.h"
#include "runtime/tuning_lock.h"

namespace jcc {
namespace {

// Screening every engine picks finalists, which are then timed in turns, so that a drifting
// clock speed treats them alike.
constexpr double kFinalistMargin = 1.25;
constexpr size_t kMaxFinalists = 6;
constexpr size_t kFinalRounds = 7, kLeastRounds = 3;
constexpr double kEnoughFinalSeconds = 0.01;  // Long kernels need no more than the least rounds.
// Short kernels are repeated to about this long, to stand out from the timer's own jitter.
constexpr double kSampleMicroseconds = 50;
constexpr int kMaxRepeats = 8;
constexpr double kMaxDrift = 1.0 / 256;

// cuDNN offers two dozen settings of a few engines for a depthwise layer, at up to a thousand times
// the best one's time, and lists its good engine after those. So a slow time rules out the other
// settings of that engine, and no more.
bool IsHopeless(double microseconds, double best) {
  return microseconds >= std::max(10 * best, 1000.0);
}

void SortByTime(std::span<Timing> timings) {
  std::ranges::stable_sort(timings, {}, &Timing::microseconds);
}

Ranking Screen(std::span<const std::string> names, bool timed, Runner& runner) {
  Ranking ranking;
  std::set<std::string> hopeless;
  double best = INFINITY;
  bool has_drifted = false;
  for (size_t i = 0; i < names.size(); ++i) {
    const bool is_late = runner.Seconds() > kScreeningSeconds;
    if (!ranking.timings.empty() && (!timed || is_late)) break;
    const std::string kind = KindOf(names[i]);
    if (hopeless.contains(kind)) continue;
    // Even past the deadline, our kernel is tried if all engines so far lose precision on long
    // sums.
    if (timed && is_late && has_drifted && !IsOurs(names[i])) continue;

    Log("  trying ", names[i]);
    auto [time, fault] = runner.Check(i);
    if (fault) {
      ranking.refusals.push_back({names[i], *fault});
      continue;
    }
    if (runner.Drift(i) > kMaxDrift) {
      ranking.refusals.push_back({names[i], "loses precision over so long a sum"});
      has_drifted = true;
      continue;
    }
    // The first launch also uploads code, and another process may have held the GPU up. So only a
    // time far too long for either settles it.
    constexpr double kMaxDelayMicroseconds = 20'000;
    if (timed && time < 2 * best + kMaxDelayMicroseconds) time = std::min(time, runner.Time(i, 1));
    Log("    ", time, " us");
    best = std::min(best, time);
    ranking.timings.push_back({i, time});
    if (IsHopeless(time, best)) hopeless.insert(kind);
  }
  SortByTime(ranking.timings);
  return ranking;
}

void RunFinal(std::span<Timing> timings, Runner& runner) {
  const double best = timings.front().microseconds;
  const size_t close = std::ranges::count_if(
      timings, [&](const Timing& c) { return c.microseconds <= kFinalistMargin * best; });
  const auto finalists = timings.first(std::min(close, kMaxFinalists));

  const int repeats = std::clamp<double>(kSampleMicroseconds / best + 1, 1, kMaxRepeats);
  // A sample takes two launches.
  const double round_seconds = 2e-6 * kFinalistMargin * best * finalists.size();
  std::vector<std::vector<double>> samples(finalists.size());
  const size_t rounds =
      std::clamp<double>(kEnoughFinalSeconds / round_seconds, kLeastRounds, kFinalRounds);
  while (samples[0].size() < rounds && runner.Seconds() + round_seconds < kFinalSeconds) {
    for (size_t i = 0; i < finalists.size(); ++i) {
      samples[i].push_back(runner.Time(finalists[i].engine, repeats));
    }
  }
  if (samples[0].empty()) return;
  for (size_t i = 0; i < finalists.size(); ++i) {
    std::ranges::sort(samples[i]);
    finalists[i].microseconds = samples[i][samples[i].size() / 2];
  }
  SortByTime(finalists);
}

}  // namespace

Ranking Search(std::span<const std::string> names, bool timed, Runner& runner) {
  Ranking ranking = Screen(names, timed, runner);
  if (timed && !ranking.timings.empty()) RunFinal(ranking.timings, runner);
  return ranking;
}

}  // namespace jcc
