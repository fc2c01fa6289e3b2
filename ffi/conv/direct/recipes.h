// Any pass in one launch, with float32 arithmetic instead of the tensor cores.
#pragma once

#include "conv/family.h"
#include "conv/query.h"

namespace jcc::direct {

extern const Family kFamily;

// Takes cuDNN's place where that has no engine for the dtype, or none that passes the tuner's
// checks, whatever the layer's size. The problem has no reduction.
Candidates FallbackEngine(const Query& query);
std::string FallbackName(const Problem& problem);

}  // namespace jcc::direct
