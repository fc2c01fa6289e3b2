// Chooses the engine for a request, or rebuilds a choice that was made before.
#pragma once

#include <memory>
#include <span>

#include "runtime/device.h"
#include "runtime/disk/entry.h"
#include "runtime/plan.h"
#include "runtime/request.h"

namespace jcc {

// The caller must hold the tuning lock.
std::unique_ptr<Plan> Tune(const Request& request, std::span<const Request> upcoming,
                           Device& device, const Allocate& allocate);

// The plan as a record that belongs to no device. The entry's key is left empty.
disk::Entry RecordOf(const Plan& plan);

// The caller must hold the tuning lock. It neither times nor compiles. Throws Failure.
std::unique_ptr<Plan> Rebuild(Request request, disk::Entry record, Plan::Origin origin,
                              Device& device);

}  // namespace jcc
