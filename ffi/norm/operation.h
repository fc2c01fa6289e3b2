// A norm's sums as an operation of their own. fusion/reduction.h says what they are.
#pragma once

#include <memory>

#include "runtime/attributes.h"
#include "runtime/operation.h"

namespace jcc {

// jax_cudnn_conv/_norm/handler.py writes the attributes. Throws InvalidArgument.
std::shared_ptr<const Operation> ReadNormSums(const Attributes& attributes);
int64_t NormSumsWorkspace(const Attributes& attributes);
jit::Recipe NormSumsRecipe(const Attributes& attributes, int multiprocessors);

}  // namespace jcc
