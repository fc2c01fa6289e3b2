// Compiles the kernels of several requests at once, on all cores.
#pragma once

#include <future>
#include <span>
#include <string>
#include <vector>

#include "device.h"
#include "jit/recipe.h"
#include "request.h"

namespace jcc::jit {

struct Binary {
  Recipe recipe;
  std::shared_future<std::string> image;  // Or the compiler's failure.
};

// Runs while the caller does other things. One pass has too few kernels to keep many cores busy, so
// those of some `upcoming` requests are compiled with it, and kept until their turn.
class Compilation {
 public:
  Compilation(const Request& request, std::span<const Request> upcoming, const Device& device);
  Compilation(const Compilation&) = delete;
  Compilation& operator=(const Compilation&) = delete;
  // Waits for the upcoming ones too: the process could exit next, with threads in the compiler.
  ~Compilation();

  // The request's own kernels, in the order of ProposeRecipes.
  const std::vector<Binary>& Wait() const { return started_.front().get(); }

 private:
  std::vector<std::shared_future<std::vector<Binary>>> started_;  // The request's own come first.
};

}  // namespace jcc::jit
