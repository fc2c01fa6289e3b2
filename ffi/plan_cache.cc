#include "plan_cache.h"

#include <algorithm>
#include <map>
#include <mutex>

#include "backlog.h"
#include "counters.h"
#include "disk/store.h"
#include "tuner.h"

namespace jcc {
namespace {

// Plans that no executable holds are kept for a recompilation to find, at about 200 KiB each.
constexpr size_t kMaxIdlePlans = 512;

class Cache {
 public:
  std::shared_ptr<const Plan> Find(int ordinal, const Request& request) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find({ordinal, request});
    if (found == entries_.end()) return nullptr;
    found->second.last_use = ++clock_;
    return found->second.plan;
  }

  // Evicts among this device's plans only, because its context is the current one.
  void Insert(int ordinal, const Request& request, std::shared_ptr<const Plan> plan) {
    const std::lock_guard lock(mutex_);
    entries_.insert({{ordinal, request}, {std::move(plan), ++clock_}});
    ++counters::plans;
    std::vector<Entries::iterator> idle;
    for (auto it = entries_.begin(); it != entries_.end(); ++it) {
      if (it->first.first == ordinal && it->second.plan.use_count() == 1) idle.push_back(it);
    }
    if (idle.size() <= kMaxIdlePlans) return;
    std::ranges::sort(idle, std::greater{}, [](auto it) { return it->second.last_use; });
    for (size_t i = kMaxIdlePlans; i < idle.size(); ++i) entries_.erase(idle[i]);
    counters::plans -= idle.size() - kMaxIdlePlans;
  }

 private:
  struct Entry {
    std::shared_ptr<const Plan> plan;
    uint64_t last_use;
  };
  using Entries = std::map<std::pair<int, Request>, Entry>;

  std::mutex mutex_;
  Entries entries_;
  uint64_t clock_ = 0;
};

// Never destroyed: destroying a cuDNN plan while the process exits can crash.
Cache& TheCache() {
  static Cache* cache = new Cache;
  return *cache;
}

}  // namespace

std::shared_ptr<const Plan> FindPlan(int ordinal, const Request& request) {
  return TheCache().Find(ordinal, request);
}

std::shared_ptr<const Plan> FindOrTunePlan(int ordinal, const Request& request, CUstream stream,
                                           const Allocate& allocate) {
  if (auto plan = FindPlan(ordinal, request)) return plan;
  const cuda::ScopedContext context(stream);
  Device& device = Device::Get(ordinal);
  const std::lock_guard lock(device.tuning);
  if (auto plan = FindPlan(ordinal, request)) return plan;  // Another thread got there first.
  // Queued work would spoil the timing, and may use a plan that is evicted here.
  JCC_CUDA(StreamSynchronize, stream);
  std::shared_ptr<const Plan> plan = disk::LoadPlan(request, device);
  if (!plan) {
    const std::vector<Request> upcoming = RequestsAfter(request, [&](const Request& next) {
      return !FindPlan(ordinal, next) && !disk::HasPlan(next, device);
    });
    plan = Tune(request, upcoming, device, allocate);
    disk::StorePlan(request, device, *plan);
  }
  TheCache().Insert(ordinal, request, plan);
  return plan;
}

}  // namespace jcc
