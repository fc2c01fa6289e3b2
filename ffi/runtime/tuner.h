// Chooses the engine for a request.
#pragma once

#include <memory>
#include <span>

#include "runtime/device.h"
#include "runtime/plan.h"
#include "runtime/request.h"
#include "runtime/scratch.h"

namespace jcc {

// The caller must hold the tuning lock.
std::unique_ptr<Plan> Tune(const Request& request, std::span<const Request> upcoming,
                           Device& device, const Allocate& allocate);

}  // namespace jcc
