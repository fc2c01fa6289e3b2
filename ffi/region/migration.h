// Translates the calls of exported programs that are older than regions. Those have a fixed record
// instead: a bias, a residual, a named activation and a norm's sums. These throw InvalidArgument.
#pragma once

#include "region/region.h"

namespace jcc::region {

// Reads versions 4 to 6 of a convolution's call.
Region MigrateEpilogue(const Attributes& attributes, DType result);

// Reads versions 1 and 2 of the call without a pass.
Region MigrateNormSums(const Attributes& attributes, DType values);

}  // namespace jcc::region
