#include "jit/recipe.h"

namespace jcc::jit {

const char* TypeName(DType dtype) {
  return dtype == DType::kF64 ? "double" : dtype == DType::kF32 ? "float" : Name(dtype);
}

std::vector<cuda::SourceFile> Files(const Recipe& recipe) {
  return {
      {"specialisation.h",
       "#pragma once\n#include \"jit/kernels/instructions.cuh\"\n" + recipe.specialisation},
#include "kernel_sources.inc"
  };
}

std::string Compile(const Recipe& recipe, int capability) {
  return cuda::Compile(recipe.main_file, Files(recipe), capability,
                       recipe.architecture.is_specific);
}

}  // namespace jcc::jit
