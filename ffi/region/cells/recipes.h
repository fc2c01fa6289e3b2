// Chooses schedules for a region that goes by cells, and prints it as CUDA source.
#pragma once

#include <vector>

#include "jit/recipe.h"
#include "region/cells/task.h"

namespace jcc::region::cells {

// The most promising first.
std::vector<jit::Recipe> Recipes(const Task& task);

// In bytes. It is enough on any GPU.
int64_t Workspace(const Task& task);

}  // namespace jcc::region::cells
