// cuDNN's execution plans as engines.
#pragma once

#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc::cudnn {

// The engines that keep the request's numerics and fit its workspace, in the order of cuDNN's
// heuristics.
Candidates FindEngines(const Request& request, Device& device);

}  // namespace jcc::cudnn
