// The only file that includes cudnn-frontend, which is slow to compile.
#include "cudnn/engines.h"

#include <cudnn_frontend.h>

#include <algorithm>
#include <set>

#include "cudnn/bans.h"
#include "error.h"

namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;  // The frontend looks every cuDNN function up here.
}

namespace jcc::cudnn {
namespace {

namespace fe = cudnn_frontend;

// On real layers the best of cuDNN's first two dozen is within 2% of the best of all.
constexpr size_t kMaxEngines = 24;
// Without timing, the others only stand by in case the first gives a wrong result.
constexpr size_t kUntimedEngines = 4;
// After this many engines with tensor cores, one without would only be slow to time.
constexpr int kEnoughTensorCoreEngines = 6;

void Check(fe::error_t status) {
  if (status.is_bad()) throw Failure(Concat("cuDNN: ", status.get_message()));
}

fe::DataType_t DataType(DType dtype) {
  constexpr fe::DataType_t kTypes[] = {fe::DataType_t::HALF, fe::DataType_t::BFLOAT16,
                                       fe::DataType_t::FLOAT, fe::DataType_t::DOUBLE};
  return kTypes[static_cast<int>(dtype)];
}

// cuDNN has no 1-D convolution: one becomes 2-D with a single row.
Sizes AtLeast2D(Sizes spatial, int64_t fill) {
  if (spatial.size() == 1) spatial.insert(spatial.begin(), fill);
  return spatial;
}

// cuDNN lists axes channels-first and infers the layout from the strides. Those are always packed,
// also on axes of size 1, where any other value makes it guess a wrong layout.
void SetChannelsLast(fe::graph::Tensor_attributes& attributes, const Problem& p, Tensor tensor) {
  const Sizes& shape = p.shape(tensor);
  Sizes dims = AtLeast2D({shape.begin() + 1, shape.end() - 1}, 1);
  dims.insert(dims.begin(), {shape.front(), shape.back()});
  Sizes strides(dims.size(), 1);
  int64_t step = dims[1];
  for (size_t axis = dims.size() - 1; axis >= 2; --axis) {
    strides[axis] = step;
    step *= dims[axis];
  }
  strides[0] = step;
  attributes.set_uid(tensor + 1).set_dim(dims).set_stride(strides);
}

template <typename Attributes>
Attributes Geometry(const Problem& p) {
  Attributes attributes;
  attributes.set_pre_padding(AtLeast2D(p.pad_low, 0))
      .set_post_padding(AtLeast2D(p.pad_high, 0))
      .set_stride(AtLeast2D(p.strides, 1))
      .set_dilation(AtLeast2D(p.dilation, 1));
  return attributes;
}

// One pass as a cuDNN graph, with the plans that cuDNN's heuristics propose for it.
class PassGraph : public fe::graph::Graph {
 public:
  PassGraph(const Problem& p, Device& device) {
    set_io_data_type(DataType(p.dtype));
    set_compute_data_type(DataType(p.dtype == DType::kF64 ? DType::kF64 : DType::kF32));
    // Spares the frontend a device query whose binary layout differs between CUDA 12 and 13.
    set_sm_version(device.compute_capability);

    using namespace fe::graph;
    auto input = [&](Tensor which) {
      Tensor_attributes attributes;
      SetChannelsLast(attributes, p, which);
      return tensor(attributes);
    };
    std::shared_ptr<Tensor_attributes> result;
    switch (p.pass) {
      case Pass::kFprop:
        result = conv_fprop(input(kX), input(kW), Geometry<Conv_fprop_attributes>(p));
        break;
      case Pass::kDgrad:
        result = conv_dgrad(input(kY), input(kW), Geometry<Conv_dgrad_attributes>(p));
        break;
      case Pass::kWgrad:
        result = conv_wgrad(input(kY), input(kX), Geometry<Conv_wgrad_attributes>(p));
        break;
    }
    SetChannelsLast(result->set_output(true), p, p.result());
    Check(validate());
    const auto lease = device.planning_handle.Borrow(device.tuning_stream.get());
    Check(build_operation_graph(lease.handle));
    Check(create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  }

  bool Has(int64_t index, fe::NumericalNote_t note) const {
    return std::ranges::count(plans.numeric_notes[index], note) > 0;
  }
  bool Has(int64_t index, fe::BehaviorNote_t note) const {
    return std::ranges::count(plans.behavior_notes[index], note) > 0;
  }

  // The winner keeps this graph alive, and should not keep every loser's plan with it.
  void DropPlan(int64_t index) { plans.execution_plans[index].reset(); }
};

class PlanEngine : public Engine {
 public:
  PlanEngine(std::shared_ptr<PassGraph> graph, int64_t index, std::string name, Device& device)
      : graph_(std::move(graph)), index_(index), name_(std::move(name)), device_(device) {
    Check(graph_->build_plan_at_index(index_));
    Check(graph_->get_workspace_size_plan_at_index(index_, workspace_bytes_));
  }
  ~PlanEngine() override { graph_->DropPlan(index_); }

