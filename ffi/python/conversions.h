// Between Python's objects and ours.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "runtime/handler.h"
#include "runtime/plan_cache.h"

namespace jcc {

namespace nb = nanobind;

class PythonAttributes final : public Attributes {
 public:
  explicit PythonAttributes(const nb::dict& dict) : dict_(dict) {}

  bool Has(const char* name) const override { return dict_.contains(name); }
  int64_t Integer(const char* name) const override { return nb::cast<int64_t>(dict_[name]); }
  float Real(const char* name) const override { return nb::cast<float>(dict_[name]); }
  std::string String(const char* name) const override { return nb::cast<std::string>(dict_[name]); }
  Sizes Integers(const char* name) const override { return nb::cast<Sizes>(dict_[name]); }

 private:
  const nb::dict& dict_;
};

// A dict, from `"name"_a = value`.
nb::dict Record(auto&&... fields) {
  return nb::cast<nb::dict>(
      nb::handle(reinterpret_cast<PyObject*>(&PyDict_Type))(std::move(fields)...));
}

inline nb::list AsList(const std::vector<Trial>& trials) {
  nb::list list;
  for (const Trial& t : trials)
    list.append(nb::make_tuple(t.engine, t.microseconds, t.workspace_bytes));
  return list;
}

inline nb::list Texts(const std::vector<Refusal>& refusals) {
  nb::list list;
  for (const Refusal& refusal : refusals) list.append(refusal.text());
  return list;
}

inline std::string AsString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

// The handler's stages, as `jax.ffi.register_ffi_target` takes them.
inline nb::dict Stages(XLA_FFI_Handler* instantiate) {
  using namespace nb::literals;
  auto capsule = [](XLA_FFI_Handler* stage) { return nb::capsule(reinterpret_cast<void*>(stage)); };
  return Record("instantiate"_a = capsule(instantiate), "initialize"_a = capsule(Initialize),
                "execute"_a = capsule(Execute));
}

// None if the call has no plan on that device.
inline nb::object PlanReport(Reader read, int ordinal, const nb::dict& attributes) {
  using namespace nb::literals;
  const auto plan = FindPlan(ordinal, ReadRequest(read, PythonAttributes(attributes)));
  if (!plan) return nb::none();
  nb::list refusals;
  for (const auto& [engine, reason] : plan->refusals) {
    refusals.append(nb::make_tuple(engine, KindOf(engine), reason));
  }
  return Record("engine"_a = plan->engine->name(), "fused"_a = plan->engine->is_fused(),
                "trials"_a = AsList(plan->trials), "refusals"_a = refusals,
                "stored"_a = plan->origin == Plan::Origin::kStored,
                "launches"_a = plan->launches.load());
}

}  // namespace jcc
