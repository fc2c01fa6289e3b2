// The separate epilogue as PTX, which the driver compiles, for when NVRTC is missing. It has the
// arguments of kernels/separate.cu, takes one element for each thread, and is accurate to 1e-6.
#pragma once

#include <string>

#include "fusion/epilogue.h"
#include "fusion/separate_reduction.h"

namespace jcc::fusion {

std::string StandByPtx(const Epilogue& epilogue, DType result);

// Likewise for a reduction, with its launch. A lone thread adds up each channel, in double.
std::pair<jit::Recipe, std::string> StandByReduction(const ReductionTarget& target);

}  // namespace jcc::fusion
