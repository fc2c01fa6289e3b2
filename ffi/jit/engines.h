// Our own kernels as engines.
#pragma once

#include <span>

#include "device.h"
#include "engine.h"
#include "jit/compilation.h"
#include "request.h"

namespace jcc::jit {

// If the compiler has failed, warns once and says why among the refusals.
Candidates LoadEngines(const Request& request, std::span<const Binary> binaries,
                       const Device& device);

}  // namespace jcc::jit
