// The files of a specialised kernel.
#pragma once

#include <string>
#include <vector>

#include "cuda/nvrtc.h"
#include "depthwise/specialise.h"

namespace jcc::depthwise {

// The files in kernels/, which the build embeds, and specialisation.h.
inline std::vector<cuda::SourceFile> Sources(const Problem& problem, const Schedule& schedule) {
  return {
      {"specialisation.h", Specialisation(problem, schedule)},
#include "kernel_sources.inc"
  };
}

inline std::string MainFile(Pass pass) { return pass == Pass::kWgrad ? "wgrad.cu" : "gather.cu"; }

}  // namespace jcc::depthwise
