// GPU memory for the length of one tuning.
#pragma once

#include <functional>
#include <memory>

#include "runtime/device.h"

namespace jcc {

// Returns idle memory from XLA's pool that lasts until the handler's stage ends, or null.
using Allocate = std::function<void*(size_t bytes)>;

// For use on the device's tuning stream, under the tuning lock. Null if there is none.
std::shared_ptr<void> BorrowScratch(size_t bytes, Device& device, const Allocate& from_xla);

}  // namespace jcc
