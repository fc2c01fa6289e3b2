#include "runtime/plan_cache.h"

#include <algorithm>
#include <atomic>

#include "base/idle_cache.h"
#include "base/single_flight.h"
#include "jit/compilation.h"
#include "runtime/compile_queue.h"
#include "runtime/compiling.h"
#include "runtime/disk/store.h"
#include "runtime/tuner.h"
#include "runtime/tuning_lock.h"

namespace jcc {
namespace {

// Plans that no executable holds are kept for a recompilation to find, at about 200 KiB each.
constexpr size_t kMaxIdlePlans = 512;

using Cache = IdleCache<std::string, Plan>;

// The cache is never destroyed, as destroying a cuDNN plan while the process exits can crash.
Cache& TheCache() {
  static Cache* cache = new Cache(kMaxIdlePlans);
  return *cache;
}

// XLA's collectives give up on a GPU that falls far behind the others, and replicas should round
// alike. So one GPU of each model tunes, while the others wait to take its choice.
SingleFlight<Plan>& TheSingleFlight() {
  static auto* single_flight = new SingleFlight<Plan>;
  return *single_flight;
}

std::atomic<int64_t> tunings_begun = 0, tunings_ended = 0;
std::atomic<int> tuning_ordinal = 0;

struct CountedTuning {
  explicit CountedTuning(int ordinal) {
    tuning_ordinal = ordinal;
    ++tunings_begun;
  }
  ~CountedTuning() { ++tunings_ended; }
};

std::shared_ptr<const Plan> LoadOrTune(const Request& request, Device& device,
                                       const Allocate& allocate) {
  if (auto stored = disk::LoadPlan(request, device)) return stored;
  const CountedTuning counted(device.ordinal);
  const std::vector<Request> upcoming = RequestsAfter(request, [&](const Request& next) {
    return !FindPlan(device.ordinal, next) && !disk::HasPlan(next, device);
  });
  std::shared_ptr<const Plan> plan = Tune(request, upcoming, device, allocate);
  disk::StorePlan(request, device, *plan);
  return plan;
}

std::shared_ptr<const Plan> Adopt(const Plan& twin, const Request& request, Device& device,
                                  const Allocate& allocate) {
  try {
    return Rebuild(request, RecordOf(twin), twin.origin, device);
  } catch (const Failure& failure) {
    Warn(Concat("GPU ", device.ordinal, " tunes by itself: ", failure.what()));
    return LoadOrTune(request, device, allocate);
  }
}

}  // namespace

size_t CountPlans() { return TheCache().size(); }

Progress TuningProgress() {
  const int64_t ended = tunings_ended, running = tunings_begun - ended;
  if (!running) return {ended, 0};
  const int64_t untuned =
      CountRequests([](const Request& request) { return !FindPlan(tuning_ordinal, request); });
  return {ended, std::max(untuned, running)};
}

std::shared_ptr<const Plan> FindPlan(int ordinal, const Request& request) {
  return TheCache().Find(ordinal, request.key);
}

void Anticipate(int ordinal, const Request& request) {
  if (FindPlan(ordinal, request)) return;
  try {
    CUdevice device;
    JCC_CUDA(DeviceGet, &device, ordinal);
    const Gpu gpu = Gpu::Describe(device);
    // The search for schedules takes milliseconds, which the lowering need not wait for.
    if (!disk::HasPlan(request, gpu)) jit::RunSoon([=] { StartKernelsEarly(request, gpu); });
  } catch (const Failure& failure) {
    // The program may be meant for another machine. If it runs here, the tuner reports this.
    Log("cannot compile ahead: ", failure.what());
  }
}

std::shared_ptr<const Plan> FindOrTunePlan(int ordinal, const Request& request, CUstream stream,
                                           const Allocate& allocate) {
  if (auto plan = FindPlan(ordinal, request)) return plan;
  const cuda::ScopedContext context(stream);
  Device& device = Device::Get(ordinal);
  auto under_lock = [&](auto make) {
    const TuningLock lock(device);
    if (auto plan = FindPlan(ordinal, request)) return plan;  // Another thread got there first.
    // Queued work would spoil the timing, and may use a plan that is evicted here.
    JCC_CUDA(StreamSynchronize, stream);
    std::shared_ptr<const Plan> plan = make();
    TheCache().Insert(ordinal, request.key, plan);
    return plan;
  };
  const InterruptionWatch watch(cuda::CountDevices());
  return TheSingleFlight().Obtain(
      Concat(request.key, "; ", device.Model()),
      [&] { return under_lock([&] { return LoadOrTune(request, device, allocate); }); },
      [&](const Plan& twin) {
        return under_lock([&] { return Adopt(twin, request, device, allocate); });
      },
      [&] { watch.Check(); });
}

}  // namespace jcc
