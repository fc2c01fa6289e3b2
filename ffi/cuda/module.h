// Code loaded onto the current device.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "cuda/driver.h"

namespace jcc::cuda {

class Module {
 public:
  // `image` is machine code, or PTX for the driver to compile.
  explicit Module(const std::string& image) {
    CUmodule module;
    JCC_CUDA(ModuleLoadData, &module, image.c_str());
    module_.reset(module);
  }

  // Valid for as long as the module.
  CUfunction Function(const char* name) const {
    CUfunction function;
    JCC_CUDA(ModuleGetFunction, &function, module_.get(), name);
    return function;
  }

 private:
  Owner<CUmodule, &Driver::ModuleUnload> module_;
};

// The arguments must have exactly the types of the kernel's parameters.
template <typename... Arguments>
void Launch(CUfunction kernel, int64_t blocks, int threads, CUstream stream,
            Arguments... arguments) {
  void* pointers[] = {&arguments...};
  JCC_CUDA(LaunchKernel, kernel, blocks, 1, 1, threads, 1, 1, 0, stream, pointers, nullptr);
}

}  // namespace jcc::cuda
