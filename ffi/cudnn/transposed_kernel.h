// Lets cuDNN's engines compete on problems whose kernel has the layout that our own kernels want.
#pragma once

#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc::cudnn {

// Like FindEngines. Each engine also copies the kernel to or from its workspace, transposed.
Candidates FindEnginesForOutputsLast(const Request& request, const Code& stored, Device& device);

}  // namespace jcc::cudnn
