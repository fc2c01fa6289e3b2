#include "runtime/disk/store.h"

#include "base/error.h"
#include "runtime/disk/directory.h"
#include "runtime/disk/entry.h"
#include "runtime/tuner.h"

namespace jcc::disk {
namespace {

std::string Key(const Request& request, const Gpu& gpu) {
  int driver;
  JCC_CUDA(DriverGetVersion, &driver);
  return JoinKey(request.key,
                 Concat(gpu.Model(), ", CUDA ", driver, request.operation->Libraries()));
}

}  // namespace

bool HasPlan(const Request& request, const Gpu& gpu) {
  const std::string& directory = request.cache_directory;
  std::error_code ignored;
  return !directory.empty() &&
         std::filesystem::exists(PathOf(directory, Key(request, gpu)), ignored);
}

std::unique_ptr<Plan> LoadPlan(const Request& request, Device& device) {
  const std::string& directory = request.cache_directory;
  if (directory.empty()) return nullptr;
  try {
    auto entry = Read(directory, Key(request, device));
    if (!entry) return nullptr;
    Touch(PathOf(directory, entry->key));
    return Rebuild(request, std::move(*entry), Plan::Origin::kStored, device);
  } catch (const Failure& failure) {
    static std::atomic_flag warned;
    WarnOnce(warned, Concat("tuning cache: ", failure.what(),
                            ". This layer, and any other like it, is tuned again."));
    return nullptr;
  }
}

void StorePlan(const Request& request, const Device& device, const Plan& plan) {
  const std::string& directory = request.cache_directory;
  if (directory.empty() || plan.origin != Plan::Origin::kTried) return;
  try {
    Entry entry = RecordOf(plan);
    entry.key = Key(request, device);
    Write(directory, entry);
    // Listing a full cache takes longer than writing to it, above all over a network.
    constexpr int kWritesPerPruning = 64;
    static std::atomic<uint32_t> writes = 0;
    if (writes++ % kWritesPerPruning == 0) Prune(directory);
  } catch (const Failure& failure) {
    static std::atomic_flag warned;
    WarnOnce(warned, Concat("tuning cache: ", failure.what(),
                            ". The next process will tune again. See the option cache_dir."));
  }
}

}  // namespace jcc::disk
