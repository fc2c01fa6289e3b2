// Evaluates a region on the host a cell at a time, for the tuner's reference check.
#pragma once

#include "region/cells/task.h"
#include "runtime/reference_check.h"

namespace jcc::region::cells {

ReferenceCheck CheckOfStores(const Task& task);

// Its operands are the same at every position, so that the host can add up any number of those.
ReferenceCheck CheckOfSums(const Task& task);

}  // namespace jcc::region::cells
