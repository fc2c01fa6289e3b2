// A region that goes by cells, as an operation.
#pragma once

#include <memory>

#include "region/cells/task.h"
#include "runtime/operation.h"

namespace jcc::region::cells {

std::shared_ptr<const Operation> OperationOf(const Task& task);

}  // namespace jcc::region::cells
