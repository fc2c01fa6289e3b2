// Lets a GPU pass for an older one, to try what such a GPU would run.
#pragma once

#include <optional>

namespace jcc::cuda {

// $JAX_CUDNN_CONV_CAPABILITY, such as 80 for "8.0". Throws InvalidArgument if it is none.
std::optional<int> PretendedCapability();

}  // namespace jcc::cuda
