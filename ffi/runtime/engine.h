// The one interface behind which every way of running an operation sits.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace jcc {

constexpr size_t kSlots = 20;
constexpr size_t SecondPiece(size_t slot) { return kSlots + slot; }  // See pieces.h.
constexpr int64_t kTensorAlignment = 16, kWorkspaceAlignment = 256;

// Device pointers, aligned as the engine asks. A result overlaps no other tensor, unless its
// `TensorSpec` says that it may.
struct Buffers {
  std::array<void*, SecondPiece(kSlots)> tensors;  // Null where the operation has none.
  void* workspace;
};

// Compiled code by name, as the tuning cache keeps it.
using Code = std::map<std::string, std::string>;

inline bool IsOurs(std::string_view name) { return name.find("/kernel") != name.npos; }

// An engine's name without its settings: "fprop/eng7+fused" for "fprop/eng7_k2=1+fused". Our own
// kernels differ too much to be of one kind.
inline std::string KindOf(std::string_view name) {
  if (IsOurs(name)) return std::string(name);
  const size_t suffix = std::min(name.find('+'), name.size());
  return std::string(name.substr(0, std::min(name.find('_'), suffix))).append(name.substr(suffix));
}

class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::string name() const = 0;
  virtual int64_t workspace_bytes() const = 0;

  // Whether a tensor may start at any pixel of a larger one, and not only at kTensorAlignment.
  virtual bool starts_at_any_pixel() const { return false; }

  // Whether it can use a tensor's two pieces where they lie.
  virtual bool takes_pieces() const { return false; }

  // This is false if the engine leaves a part of the operation, such as an epilogue, to a further
  // pass over memory.
  virtual bool is_fused() const { return true; }

  // Only enqueues work, so that a CUDA graph can capture it. Safe to call from several threads.
  virtual void Launch(CUstream stream, const Buffers& buffers) const = 0;

  // Adds what would spare another process the compiling of this engine.
  virtual void Save(Code& code) const = 0;
};

struct Refusal {
  std::string engine;  // Empty if the reason holds for all of a library's engines.
  std::string reason;

  std::string text() const { return engine.empty() ? reason : engine + ": " + reason; }
};

struct Candidates {
  std::vector<std::unique_ptr<Engine>> engines;  // Ready to launch, the most promising first.
  std::vector<Refusal> refusals;                 // Why others are not among them.
  bool lacks_compiler = false;  // Whether better ones might be, had NVRTC built anything.
};

// An engine that adds steps before or after another.
class WrappedEngine : public Engine {
 public:
  explicit WrappedEngine(std::unique_ptr<Engine> inner) : inner_(std::move(inner)) {}

  std::string name() const override { return inner_->name(); }
  int64_t workspace_bytes() const override { return inner_->workspace_bytes(); }
  bool is_fused() const override { return inner_->is_fused(); }
  void Save(Code& code) const override { inner_->Save(code); }

 protected:
  const std::unique_ptr<Engine> inner_;
};

// Puts each engine into a `Wrapper`, which takes it and then the `arguments`.
template <typename Wrapper>
Candidates Wrap(Candidates found, const auto&... arguments) {
  for (auto& engine : found.engines) {
    engine = std::make_unique<Wrapper>(std::move(engine), arguments...);
  }
  return found;
}

// How an operation's engine is to be chosen.
struct Policy {
  bool autotune;
  bool deterministic;  // Rules out `autotune`, and atomics even in an engine that is named.
  std::string engine;  // "auto", the source "cudnn" or "kernel", or one engine's name.
  int64_t workspace_bytes;

  bool names_one_engine() const { return engine.find('/') != std::string::npos; }
  bool AdmitsSource(std::string_view source) const {
    if (!names_one_engine()) return engine == "auto" || engine == source;
    return IsOurs(engine) == (source == "kernel");
  }
  bool Admits(std::string_view source, std::string_view name) const {
    return names_one_engine() ? engine == name : AdmitsSource(source);
  }
};

}  // namespace jcc
