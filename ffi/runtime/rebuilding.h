// A plan as a record that belongs to no device, and back.
#pragma once

#include <memory>

#include "runtime/device.h"
#include "runtime/disk/entry.h"
#include "runtime/plan.h"
#include "runtime/request.h"

namespace jcc {

// The entry's key is left empty.
disk::Entry RecordOf(const Plan& plan);

// The caller must hold the tuning lock. It neither times nor compiles. Throws Failure.
std::unique_ptr<Plan> Rebuild(Request request, disk::Entry record, Plan::Origin origin,
                              Device& device);

}  // namespace jcc
