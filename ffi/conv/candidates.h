// Gathers every engine that can run a pass: our kernels, and cuDNN's in their several forms.
#pragma once

#include "conv/query.h"
#include "fusion/separate.h"
#include "runtime/kernel_engines.h"

namespace jcc {

Candidates FindCandidates(Query query, const Binaries& binaries);

fusion::Target TargetOf(const Problem& problem);

}  // namespace jcc