  std::string name() const override { return name_; }
  int64_t workspace_bytes() const override { return workspace_bytes_; }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    auto by_uid = buffers.tensors;
    const auto lease = device_.launch_handle.Borrow(stream);
    Check(graph_->execute_plan_at_index(lease.handle, by_uid.data(), by_uid.size(),
                                        buffers.workspace, index_));
  }

 private:
  std::shared_ptr<PassGraph> graph_;
  int64_t index_;
  std::string name_;
  Device& device_;
  int64_t workspace_bytes_ = 0;
};

// Whether a plan computes what lax promises for this dtype and precision. Transforms are out
// because they lose accuracy and spread a NaN over their whole tile.
bool KeepsNumerics(const PassGraph& graph, int64_t index, const Problem& p) {
  using Note = fe::NumericalNote_t;
  const bool tf32 = p.dtype == DType::kF32 && graph.Has(index, Note::TENSOR_CORE);
  return !(p.exact && tf32) && !graph.Has(index, Note::FFT) && !graph.Has(index, Note::WINOGRAD) &&
         !graph.Has(index, Note::DOWN_CONVERT_INPUTS) &&
         !graph.Has(index, Note::REDUCED_PRECISION_REDUCTION);
}

// Compiling a plan at run time takes up to a second. Beyond the heuristics' first choice, that pays
// on large dilated layers, for which cuDNN ships kernels of older architectures only.
bool WorthCompiling(const Problem& p) {
  constexpr double kLargeFlops = 1e10;
  const double flops = 2.0 * Elements(p.y) * (Elements(p.w) / p.w.front());
  return std::ranges::max(p.dilation) > 1 && flops > kLargeFlops;
}

}  // namespace

Candidates FindEngines(const Request& request, Device& device, bool has_rivals) {
  static std::once_flag linked;
  std::call_once(linked, [] { fe::cudnn_dlhandle = Api().library.handle(); });

  const Problem& problem = request.problem;
  const Policy& policy = request.policy;
  const auto graph = std::make_shared<PassGraph>(problem, device);
  graph->deselect_workspace_greater_than(policy.workspace_bytes);

  const bool by_name = policy.names_one_engine();
  Candidates found;
  std::set<std::string> seen;
  int with_tensor_cores = 0;
  bool may_compile = policy.autotune && WorthCompiling(problem);
  for (int64_t i = 0; i < graph->get_execution_plan_count(); ++i) {
    const bool compiles = graph->Has(i, fe::BehaviorNote_t::RUNTIME_COMPILATION);
    const bool tensor_cores = graph->Has(i, fe::NumericalNote_t::TENSOR_CORE);
    if (!found.engines.empty() || (has_rivals && !by_name)) {
      if (by_name || (!policy.autotune && found.engines.size() >= kUntimedEngines)) break;
      if (compiles ? !may_compile : found.engines.size() >= kMaxEngines) continue;
      if (!tensor_cores && with_tensor_cores >= kEnoughTensorCoreEngines) continue;
    }
    std::string name;
    Check(graph->get_plan_name_at_index(i, name));
    name = Concat(Name(problem.pass), "/", name);
    if (!seen.insert(name).second || !policy.Admits("cudnn", name)) continue;
    if (!KeepsNumerics(*graph, i, problem)) {
      found.refusals.push_back(Concat(name, ": too imprecise"));
      continue;
    }
    if (!by_name && IsBanned(name, problem, Api().GetVersion())) {
      found.refusals.push_back(Concat(name, ": known to be wrong here"));
      continue;
    }
    try {
      found.engines.push_back(std::make_unique<PlanEngine>(graph, i, name, device));
      with_tensor_cores += tensor_cores;
      may_compile &= !compiles;
    } catch (const Failure& failure) {
      found.refusals.push_back(Concat(name, ": ", failure.what()));
    }
  }
  return found;
}

}  // namespace jcc::cudnn
