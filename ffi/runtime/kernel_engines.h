// Our own kernels as engines.
#pragma once

#include <future>

#include "base/error.h"
#include "jit/recipe.h"
#include "runtime/device.h"
#include "runtime/engine.h"

namespace jcc {

struct Binary {
  jit::Recipe recipe;
  std::shared_future<std::string> image;  // Or the compiler's failure.
};
using Binaries = std::vector<Binary>;

// A small kernel that takes its sizes as arguments, so that a device compiles it once for all
// plans.
struct SharedKernel {
  // Code that is `stored` is not compiled again. The caller must hold the tuning lock. Throws
  // Failure.
  SharedKernel(const jit::Recipe& recipe, const std::string& function_name, const Code& stored,
               Device& device);

  void Save(Code& code) const { code[name] = module.image(); }

  const std::string name;
  const cuda::Module& module;
  const CUfunction function;
};

// Waits for the compiler. If it has failed, warns once and says why among the refusals.
Candidates LoadKernels(const Policy& policy, const Binaries& binaries, const Device& device);

}  // namespace jcc
