// The Python module jax_cudnn_conv._native. Its types are in jax_cudnn_conv/_native.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <utility>

#include "attributes.h"
#include "counters.h"
#include "cudnn/library.h"
#include "disk/entry.h"
#include "disk/location.h"
#include "epilogue/separate.h"
#include "handler.h"
#include "jit/compilation.h"
#include "jit/families.h"
#include "plan_cache.h"
#include "spot_check.h"
#include "xla_flags.h"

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

Request Read(const nb::dict& attributes) { return ReadRequest(PythonAttributes{attributes}); }

nb::list AsList(const std::vector<Trial>& trials) {
  nb::list list;
  for (const Trial& t : trials)
    list.append(nb::make_tuple(t.engine, t.microseconds, t.workspace_bytes));
  return list;
}

nb::dict Capsules(std::initializer_list<std::pair<const char*, void*>> pointers) {
  nb::dict capsules;
  for (auto [name, pointer] : pointers) capsules[name] = nb::capsule(pointer);
  return capsules;
}

nb::object PlanReport(int ordinal, const nb::dict& attributes) {
  const auto plan = FindPlan(ordinal, Read(attributes));
  if (!plan) return nb::none();
  nb::dict report;
  report["engine"] = plan->engine->name();
  report["trials"] = AsList(plan->trials);
  report["refusals"] = plan->refusals;
  report["stored"] = plan->origin == Plan::Origin::kStored;
  report["launches"] = plan->launches.load();
  return report;
}

std::string AsString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }

nb::object ReadEntry(const std::string& directory, const std::string& key) {
  const auto entry = disk::Read(directory, key);
  if (!entry) return nb::none();
  nb::dict code;
  for (const auto& [name, bytes] : entry->code)
    code[name.c_str()] = nb::bytes(bytes.data(), bytes.size());
  return nb::make_tuple(entry->engine, AsList(entry->trials), entry->refusals, code);
}

void WriteEntry(const std::string& directory, const std::string& key, const std::string& engine,
                const nb::dict& code) {
  disk::Entry entry{key, engine, {}, {}, {}};
  for (auto [name, bytes] : code)
    entry.code[nb::cast<std::string>(name)] = AsString(nb::cast<nb::bytes>(bytes));
  const nb::gil_scoped_release release;
  disk::Write(directory, entry);
}

void DefineTuningCache(nb::module_& m) {
  m.def("set_default_cache_dir",
        [](const nb::bytes& path) { disk::SetDefaultDirectory(AsString(path)); });
  m.def("set_cache_dir", [](const nb::dict& attributes, const nb::bytes& path) {
    disk::SetDirectory(Read(attributes), AsString(path));
  });
  m.def("cache_dir",
        [](const nb::dict& attributes) { return disk::DirectoryOf(Read(attributes)); });
  m.def("cache_key", [](const nb::dict& attributes, const std::string& machine) {
    return disk::KeyOf(Read(attributes), machine);
  });
  m.def("read_cache_entry", &ReadEntry);
  m.def("write_cache_entry", &WriteEntry);
}

// Runs the tuner's check on a host function from the operands' patterns to the result's bytes.
bool PassesSpotCheck(const nb::dict& attributes, const nb::callable& compute) {
  const Problem p = Read(attributes).problem;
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
  const Problem p = Read(attributes).problem;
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
    const Problem p = Read(attributes).problem;
    return nb::make_tuple(epilogue::kMainFile, AsDict(epilogue::Sources(p)));
  });
  m.def("compile", &Compile, "main"_a, "files"_a, "compute_capability"_a);
  DefineTuningCache(m);
  m.def("asks_for_determinism", &AsksForDeterminism, "flags"_a);
  m.def("counters", [] {
    return std::map<std::string, int64_t>{{"trials", counters::trials},
                                          {"compilations", counters::compilations},
                                          {"plans", counters::plans}};
  });
  m.def("cudnn_version", [] { return cudnn::Api().GetVersion(); });
}

}  // namespace jcc
