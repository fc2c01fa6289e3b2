#include "runtime/search.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/error.h"
#include "runtime/engine.h"
#include "runtime/tuning_lock.h"

namespace jcc {
namespace {

// A first look at every engine picks finalists, which are then timed in turns, so that a drifting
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

void SortByTime(std::span<Contestant> contestants) {
  std::ranges::stable_sort(contestants, {}, &Contestant::microseconds);
}

Ranking FirstLook(std::span<const std::string> names, bool timed, Referee& referee) {
  Ranking ranking;
  std::set<std::string> hopeless;
  double best = INFINITY;
  bool has_drifted = false;
  for (size_t i = 0; i < names.size(); ++i) {
    const bool is_late = referee.Seconds() > kFirstLookSeconds;
    if (!ranking.contestants.empty() && (!timed || is_late)) break;
    const std::string kind = KindOf(names[i]);
    if (hopeless.contains(kind)) continue;
    // Even past the deadline, our kernel is tried if all engines so far lose precision on long
    // sums.
    if (timed && is_late && has_drifted && !IsOurs(names[i])) continue;

    Log("  trying ", names[i]);
    auto [time, fault] = referee.Check(i);
    if (fault) {
      ranking.refusals.push_back({names[i], *fault});
      continue;
    }
    if (referee.Drift(i) > kMaxDrift) {
      ranking.refusals.push_back({names[i], "loses precision over so long a sum"});
      has_drifted = true;
      continue;
    }
    // The first launch also uploads code, and another process may have held the GPU up. So only a
    // time far too long for either settles it.
    constexpr double kMaxDelayMicroseconds = 20'000;
    if (timed && time < 2 * best + kMaxDelayMicroseconds) time = std::min(time, referee.Time(i, 1));
    Log("    ", time, " us");
    best = std::min(best, time);
    ranking.contestants.push_back({i, time});
    if (IsHopeless(time, best)) hopeless.insert(kind);
  }
  SortByTime(ranking.contestants);
  return ranking;
}

void RunFinal(std::span<Contestant> contestants, Referee& referee) {
  const double best = contestants.front().microseconds;
  const size_t close = std::ranges::count_if(
      contestants, [&](const Contestant& c) { return c.microseconds <= kFinalistMargin * best; });
  const auto finalists = contestants.first(std::min(close, kMaxFinalists));

  const int repeats = std::clamp<double>(kSampleMicroseconds / best + 1, 1, kMaxRepeats);
  // A sample takes two launches.
  const double round_seconds = 2e-6 * kFinalistMargin * best * finalists.size();
  std::vector<std::vector<double>> samples(finalists.size());
  const size_t rounds =
      std::clamp<double>(kEnoughFinalSeconds / round_seconds, kLeastRounds, kFinalRounds);
  while (samples[0].size() < rounds && referee.Seconds() + round_seconds < kFinalSeconds) {
    for (size_t i = 0; i < finalists.size(); ++i) {
      samples[i].push_back(referee.Time(finalists[i].engine, repeats));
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

Ranking Search(std::span<const std::string> names, bool timed, Referee& referee) {
  Ranking ranking = FirstLook(names, timed, referee);
  if (timed && !ranking.contestants.empty()) RunFinal(ranking.contestants, referee);
  return ranking;
}

}  // namespace jcc
