// cuDNN's execution plans as engines.
#pragma once

#include "conv/query.h"

namespace jcc::cudnn {

// The engines that keep the problem's numerics and fit its workspace, in the order of cuDNN's
// heuristics.
Candidates FindEngines(const Query& query);

}  // namespace jcc::cudnn
