// What we keep for each GPU.
#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "cuda/driver.h"
#include "cuda/module.h"
#include "jit/recipe.h"

namespace jcc {

// Returns idle memory from XLA's pool that lasts until the handler's stage ends, or null.
using Allocate = std::function<void*(size_t bytes)>;

// The properties of a GPU, which the driver gives without a context.
struct Gpu : Target {
  static Gpu Describe(CUdevice device);

  const std::string name;
  const int real_capability = compute_capability;  // It is higher if the GPU poses as an older one.

  // GPUs with the same text share their kernels and plans.
  std::string Model() const;
};

struct Device : Gpu {
  // A device is made on first use, for which its context must be current. Never destroyed: CUDA may
  // already be gone when static destructors run.
  static Device& Get(int ordinal);

  const int ordinal;

  // A TuningLock holds it.
  std::mutex tuning{};
  // Capturing XLA's own stream would swallow what other threads enqueue on it.
  const cuda::Stream tuning_stream = cuda::MakeStream();
  // When XLA last had no scratch memory for the tuner.
  std::optional<std::chrono::steady_clock::time_point> last_refusal{};

  // Small kernels that many plans share, by their specialisation. The tuning lock guards them.
  std::map<std::string, std::unique_ptr<const cuda::Module>> modules{};
};

}  // namespace jcc
