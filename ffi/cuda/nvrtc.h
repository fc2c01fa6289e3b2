// Compiles CUDA C++ with the NVRTC that JAX's CUDA packages bring. It needs no GPU.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace jcc::cuda {

struct SourceFile {
  std::string name, text;
};

// Whether CUDA 13 can make code for the GPU, and the driver, if there is one, can load that.
bool SuitsCuda13(std::optional<int> driver_version, int capability);

// NVRTC labels PTX with its own version, and an older driver refuses that unread, with error 222.
// Our kernels need nothing so new, so this lowers the label to the newest that the driver knows.
std::string LabelPtxFor(int driver_version, std::string ptx);

// The loader's reason if there is no NVRTC for such a GPU.
std::optional<std::string> WhyNoCompiler(int capability);

// Machine code for `main`, or PTX if the GPU is newer than NVRTC. `is_specific` allows instructions
// that later GPUs lack. `#include` finds the other files by name. Throws the loader's reason or the
// compiler's log.
std::string Compile(const std::string& main, const std::vector<SourceFile>& files, int capability,
                    bool is_specific);

}  // namespace jcc::cuda
