#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>

#include "base/idle_cache.h"
#include "base/single_flight.h"
#include "python/conversions.h"
#include "runtime/device.h"
#include "runtime/search.h"
#include "tests/native/hooks.h"

namespace jcc {
namespace {

class PythonRunner : public Runner {
 public:
  explicit PythonRunner(nb::object runner) : runner_(std::move(runner)) {}

  Checked Check(size_t engine) override {
    const auto [time, fault] = Call<std::pair<double, std::optional<std::string>>>("check", engine);
    return {time, fault};
  }
  double Drift(size_t engine) override { return Call<double>("drift", engine); }
  double Time(size_t engine, int count) override { return Call<double>("time", engine, count); }
  double Seconds() override { return Call<double>("seconds"); }

 private:
  template <typename Result>
  Result Call(const char* method, auto... arguments) {
    return nb::cast<Result>(runner_.attr(method)(arguments...));
  }

  const nb::object runner_;
};

nb::tuple SearchWith(const std::vector<std::string>& names, bool timed, nb::object stand_in) {
  PythonRunner runner(std::move(stand_in));
  const Ranking ranking = Search(names, timed, runner);
  nb::list ranked;
  for (const auto& [i, time] : ranking.timings) ranked.append(nb::make_tuple(names[i], time));
  return nb::make_tuple(ranked, Texts(ranking.refusals));
}

// Each step is a verb, a device and a key. As in the handler, whoever "uses" a plan makes it if it
// is missing, and holds it until a "drop". Returns whether each step found its plan.
std::vector<bool> ReplayOnPlanCache(size_t max_idle, const nb::list& steps) {
  IdleCache<std::string, int> cache(max_idle);
  std::map<std::pair<int, std::string>, std::shared_ptr<const int>> held;
  std::vector<bool> found;
  for (const nb::handle step : steps) {
    const auto verb = nb::cast<std::string>(step[0]), key = nb::cast<std::string>(step[2]);
    const int device = nb::cast<int>(step[1]);
    auto plan = verb == "drop" ? held.at({device, key}) : cache.Find(device, key);
    found.push_back(plan != nullptr);
    if (verb == "drop") held.erase({device, key});
    if (verb != "use") continue;
    if (!plan) cache.Insert(device, key, plan = std::make_shared<int>());
    held[{device, key}] = plan;
  }
  return found;
}

// Obtains a value as the handler does a plan, with text in the place of plans. They are all held
// for good.
std::string Obtain(const std::string& key, const nb::callable& compute,
                   const nb::callable& follow) {
  static SingleFlight<std::string> single_flight;
  static std::vector<SingleFlight<std::string>::Held> held;
  auto call = [](const nb::callable& function, const auto&... arguments) {
    const nb::gil_scoped_acquire acquire;
    return held.emplace_back(
        std::make_shared<std::string>(nb::cast<std::string>(function(arguments...))));
  };
  const nb::gil_scoped_release release;
  return *single_flight.Obtain(
      key, [&] { return call(compute); },
      [&](const std::string& known) { return call(follow, known); }, [] {});
}

// From now on, and for us alone, the driver behaves as if the machine lacked that.
void PretendToLack(const std::string& what) {
  auto& driver = const_cast<cuda::Driver&>(cuda::Api());
  if (what == "memory pools") {
    driver.MemAllocAsync = [](CUdeviceptr*, size_t, CUstream) { return CUDA_ERROR_NOT_SUPPORTED; };
  } else if (what == "GPU memory") {
    driver.MemAllocAsync = [](CUdeviceptr*, size_t, CUstream) { return CUDA_ERROR_OUT_OF_MEMORY; };
  } else if (what == "XLA's memory") {  // The device must have tuned something.
    Device::Get(0).last_refusal = std::chrono::steady_clock::now();
  } else {
    Require(what == "host memory", "no such lack can be pretended");
    driver.MemHostAlloc = [](void**, size_t, unsigned) { return CUDA_ERROR_OUT_OF_MEMORY; };
  }
}

}  // namespace

void DefineStandIns(nb::module_& m) {
  m.def("search", &SearchWith);
  m.def("pretend_to_lack", &PretendToLack);
  m.def("obtain", &Obtain);
  m.def("replay_on_plan_cache", &ReplayOnPlanCache);
}

}  // namespace jcc
