// The one interface behind which every way of running a pass sits.
#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace jcc {

// Device pointers. The pass decides which tensor is written.
struct Buffers {
  std::array<void*, 5> tensors;  // By `Tensor`; null where the problem has none such.
  void* workspace;

  bool AreAligned(int64_t bytes) const {
    return std::ranges::all_of(
        tensors, [&](void* tensor) { return reinterpret_cast<uintptr_t>(tensor) % bytes == 0; });
  }
  bool operator==(const Buffers&) const = default;
};

// Compiled code by name, as the tuning cache keeps it.
using Code = std::map<std::string, std::string>;

class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::string name() const = 0;
  virtual int64_t workspace_bytes() const = 0;

  // Only enqueues work, so that a CUDA graph can capture it. Safe to call from several threads.
  virtual void Launch(CUstream stream, const Buffers& buffers) const = 0;

  // Adds what would spare another process the compiling of this engine.
  virtual void Save(Code& code) const = 0;
};

// What a family of engines offers for one request.
struct Candidates {
  std::vector<std::unique_ptr<Engine>> engines;  // Ready to launch, the most promising first.
  std::vector<std::string> refusals;             // Why others are not among them.
};

}  // namespace jcc
