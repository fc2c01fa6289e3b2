// Chooses the engine for a request.
#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "device.h"
#include "engine.h"
#include "request.h"
#include "test_bench.h"

namespace jcc {

struct Trial {
  std::string engine;
  int64_t workspace_bytes;
  double microseconds;
};

struct Plan {
  std::unique_ptr<const Engine> engine;
  std::vector<Trial> trials;  // Fastest first; empty if nothing was timed.
  std::vector<std::string> refusals;
  // Calls of the execute stage. Replays of a CUDA graph do not pass through it.
  mutable std::atomic<int64_t> launches = 0;
};

// The caller holds `device.tuning`. `stream` is XLA's, in whose order `allocate` hands out memory.
std::unique_ptr<Plan> Tune(const Request& request, std::span<const Request> upcoming,
                           Device& device, CUstream stream, const Allocate& allocate);

}  // namespace jcc
