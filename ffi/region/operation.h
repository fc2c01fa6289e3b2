// A region without a pass, as an operation.
#pragma once

#include <memory>

#include "region/separate.h"
#include "runtime/attributes.h"
#include "runtime/operation.h"

namespace jcc::region {

// jax_cudnn_conv/_region/select.py writes the attributes. These throw InvalidArgument.
Separate ReadSeparate(const Attributes& attributes);
std::shared_ptr<const Operation> ReadOperation(const Attributes& attributes);
// The workspace in bytes, which is enough on any GPU.
int64_t ReadWorkspace(const Attributes& attributes);

}  // namespace jcc::region
