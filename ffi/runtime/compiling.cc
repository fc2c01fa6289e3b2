#include "runtime/compiling.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "jit/compilation.h"

namespace jcc {
namespace {

// Each holds up to a megabyte of machine code. A ResNet-50's training step has 75.
constexpr size_t kRequestsKept = 24, kEarlyRequestsKept = 256;

using Key = std::pair<std::string, std::string>;

struct Entry {
  explicit Entry(Key of) : key(std::move(of)) {}

  const Key key;
  jit::HeadStart head_start;
  Binaries binaries;
};

// The kernels whose compiling has begun. This is never destroyed, because a thread may be tuning
// while the process exits.
struct Started {
  std::mutex mutex;
  std::list<Entry> early, recent;  // The oldest first.
};
Started& TheStarted() {
  static Started* started = new Started;
  return *started;
}

Key KeyOf(const Request& request, const Gpu& gpu) { return {request.key, gpu.Model()}; }

std::future<std::string> Ready(const std::string& image) {
  return std::async(std::launch::deferred, [image] { return image; });
}

Binaries Start(const Request& request, const Code& stored, const Gpu& gpu,
               const jit::HeadStart* head_start = nullptr) {
  Binaries binaries;
  for (const jit::Recipe& recipe : WantedRecipes(request, gpu)) {
    const auto found = stored.find(recipe.name);
    binaries.push_back({recipe, found == stored.end()
                                    ? jit::CompileLater(recipe, gpu.compute_capability, head_start)
                                    : Ready(found->second)});
  }
  return binaries;
}

// Adds the request to `early`, unless it has no kernels.
void Add(std::list<Entry>& early, const Request& request, const Gpu& gpu) {
  std::list<Entry> added;
  Entry& entry = added.emplace_back(KeyOf(request, gpu));
  entry.binaries = Start(request, {}, gpu, &entry.head_start);
  if (!entry.binaries.empty()) early.splice(early.end(), added);
}

}  // namespace

std::vector<jit::Recipe> WantedRecipes(const Request& request, const Gpu& gpu) {
  const Policy& policy = request.policy;
  std::vector<jit::Recipe> wanted;
  if (!policy.AdmitsSource("kernel")) return wanted;
  for (jit::Recipe& recipe : request.operation->Recipes(gpu, policy)) {
    const bool runs = recipe.architecture.Suits(gpu.compute_capability) &&
                      recipe.launches.front().grid.shared_bytes <= gpu.shared_bytes &&
                      recipe.fixed_bytes <= policy.workspace_bytes;
    if (!runs || !policy.Admits("kernel", recipe.name)) continue;
    wanted.push_back(std::move(recipe));
    if (!policy.autotune) break;
  }
  return wanted;
}

Binaries StartKernels(const Request& request, const Code& stored, const Gpu& gpu) {
  if (!stored.empty()) return Start(request, stored, gpu);
  auto& [mutex, early, recent] = TheStarted();
  const std::lock_guard lock(mutex);
  auto find = [key = KeyOf(request, gpu)](std::list<Entry>& entries) {
    return std::ranges::find(entries, key, &Entry::key);
  };
  if (const auto found = find(recent); found != recent.end()) return found->binaries;
  if (find(early) == early.end()) Add(early, request, gpu);
  const auto found = find(early);
  if (found == early.end()) return {};
  found->head_start.Hurry();
  recent.splice(recent.end(), early, found);
  if (recent.size() > kRequestsKept) recent.pop_front();
  return found->binaries;
}

void StartKernelsEarly(const Request& request, const Gpu& gpu) {
  auto& [mutex, early, recent] = TheStarted();
  const std::lock_guard lock(mutex);
  const Key key = KeyOf(request, gpu);
  if (std::ranges::count(recent, key, &Entry::key) || std::ranges::count(early, key, &Entry::key))
    return;
  Add(early, request, gpu);
  if (early.size() > kEarlyRequestsKept) early.pop_front();
}

}  // namespace jcc
