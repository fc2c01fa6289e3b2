// What we keep for each GPU.
#pragma once

#include <chrono>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "cuda/driver.h"
#include "cuda/module.h"
#include "cudnn/library.h"

namespace jcc {

struct Device {
  // Made on first use, for which the device's context must be current. Never destroyed: CUDA may
  // already be gone when static destructors run.
  static Device& Get(int ordinal);

  const int ordinal;
  const std::string name;
  const int compute_capability;  // 90 for an H100.
  const int multiprocessors;

  // Held while a plan is made, so that two tuners never time against each other.
  std::mutex tuning{};
  // Capturing XLA's own stream would swallow what other threads enqueue on it.
  const cuda::Stream tuning_stream = cuda::MakeStream();
  // When XLA last had no scratch memory for the tuner.
  std::optional<std::chrono::steady_clock::time_point> last_refusal{};

  // Two handles, so that slow planning does not hold up launches.
  cudnn::Handle planning_handle{};
  cudnn::Handle launch_handle{};

  // Loaded on first use, under `tuning`.
  std::shared_ptr<const cuda::Module> transpose{};
  std::map<std::string, std::unique_ptr<const cuda::Module>> epilogues{};  // By their text.
};

}  // namespace jcc
