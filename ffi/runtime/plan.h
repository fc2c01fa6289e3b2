// The engine that runs a request on one device, and how it came to be chosen.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "runtime/engine.h"

namespace jcc {

struct Trial {
  std::string engine;
  int64_t workspace_bytes;
  double microseconds;
};

struct Plan {
  // A provisional plan was chosen while memory or the compiler was missing, and so is not stored.
  enum class Origin { kTried, kProvisional, kStored };

  std::unique_ptr<const Engine> engine;
  Origin origin;
  std::vector<Trial> trials;  // Fastest first; empty if nothing was timed.
  std::vector<Refusal> refusals;
  // Calls of the execute stage. Replays of a CUDA graph do not pass through it.
  mutable std::atomic<int64_t> launches = 0;
};

}  // namespace jcc
