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
  explicit Module(std::string image) : image_(std::move(image)) {
    CUmodule module;
    JCC_CUDA(ModuleLoadData, &module, image_.c_str());
    module_.reset(module);
  }

  const std::string& image() const { return image_; }

  // The function is valid for as long as the module. `shared_bytes` is its dynamic shared memory.
  CUfunction Function(const std::string& name, int shared_bytes = 0) const {
    CUfunction function;
    JCC_CUDA(ModuleGetFunction, &function, module_.get(), name.c_str());
    if (shared_bytes > 0) {
      JCC_CUDA(FuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               shared_bytes);
    }
    return function;
  }

 private:
  const std::string image_;
  Owner<CUmodule, &Driver::ModuleUnload> module_;
};

struct Grid {
  int64_t blocks;
  int threads;
  int shared_bytes = 0;
};

// The arguments must have exactly the types of the kernel's parameters.
template <typename... Arguments>
void Launch(CUfunction kernel, const Grid& grid, CUstream stream, Arguments... arguments) {
  void* pointers[] = {&arguments...};
  JCC_CUDA(LaunchKernel, kernel, grid.blocks, 1, 1, grid.threads, 1, 1, grid.shared_bytes, stream,
           pointers, nullptr);
}

}  // namespace jcc::cuda
