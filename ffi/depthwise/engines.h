// Our own depthwise kernels as engines.
#pragma once

#include <future>
#include <string>
#include <vector>

#include "depthwise/kernels/schedule.h"
#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc::depthwise {

// Whether the kernels can run the problem.
bool Covers(const Problem& problem);

// Compiles a few tilings, each in a thread of its own, while the caller does other things.
class Compilation {
 public:
  Compilation(const Request& request, const Device& device);

  // Waits for the compiler. If it has failed, warns once and says why among the refusals.
  Candidates Finish();

 private:
  const Request& request_;
  const Device& device_;
  std::vector<Schedule> schedules_;
  std::vector<std::future<std::string>> images_;
};

}  // namespace jcc::depthwise
