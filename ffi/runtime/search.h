// Which engines the tuner tries, for how long, and how it ranks them. It knows no GPU.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/engine.h"

namespace jcc {

// Runs the engines, which go by their place in the list.
class Runner {
 public:
  virtual ~Runner() = default;

  struct Checked {
    double microseconds;  // Of a first launch, which only tells the slow apart.
    std::optional<std::string> fault;
  };
  virtual Checked Check(size_t engine) = 0;

  // The share of a long sum that the engine loses, beyond the result's own rounding.
  virtual double Drift(size_t engine) = 0;

  // Microseconds for one of so many launches in a row.
  virtual double Time(size_t engine, int launches) = 0;

  // The seconds since the tuning began.
  virtual double Seconds() = 0;
};

struct Timing {
  size_t engine;
  double microseconds;
};

struct Ranking {
  std::vector<Timing> timings;  // The fastest first. Empty if none works.
  std::vector<Refusal> refusals;
};

// `names` are in the order of promise. Unless `timed`, the first that works wins.
Ranking Search(std::span<const std::string> names, bool timed, Runner& runner);

}  // namespace jcc
