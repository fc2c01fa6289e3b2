// Lets cuDNN's engines compete on problems whose kernel has the layout that our own kernels want.
#pragma once

#include "conv/query.h"

namespace jcc::cudnn {

// Like FindEngines. Each engine also copies the kernel to or from its workspace, transposed. A
// float32 weight gradient is widened on the way, and so has been rounded to 16 bits after all.
Candidates FindEnginesForOutputsLast(const Query& query);

}  // namespace jcc::cudnn
