// Gives an engine that only convolves the request's epilogue, in a second kernel.
#pragma once

#include <vector>

#include "cuda/nvrtc.h"
#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc::epilogue {

inline constexpr char kMainFile[] = "epilogue/kernels/separate.cu";
std::vector<cuda::SourceFile> Sources(const Problem& problem);

// The engines keep their names.
Candidates WithSeparateEpilogue(const Problem& problem, Candidates plain, const Code& stored,
                                Device& device);

}  // namespace jcc::epilogue
