// A float32 result of 16-bit operands, by way of float32 copies of them in the workspace.
#pragma once

#include <functional>

#include "conv/query.h"

namespace jcc::cudnn {

// `find` gives the engines for the float32 problem. Their names gain "+wide".
Candidates OnWideOperands(const Query& query, const std::function<Candidates(const Query&)>& find);

}  // namespace jcc::cudnn
