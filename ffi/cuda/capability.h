// The environment variables that take capabilities away from a GPU.
#pragma once

#include <optional>

namespace jcc::cuda {

// $JAX_CUDNN_CONV_CAPABILITY, such as 80 for "8.0", lets a GPU pass for an older one, to try what
// that would run. Throws InvalidArgument if it is no capability.
std::optional<int> PretendedCapability();

// By NVIDIA_TF32_OVERRIDE=0, which cuDNN and cuBLAS obey whatever a program asks for.
bool IsTf32SwitchedOff();

}  // namespace jcc::cuda
