#include "runtime/kernel_engines.h"

#include <atomic>

#include "jit/kernel.h"
#include "runtime/tuning_lock.h"

namespace jcc {
namespace {

class KernelEngine : public Engine {
 public:
  KernelEngine(const Binary& binary, const Policy& policy, const Device& device)
      : kernel_(binary.recipe, binary.image.get(), device.multiprocessors, policy.workspace_bytes) {
  }

  std::string name() const override { return kernel_.recipe().name; }
  int64_t workspace_bytes() const override { return kernel_.workspace_bytes(); }
  bool starts_at_any_pixel() const override { return kernel_.recipe().starts_at_any_pixel; }
  bool takes_pieces() const override { return kernel_.recipe().takes_pieces; }
  void Launch(CUstream stream, const Buffers& buffers) const override {
    kernel_.Launch(stream, buffers.tensors, buffers.workspace);
  }
  void Save(Code& code) const override { code[name()] = kernel_.image(); }

 private:
  const jit::Kernel kernel_;
};

// Waits for the compiler, and returns false if the time for compiling ran out first.
bool Await(const std::shared_future<std::string>& image, bool has_deadline) {
  while (image.wait_for(std::chrono::milliseconds(50)) == std::future_status::timeout) {
    if (TuningLock::Seconds() > kCompilingSeconds && has_deadline) return false;
  }
  return true;
}

// Warns only once, as the cause tends to hold for other kernels too.
void ReportFailure(const std::string& kernel, const Failure& failure) {
  static std::atomic_flag warned;
  WarnOnce(warned,
           Concat("cannot build our ", kernel, ", so slower engines may run: ", failure.what()));
}

const cuda::Module& FindOrLoad(const jit::Recipe& recipe, const Code& stored, Device& device) {
  auto& module = device.modules[recipe.specialisation];
  if (!module) {
    const auto found = stored.find(recipe.name);
    module = std::make_unique<cuda::Module>(
        found != stored.end() ? found->second : jit::Compile(recipe, device.compute_capability));
  }
  return *module;
}

}  // namespace

SharedKernel::SharedKernel(const jit::Recipe& recipe, const std::string& function_name,
                           const Code& stored, Device& device)
    : name(recipe.name),
      module(FindOrLoad(recipe, stored, device)),
      function(module.Function(function_name)) {}

Candidates LoadKernels(const Policy& policy, const Binaries& binaries, const Device& device) {
  Candidates found;
  for (const Binary& binary : binaries) {
    const jit::Recipe& recipe = binary.recipe;
    if (!Await(binary.image, !found.engines.empty())) {
      Log("  no time to compile ", recipe.name);
      continue;
    }
    try {
      found.engines.push_back(std::make_unique<KernelEngine>(binary, policy, device));
    } catch (const Failure& failure) {
      found.refusals.push_back({recipe.name, failure.what()});
      ReportFailure(Concat(recipe.family, " kernel ", recipe.name), failure);
    }
  }
  found.lacks_compiler = found.engines.empty() && !binaries.empty();
  return found;
}

}  // namespace jcc
