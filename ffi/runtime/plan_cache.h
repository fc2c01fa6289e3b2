// Plans by device and request, so that each is tuned once however many programs use it.
#pragma once

#include <memory>

#include "runtime/device.h"
#include "runtime/plan.h"
#include "runtime/request.h"

namespace jcc {

size_t CountPlans();

struct Progress {
  int64_t tuned;    // By this process so far.
  int64_t waiting;  // While a request is being tuned, it and those that follow. Otherwise none.
};
Progress TuningProgress();

// Returns null if the request has not been tuned on this device, or its plan has been evicted.
std::shared_ptr<const Plan> FindPlan(int ordinal, const Request& request);

// Begins to compile what the request would need on this device, while XLA compiles the program.
void Anticipate(int ordinal, const Request& request);

// A plan stays in the cache for as long as anyone holds it.
std::shared_ptr<const Plan> FindOrTunePlan(int ordinal, const Request& request, CUstream stream,
                                           const Allocate& allocate);

}  // namespace jcc
