// Any pass in one launch, with float32 arithmetic instead of the tensor cores.
#pragma once

#include <vector>

#include "conv/candidates.h"
#include "conv/direct/kernels/schedule.h"
#include "conv/family.h"
#include "conv/problem.h"

namespace jcc::direct {

extern const Family kFamily;

// Takes cuDNN's place where that has no engine for the dtype, or none that passes the tuner's
// checks, whatever the layer's size. The problem has no sums.
Candidates FallbackEngine(const Query& query);
std::string FallbackName(const Problem& problem);

// Returns the most promising schedule first, and no two alike.
std::vector<Schedule> ProposeSchedules(const Problem& problem, int multiprocessors);

}  // namespace jcc::direct
