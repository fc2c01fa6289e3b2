// The Python module jax_cudnn_conv._native. Its types are in jax_cudnn_conv/_native.pyi.
#include <nanobind/stl/optional.h>

#include "base/interruption.h"
#include "conv/cudnn/engines.h"
#include "conv/cudnn/epilogue.h"
#include "conv/cudnn/library.h"
#include "conv/families.h"
#include "conv/operation.h"
#include "cuda/driver.h"
#include "jit/compilation.h"
#include "python/conversions.h"
#include "region/operation.h"
#include "runtime/disk/directory.h"
#include "runtime/disk/entry.h"
#include "runtime/plan_cache.h"

#ifdef JCC_TEST_HOOKS
#include "tests/native/hooks.h"
#endif

namespace jcc {
namespace {

using namespace nb::literals;

struct CustomCall {
  Reader read;
  XLA_FFI_Handler* instantiate;
};
template <Reader read>
constexpr CustomCall kCustomCall{read, InstantiateFor<read>};

// Every operation, by the name of its custom call.
const std::map<std::string, CustomCall> kOperations = {
    {"jax_cudnn_conv", kCustomCall<ReadConvolution>},
    {"jax_cudnn_conv_norm_sums", kCustomCall<region::ReadOperation>},
};

nb::tuple Estimate(const nb::dict& attributes, int capability, const std::string& engine) {
  const Problem problem = ReadProblem(PythonAttributes(attributes));
  nb::list kernels;
  for (const Contender& c : FindContenders(problem, {capability, 0}, engine)) {
    kernels.append(nb::make_tuple(c.family->name, c.support.microseconds, c.support.least_workspace,
                                  c.support.is_favourite));
  }
  return nb::make_tuple(cudnn::Microseconds(problem), kernels);
}

// The workspace in which any engine can run the call's region, or None if none gains from having
// it.
std::optional<int64_t> RegionWorkspace(const nb::dict& attributes, int capability,
                                       const std::string& engine) {
  const Problem p = ReadProblem(PythonAttributes(attributes));
  const std::vector<Contender> contenders = FindContenders(p, {capability, 0}, engine);
  const auto halves = SplitAtStore(p.region);
  const bool suits_cudnn = p.pass == Pass::kFprop && halves &&
                           cudnn::EpilogueOf(p.With(halves->head)) &&
                           p.outputs() * ByteWidth(p.dtype) % kTensorAlignment == 0;
  if (contenders.empty() && !suits_cudnn) return std::nullopt;
  int64_t bytes = Workspace(p.Then(p.region));
  if (halves) bytes = std::max(bytes, Workspace(p.Then(halves->tail)));
  for (const Contender& c : contenders) bytes = std::max(bytes, c.support.least_workspace);
  return bytes;
}

nb::dict SummariseCacheFile(const nb::bytes& path) {
  const disk::Entry entry = disk::ReadFile(AsString(path));
  const auto [operation, machine, library] = disk::SplitKey(entry.key);
  return Record("operation"_a = operation, "machine"_a = machine, "library"_a = library,
                "engine"_a = entry.engine, "trials"_a = AsList(entry.trials));
}

}  // namespace

NB_MODULE(_native, m) {
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(&jit::StopCompiling));
  m.def("handlers", [] {
    nb::dict all;
    for (const auto& [name, target] : kOperations) all[name.c_str()] = Stages(target.instantiate);
    return all;
  });
  m.def("handler_state_type", [] {
    return Record("type_id"_a = nb::capsule(StateId()), "type_info"_a = nb::capsule(StateInfo()));
  });
  m.def("check_call", [](const std::string& target, const nb::dict& attributes) {
    ReadRequest(kOperations.at(target).read, PythonAttributes(attributes));
  });
  m.def("anticipate", [](const std::string& target, int ordinal, const nb::dict& attributes) {
    Anticipate(ordinal, ReadRequest(kOperations.at(target).read, PythonAttributes(attributes)));
  });
  m.def("plan_report", [](const std::string& target, int ordinal, const nb::dict& attributes) {
    return PlanReport(kOperations.at(target).read, ordinal, attributes);
  });
  m.def("tuning_progress", [] {
    const auto [tuned, waiting] = TuningProgress();
    return nb::make_tuple(tuned, waiting);
  });
  m.def("pretended_capability", &cuda::PretendedCapability);
  m.def("why_no_compiler", &cuda::WhyNoCompiler);
  m.def("estimate", &Estimate);
  m.def("specific_workspace", [](const nb::dict& attributes, int capability, int multiprocessors) {
    return SpecificWorkspace(ReadProblem(PythonAttributes(attributes)),
                             {capability, multiprocessors});
  });
  m.def("takes_pieces", [](const nb::dict& attributes, int capability, const std::string& engine) {
    return TakesPieces(
        FindContenders(ReadProblem(PythonAttributes(attributes)), {capability, 0}, engine));
  });
  m.def("region_workspace", &RegionWorkspace);
  m.def("separate_workspace", [](const nb::dict& attributes) {
    return region::ReadWorkspace(PythonAttributes(attributes));
  });
  m.def("set_cache_dir", [](const std::string& token, const nb::bytes& path) {
    disk::SetDirectory(token, AsString(path));
  });
  m.def("set_interruptible", &SetInterruptible);
  m.def("is_cache_file", [](const nb::bytes& name) { return disk::IsOurFile(AsString(name)); });
  m.def("summarise_cache_file", &SummariseCacheFile);
  m.def("cudnn_version", [] { return cudnn::Api().GetVersion(); });
#ifdef JCC_TEST_HOOKS
  nb::module_ hooks = m.def_submodule("hooks");
  DefineTestHooks(hooks);
  DefineStandIns(hooks);
#endif
}

}  // namespace jcc
