// A region that goes by cells, as an operation (operation.cc). recipes.cc chooses its schedules and
// prints it as CUDA source, and check.cc evaluates it on the host for the tuner's reference check.
#pragma once

#include <memory>
#include <vector>

#include "region/cells/task.h"
#include "runtime/operation.h"

namespace jcc::region::cells {

std::shared_ptr<const Operation> OperationOf(const Task& task);

// The most promising recipe comes first.
std::vector<jit::Recipe> Recipes(const Task& task);

// The workspace in bytes. It is enough on any GPU.
int64_t Workspace(const Task& task);

ReferenceCheck CheckOfStores(const Task& task);

// Its operands are the same at every position, so that the host can add up any number of those.
ReferenceCheck CheckOfSums(const Task& task);

}  // namespace jcc::region::cells
