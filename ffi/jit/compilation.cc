#include "jit/compilation.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <semaphore>
#include <thread>
#include <tuple>

#include "jit/families.h"

namespace jcc::jit {
namespace {

// Two layers' passes. More would add to the work that is lost on a program that never runs.
constexpr size_t kRequestsAtOnce = 6;
constexpr size_t kRequestsKept = 4 * kRequestsAtOnce;

std::string CompileOnAFreeCore(const Problem& problem, const Recipe& recipe,
                               int compute_capability) {
  static std::counting_semaphore<> cores(std::max(std::thread::hardware_concurrency(), 1u));
  cores.acquire();
  const std::unique_ptr<decltype(cores), decltype([](auto* held) { held->release(); })> core(
      &cores);
  return cuda::Compile(MainFile(problem, recipe), Sources(problem, recipe), compute_capability);
}

std::vector<Binary> CompileAll(const Request& request, int compute_capability,
                               int multiprocessors) {
  const auto& [problem, policy] = request;
  const std::vector<Recipe> proposed = ProposeRecipes(problem, multiprocessors);
  std::vector<Binary> binaries;
  for (const Recipe& recipe : proposed) {
    const bool wanted =
        policy.Admits("kernel", recipe.name) && (policy.autotune || binaries.empty());
    if (wanted || (&recipe == &proposed.back() && !binaries.empty())) {
      binaries.push_back({recipe, std::async(std::launch::async, CompileOnAFreeCore, problem,
                                             recipe, compute_capability)});
    }
  }
  for (const Binary& binary : binaries) binary.image.wait();
  return binaries;
}

// The latest requests' kernels, which GPUs of one model share.
class Recent {
 public:
  using Binaries = std::shared_future<std::vector<Binary>>;

  // And whether they were started by this call.
  std::pair<Binaries, bool> FindOrStart(const Request& request, const Device& device) {
    const Key key(request, device.compute_capability, device.multiprocessors);
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) return {found->second, false};
    if (entries_.size() == kRequestsKept) entries_.pop_front();
    entries_.emplace_back(key, std::async(std::launch::async, CompileAll, request,
                                          device.compute_capability, device.multiprocessors));
    return {entries_.back().second, true};
  }

 private:
  using Key = std::tuple<Request, int, int>;
  using Entry = std::pair<Key, Binaries>;

  std::mutex mutex_;
  std::deque<Entry> entries_;
};

}  // namespace

Compilation::Compilation(const Request& request, std::span<const Request> upcoming,
                         const Device& device) {
  static Recent& recent = *new Recent;
  const auto [own, is_new] = recent.FindOrStart(request, device);
  started_.push_back(own);
  if (!is_new) return;
  for (const Request& next : upcoming) {
    if (started_.size() < kRequestsAtOnce && Covers(next.problem)) {
      started_.push_back(recent.FindOrStart(next, device).first);
    }
  }
}

Compilation::~Compilation() {
  for (const auto& binaries : started_) binaries.wait();
}

}  // namespace jcc::jit
