// Plans in the tuning cache. Whatever goes wrong there costs a warning, and no more.
#pragma once

#include <memory>

#include "runtime/device.h"
#include "runtime/plan.h"
#include "runtime/request.h"

namespace jcc::disk {

bool HasPlan(const Request& request, const Gpu& gpu);

// Returns null if no stored plan works. Nothing is run or compiled.
std::unique_ptr<Plan> LoadPlan(const Request& request, Device& device);

// Leaves out a choice that was made for want of memory or of a compiler.
void StorePlan(const Request& request, const Device& device, const Plan& plan);

}  // namespace jcc::disk
