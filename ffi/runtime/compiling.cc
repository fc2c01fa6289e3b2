#include "runtime/compiling.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <utility>

#include "jit/compilation.h"

namespace jcc {
namespace {

// Each holds up to a megabyte of machine code. A ResNet-50's training step has 75.
constexpr size_t kTunedRequestsKept = 24, kWaitingRequestsKept = 256;
// A longer look-ahead would compile more in vain for a program that never runs.
constexpr size_t kRequestsAhead = 16, kKernelsAhead = 48;

using Key = std::pair<std::string, std::string>;

struct Entry {
  explicit Entry(Key of) : key(std::move(of)) {}

  const Key key;
  jit::HeadStart head_start;
  Binaries binaries;
};

using Entries = std::list<Entry>;  // The oldest first.

// The kernels whose compiling has begun. This is never destroyed, because a thread may be tuning
// while the process exits.
struct Started {
  std::mutex mutex;
  // A request moves on from one list to a later one: it was lowered, a tuner has seen it coming,
  // and its tuning has begun. Each list has its own limit, so that the programs of several threads
  // do not push each other's kernels out before they are used.
  Entries early, next, tuned;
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

// Returns the request's entry, or null if it has no kernels. The entry is added to `list`, which
// must be one of `Started`'s, unless it is there or in a later one. The caller holds the mutex.
const Entry* Advance(const Request& request, const Gpu& gpu, Entries& list, size_t limit) {
  auto& [mutex, early, next, tuned] = TheStarted();
  const Key key = KeyOf(request, gpu);
  Entries moved;
  bool is_far_enough = false;
  for (Entries* entries : {&early, &next, &tuned}) {
    is_far_enough |= entries == &list;
    const auto found = std::ranges::find(*entries, key, &Entry::key);
    if (found == entries->end()) continue;
    if (is_far_enough) return &*found;
    moved.splice(moved.end(), *entries, found);
  }
  if (moved.empty()) {
    Entry& entry = moved.emplace_back(key);
    entry.binaries = Start(request, {}, gpu, &entry.head_start);
    if (entry.binaries.empty()) return nullptr;
  }
  if (&list != &early) moved.front().head_start.Hurry();
  list.splice(list.end(), moved);
  if (list.size() > limit) list.pop_front();
  return &list.back();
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
  const std::lock_guard lock(TheStarted().mutex);
  const Entry* entry = Advance(request, gpu, TheStarted().tuned, kTunedRequestsKept);
  return entry ? entry->binaries : Binaries{};
}

void StartKernelsNext(std::span<const Request> upcoming, const Gpu& gpu) {
  const std::lock_guard lock(TheStarted().mutex);
  size_t requests = 0, kernels = 0;
  for (const Request& request : upcoming) {
    if (requests == kRequestsAhead || kernels >= kKernelsAhead) break;
    if (const Entry* entry = Advance(request, gpu, TheStarted().next, kWaitingRequestsKept)) {
      ++requests;
      kernels += entry->binaries.size();
    }
  }
}

void StartKernelsEarly(const Request& request, const Gpu& gpu) {
  const std::lock_guard lock(TheStarted().mutex);
  Advance(request, gpu, TheStarted().early, kWaitingRequestsKept);
}

}  // namespace jcc
