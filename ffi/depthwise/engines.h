// Our own depthwise kernels as engines.
#pragma once

#include <span>

#include "depthwise/compilation.h"
#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc::depthwise {

// If the compiler has failed, warns once and says why among the refusals.
Candidates LoadEngines(const Request& request, std::span<const Binary> binaries,
                       const Device& device);

}  // namespace jcc::depthwise
