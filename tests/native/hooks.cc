#include "tests/native/hooks.h"

#include <nanobind/stl/optional.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <utility>

#include "base/counters.h"
#include "base/interruption.h"
#include "conv/candidates.h"
#include "conv/cudnn/bans.h"
#include "conv/cudnn/engines.h"
#include "conv/families.h"
#include "conv/operation.h"
#include "conv/reference.h"
#include "python/conversions.h"
#include "region/operation.h"
#include "runtime/compiling.h"
#include "runtime/disk/directory.h"
#include "runtime/disk/entry.h"
#include "runtime/plan_cache.h"
#include "runtime/request.h"
#include "tests/native/example.h"

namespace jcc {
namespace {

nb::object ReadEntry(const std::string& directory, const std::string& key) {
  const auto entry = disk::Read(directory, key);
  if (!entry) return nb::none();
  nb::dict code;
  for (const auto& [name, bytes] : entry->code)
    code[name.c_str()] = nb::bytes(bytes.data(), bytes.size());
  return nb::make_tuple(entry->engine, AsList(entry->trials), Texts(entry->refusals), code);
}

void WriteEntry(const std::string& directory, const std::string& key, const std::string& engine,
                const nb::dict& code) {
  disk::Entry entry{key, engine, {}, {}, {}};
  for (auto [name, bytes] : code)
    entry.code[nb::cast<std::string>(name)] = AsString(nb::cast<nb::bytes>(bytes));
  const nb::gil_scoped_release release;
  disk::Write(directory, entry);
}

Request Read(const nb::dict& attributes) {
  return ReadRequest(ReadConvolution, PythonAttributes(attributes));
}

nb::bytes AsBytes(const std::vector<char>& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

// Runs the tuner's checks on a host function from the operands' patterns to each result's bytes.
bool PassesReferenceCheck(const nb::dict& attributes, const nb::callable& compute) {
  const PythonAttributes read(attributes);
  const auto operation = read.Has("pass") ? ReadConvolution(read) : region::ReadOperation(read);
  for (const auto& check : {std::optional(operation->Check()), operation->SumsCheck()}) {
    if (!check) continue;
    nb::list patterns;
    for (const TensorSpec& tensor : operation->Tensors()) {
      if (!tensor.is_result) patterns.append(AsBytes(check->operands[tensor.slot].pattern));
    }
    const auto results = nb::cast<nb::list>(compute(*patterns));
    for (size_t i = 0; const TensorSpec& spec : operation->Tensors()) {
      if (!spec.is_result) continue;
      const auto result = nb::cast<nb::bytes>(results[i++]);
      Require(std::cmp_equal(result.size(), spec.bytes()), "a result has the wrong size");
      for (const Sample& sample : check->samples) {
        if (sample.slot != spec.slot) continue;
        const char* element = result.c_str() + sample.index * ByteWidth(spec.dtype);
        if (!sample.Matches(ReadElement(element, spec.dtype))) return false;
      }
    }
  }
  return true;
}

struct AsTuple {
  nb::tuple operator()(jit::Address a) const { return nb::make_tuple("address", a.slot); }
  nb::tuple operator()(const jit::TensorMap& m) const {
    using namespace nb::literals;
    const cuda::TensorLayout& l = m.layout;
    return nb::make_tuple(
        "map", Record("slot"_a = m.slot, "offset"_a = m.offset, "width"_a = ByteWidth(l.dtype),
                      "sizes"_a = l.sizes, "strides"_a = l.byte_strides, "box"_a = l.box,
                      "steps"_a = l.steps, "swizzle"_a = static_cast<int>(l.swizzle)));
  }
  nb::tuple operator()(const jit::PieceMap& m) const { return (*this)(m.apart); }
  nb::tuple operator()(jit::Workspace) const { return nb::make_tuple("workspace", 0); }
  nb::tuple operator()(jit::Splits s) const { return nb::make_tuple("splits", s.times); }
  nb::tuple operator()(std::integral auto n) const { return nb::make_tuple("number", n); }
};

nb::dict AsDict(const jit::Recipe& recipe) {
  using namespace nb::literals;
  nb::dict files;
  for (const auto& [name, text] : jit::Files(recipe)) files[name.c_str()] = text;
  nb::list launches;
  for (const auto& [function, grid, is_split, arguments] : recipe.launches) {
    nb::list values;
    for (const jit::Argument& argument : arguments) values.append(std::visit(AsTuple{}, argument));
    launches.append(Record("function"_a = function, "blocks"_a = grid.blocks,
                           "threads"_a = grid.threads, "shared_bytes"_a = grid.shared_bytes,
                           "is_split"_a = is_split, "arguments"_a = values));
  }
  return Record("name"_a = recipe.name, "family"_a = recipe.family, "main"_a = recipe.main_file,
                "files"_a = files, "launches"_a = launches, "steps"_a = recipe.steps,
                "loops"_a = recipe.loops, "split_bytes"_a = recipe.split_bytes,
                "fixed_bytes"_a = recipe.fixed_bytes);
}

nb::list AsDicts(const std::vector<jit::Recipe>& recipes) {
  nb::list list;
  for (const jit::Recipe& recipe : recipes) list.append(AsDict(recipe));
  return list;
}

nb::bytes Compile(const std::string& main, const std::map<std::string, std::string>& files,
                  const std::string& target) {
  std::vector<cuda::SourceFile> sources;
  for (const auto& [name, text] : files) sources.push_back({name, text});
  const std::string image = [&] {
    const nb::gil_scoped_release release;
    return cuda::Compile(main, sources, std::stoi(target), target.ends_with('a'));
  }();
  return nb::bytes(image.data(), image.size());
}

}  // namespace

void DefineTestHooks(nb::module_& m) {
  using namespace nb::literals;
  m.def("passes_reference_check", &PassesReferenceCheck, "attributes"_a, "compute"_a);
  m.def("kernel_recipes", [](const nb::dict& attributes, int multiprocessors) {
    const Problem problem = ReadProblem(PythonAttributes(attributes));
    return AsDicts(ProposeRecipes(problem, {90, multiprocessors, 227 << 10}, "any/kernel"));
  });
  m.def("wanted_recipes", [](const nb::dict& attributes, int capability, int shared_bytes) {
    return AsDicts(WantedRecipes(Read(attributes), {{capability, 80, shared_bytes}, "stand-in"}));
  });
  m.def(
      "is_banned",
      [](const std::string& engine, const nb::dict& attributes, int capability, size_t version,
         bool compiles, bool has_rivals) {
        return cudnn::IsBanned(engine, {ReadProblem(PythonAttributes(attributes)), capability,
                                        version, compiles, has_rivals});
      },
      "engine"_a, "attributes"_a, "capability"_a, "version"_a, "compiles"_a, "has_rivals"_a);
  m.def("label_ptx_for", &cuda::LabelPtxFor);
  m.def("suits_cuda_13", &cuda::SuitsCuda13, "driver_version"_a.none(), "capability"_a);
  m.def("separate_recipe", [](const nb::dict& attributes, int multiprocessors) {
    return AsDict(RecipeOf(region::ReadSeparate(PythonAttributes(attributes)), multiprocessors,
                           nb::cast<int64_t>(attributes["workspace_bytes"])));
  });
  m.def("cell_recipes", [](const nb::dict& attributes) {
    return AsDicts(region::ReadOperation(PythonAttributes(attributes))->Recipes({}, {}));
  });
  m.def("example_recipes", [](const nb::dict& attributes) {
    return AsDicts(ReadExample(PythonAttributes(attributes))->Recipes({}, {}));
  });
  m.def("example_handler", [] { return Stages(InstantiateFor<ReadExample>); });
  m.def("example_plan_report", [](int ordinal, const nb::dict& attributes) {
    return PlanReport(ReadExample, ordinal, attributes);
  });
  m.def("following_recipe", [](const nb::dict& attributes) {
    const Problem problem = ReadProblem(PythonAttributes(attributes));
    return AsDict(RecipeOf(problem.Then(problem.region), 2, INT64_MAX));
  });
  m.def("copy_kernels", [](const nb::dict& attributes) {
    return AsDict(cudnn::CopyKernels(ReadProblem(PythonAttributes(attributes))));
  });
  m.def("compile", &Compile, "main"_a, "files"_a, "target"_a);
  const Gpu gpu{{90, 132, 227 << 10}, "stand-in"};
  m.def("start_compiling",
        [gpu](const nb::dict& attributes) { StartKernelsEarly(Read(attributes), gpu); });
  m.def("look_ahead",
        [gpu](const nb::dict& attributes) { StartKernelsNext(std::array{Read(attributes)}, gpu); });
  m.def("await_kernels", [gpu](const nb::dict& attributes) {
    return std::ranges::count_if(StartKernels(Read(attributes), {}, gpu),
                                 [](const Binary& binary) { return !binary.image.get().empty(); });
  });
  m.def("uniform_operands", [](const nb::dict& attributes) {
    const ReferenceCheck check = UniformCheck(ReadProblem(PythonAttributes(attributes))).value();
    const Sample& sample = check.samples.front();
    return nb::make_tuple(AsBytes(check.operands[kX].pattern), sample.index, sample.expected,
                          sample.tolerance);
  });
  m.def("interrupt_a_watch", [](int gpus) {
    const InterruptionWatch watch(gpus);
    std::raise(SIGINT);
    watch.Check();
  });
  m.def(
      "prune_cache",
      [](const std::string& directory, std::optional<uintmax_t> max_bytes) {
        disk::Prune(directory, max_bytes.value_or(disk::kMaxCacheBytes));
      },
      "directory"_a, "max_bytes"_a = nb::none());
  m.def("cache_dir", [](const nb::dict& attributes) { return Read(attributes).cache_directory; });
  m.def("cache_key", [](const nb::dict& attributes, const std::string& machine) {
    return disk::JoinKey(Read(attributes).key, machine);
  });
  m.def("read_cache_entry", &ReadEntry);
  m.def("write_cache_entry", &WriteEntry);
  m.def("asks_for_determinism", &AsksForDeterminism, "flags"_a);
  m.def("counters", [] {
    return std::map<std::string, int64_t>{{"trials", counters::trials},
                                          {"compilations", counters::compilations},
                                          {"plans", CountPlans()}};
  });
}

}  // namespace jcc
