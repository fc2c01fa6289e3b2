// From a problem to the axes of a kernel's schedule.
#pragma once

#include <string>

#include "conv/problem.h"
#include "conv/tiling/kernels/axis.h"

namespace jcc {

// Axis i of three. A problem with fewer has axes of length one before its own.
Axis AxisOf(const Problem& problem, int i);

// As source code.
std::string Initializer(const Axis& axis);

}  // namespace jcc
