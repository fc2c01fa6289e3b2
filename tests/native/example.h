// A small operation that is no convolution: of a float32 matrix, a copy and the sums of its rows.
// Only the tests register it, to show that the runtime serves any operation and any recipe.
#pragma once

#include <memory>

#include "runtime/attributes.h"
#include "runtime/operation.h"

namespace jcc {

std::shared_ptr<const Operation> ReadExample(const Attributes& attributes);

}  // namespace jcc
