// Lists the direct kernels' schedules for a pass, and ranks them by a model of the GPU.
#pragma once

#include <vector>

#include "conv/direct/kernels/schedule.h"
#include "conv/problem.h"

namespace jcc::direct {

// The most promising first, and no two alike.
std::vector<Schedule> ProposeSchedules(const Problem& problem, int multiprocessors);

}  // namespace jcc::direct
