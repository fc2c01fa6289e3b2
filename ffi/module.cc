// The Python module jax_cudnn_conv._native. Its types are in jax_cudnn_conv/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "attributes.h"
#include "cudnn/library.h"
#include "epilogue/separate.h"
#include "handler.h"
#include "jit/compilation.h"
#include "jit/families.h"
#include "plan_cache.h"
#include "spot_check.h"

namespace jcc {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

struct PythonAttributes {
  const nb::dict& dict;

  int64_t Integer(const char* name) const { return nb::cast<int64_t>(dict[name]); }
  float Real(const char* name) const { return nb::cast<float>(dict[name]); }
  std::string String(const char* name) const { return nb::cast<std::string>(dict[name]); }
  Sizes Integers(const char* name) const { return nb::cast<Sizes>(dict[name]); }
};

nb::dict Capsules(std::initializer_list<std::pair<const char*, void*>> pointers) {
  nb::dict capsules;
  for (auto [name, pointer] : pointers) capsules[name] = nb::capsule(pointer);
  return capsules;
}

nb::object PlanReport(int ordinal, const nb::dict& attributes) {
  const auto plan = FindPlan(ordinal, ReadRequest(PythonAttributes{attributes}));
  if (!plan) return nb::none();
  nb::list trials;
  for (const Trial& t : plan->trials) {
    trials.append(nb::make_tuple(t.engine, t.microseconds, t.workspace_bytes));
  }
  nb::dict report;
  report["engine"] = plan->engine->name();
  report["trials"] = trials;
  report["refusals"] = plan->refusals;
  report["launches"] = plan->launches.load();
  return report;
}

// Runs the tuner's check on a host function from the operands' patterns to the result's bytes.
bool PassesSpotCheck(const nb::dict& attributes, const nb::callable& compute) {
  const Problem p = ReadRequest(PythonAttributes{attributes}).problem;
  nb::list patterns;
  for (Tensor operand : p.operands()) {
    const std::vector<char> bytes = OperandPattern(operand, p.dtype);
    patterns.append(nb::bytes(bytes.data(), bytes.size()));
  }
  const auto result = nb::cast<nb::bytes>(compute(*patterns));
  if (std::cmp_not_equal(result.size(), p.bytes(p.result()))) {
    throw InvalidArgument("the result has the wrong size");
  }
  return std::ranges::all_of(ChooseSpots(p), [&](const Spot& spot) {
    return spot.Matches(ReadElement(result.c_str() + spot.index * ByteWidth(p.dtype), p.dtype));
  });
}

nb::dict AsDict(const std::vector<cuda::SourceFile>& sources) {
  nb::dict files;
  for (const auto& [name, text] : sources) files[name.c_str()] = text;
  return files;
}

// The recipes that would be tried, with their files.
nb::list KernelRecipes(const nb::dict& attributes, int multiprocessors) {
  const Problem p = ReadRequest(PythonAttributes{attributes}).problem;
  nb::list recipes;
  if (!jit::Covers(p)) return recipes;
  for (const jit::Recipe& recipe : jit::ProposeRecipes(p, multiprocessors)) {
    nb::dict entry;
    entry["name"] = recipe.name;
    entry["function"] = jit::Function(p, recipe);
    entry["main"] = jit::MainFile(p, recipe);
    entry["files"] = AsDict(jit::Sources(p, recipe));
    entry["threads"] = recipe.threads;
    entry["shared_bytes"] = recipe.shared_bytes;
    entry["columns"] = recipe.columns;
    entry["steps"] = recipe.steps;
    entry["loops"] = recipe.loops;
    entry["parts"] = recipe.parts;
    recipes.append(entry);
  }
  return recipes;
}

nb::bytes Compile(const std::string& main, const std::map<std::string, std::string>& files,
                  int compute_capability) {
  std::vector<cuda::SourceFile> sources;
  for (const auto& [name, text] : files) sources.push_back({name, text});
  const std::string image = [&] {
    const nb::gil_scoped_release release;
    return cuda::Compile(main, sources, compute_capability);
  }();
  return nb::bytes(image.data(), image.size());
}

}  // namespace

NB_MODULE(_native, m) {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&jit::StopCompiling));
  m.def("handler_stages", [] {
    const Handler handler = ConvolutionHandler();
    return Capsules({{"instantiate", reinterpret_cast<void*>(handler.instantiate)},
                     {"initialize", reinterpret_cast<void*>(handler.initialize)},
                     {"execute", reinterpret_cast<void*>(handler.execute)}});
  });
  m.def("handler_state_type", [] {
    const Handler handler = ConvolutionHandler();
    return Capsules({{"type_id", handler.state_id}, {"type_info", handler.state_info}});
  });
  m.def("plan_report", &PlanReport, "ordinal"_a, "attributes"_a);
  m.def("passes_spot_check", &PassesSpotCheck, "attributes"_a, "compute"_a);
  m.def("kernel_recipes", &KernelRecipes, "attributes"_a, "multiprocessors"_a);
  m.def("epilogue_sources", [](const nb::dict& attributes) {
    const Problem p = ReadRequest(PythonAttributes{attributes}).problem;
    return nb::make_tuple(epilogue::kMainFile, AsDict(epilogue::Sources(p)));
  });
  m.def("compile", &Compile, "main"_a, "files"_a, "compute_capability"_a);
  m.def("cudnn_version", [] { return cudnn::Api().GetVersion(); });
}

}  // namespace jcc
