// The only file that includes cudnn-frontend, which is slow to compile.
#include "conv/cudnn/graph.h"

#include <cudnn_frontend.h>

#include <algorithm>

#include "base/counters.h"
#include "base/error.h"
#include "runtime/tuning_lock.h"

namespace cudnn_frontend {
void* cudnn_dlhandle = nullptr;  // The frontend looks every cuDNN function up here.
}

namespace jcc::cudnn {
namespace {

namespace fe = cudnn_frontend;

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
void SetChannelsLast(fe::graph::Tensor_attributes& attributes, const Sizes& shape) {
  Sizes dims = AtLeast2D({shape.begin() + 1, shape.end() - 1}, 1);
  dims.insert(dims.begin(), {shape.front(), shape.back()});
  Sizes strides(dims.size(), 1);
  int64_t step = dims[1];
  for (size_t axis = dims.size() - 1; axis >= 2; --axis) {
    strides[axis] = step;
    step *= dims[axis];
  }
  strides[0] = step;
  attributes.set_dim(dims).set_stride(strides);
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

// Tensors are numbered by their places in a launch: x, w and y, and then these.
constexpr size_t kBias = 3, kResidual = 4;

}  // namespace

class Graph::Frontend : public fe::graph::Graph {
 public:
  Frontend(const Problem& p, Device& device) {
    static std::once_flag linked;
    std::call_once(linked, [] { fe::cudnn_dlhandle = Api().library.handle(); });
    set_io_data_type(DataType(p.dtype));
    set_compute_data_type(DataType(p.dtype == DType::kF64 ? DType::kF64 : DType::kF32));
    set_intermediate_data_type(fe::DataType_t::FLOAT);
    // Spares the frontend a device query whose binary layout differs between CUDA 12 and 13.
    set_sm_version(device.compute_capability);

    Value result = Convolve(p);
    SetChannelsLast(*result, p.shape(p.result()));
    if (!p.region.empty()) result = Finish(p, result);
    // A graph that cuDNN does not know goes to its general engines. For a float32 result, they take
    // little over half as long as the one that it has for a plain forward pass.
    if (p.widens() && p.pass == Pass::kFprop) {
      result = pointwise(result,
                         fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::IDENTITY));
    }
    SetChannelsLast(
        result->set_output(true).set_uid(p.result() + 1).set_data_type(DataType(p.result_dtype)),
        p.shape(p.result()));
    Check(validate());
    const auto lease = Handles::Of(device.ordinal).tuning.Borrow(device.tuning_stream.get());
    Check(build_operation_graph(lease.handle));
    Check(create_execution_plans({fe::HeurMode_t::A, fe::HeurMode_t::FALLBACK}));
  }

  using fe::graph::Graph::plans;

 private:
  using Value = std::shared_ptr<fe::graph::Tensor_attributes>;

  Value Input(size_t place, DType dtype, const Sizes& shape) {
    fe::graph::Tensor_attributes attributes;
    SetChannelsLast(attributes.set_uid(place + 1).set_data_type(DataType(dtype)), shape);
    return tensor(attributes);
  }
  Value Input(const Problem& p, Tensor which) { return Input(which, p.dtype, p.shape(which)); }

  Value Convolve(const Problem& p) {
    using namespace fe::graph;
    if (p.pass == Pass::kFprop)
      return conv_fprop(Input(p, kX), Input(p, kW), Geometry<Conv_fprop_attributes>(p));
    if (p.pass == Pass::kDgrad)
      return conv_dgrad(Input(p, kY), Input(p, kW), Geometry<Conv_dgrad_attributes>(p));
    return conv_wgrad(Input(p, kY), Input(p, kX), Geometry<Conv_wgrad_attributes>(p));
  }

  // cuDNN's precompiled engines want exactly this: the residual before the bias, float in between,
  // and no node for a missing activation.
  Value Finish(const Problem& p, Value sum) {
    const auto add = fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::ADD);
    const auto [bias, residual, rectifies] = EpilogueOf(p).value();
    Sizes shape = p.shape(p.result());
    if (residual)
      sum = pointwise(sum, Input(kResidual, p.region.operands[*residual].dtype, shape), add);
    std::fill(shape.begin(), shape.end() - 1, 1);
    shape.front() = p.region.rows();
    sum = pointwise(sum, Input(kBias, p.region.operands[bias].dtype, shape), add);
    const auto relu = fe::graph::Pointwise_attributes().set_mode(fe::PointwiseMode_t::RELU_FWD);
    return rectifies ? pointwise(sum, relu) : sum;
  }
};

Graph::Graph(const Problem& problem, Device& device)
    : problem_(problem), device_(device), frontend_(std::make_unique<Frontend>(problem, device)) {
  const auto& notes = frontend_->plans.numeric_notes;
  const size_t marked = std::ranges::count_if(notes, [](const auto& plan) {
    return std::ranges::count(plan, fe::NumericalNote_t::REDUCED_PRECISION_REDUCTION) > 0;
  });
  is_long_sum_ = problem.pass == Pass::kWgrad && 2 * marked > notes.size();
  for (int64_t i = 0; i < frontend_->get_execution_plan_count(); ++i) {
    Plan plan = Describe(i);
    if (!std::ranges::count(proposed_, plan.name, &Plan::name))
      proposed_.push_back(std::move(plan));
  }
}

Graph::~Graph() = default;

Graph::Plan Graph::Describe(int64_t index) const {
  using Note = fe::NumericalNote_t;
  auto has = [&](Note note) {
    return std::ranges::count(frontend_->plans.numeric_notes[index], note) > 0;
  };
  const auto& behavior = frontend_->plans.behavior_notes[index];
  std::string name;
  Check(frontend_->get_plan_name_at_index(index, name));
  // Transforms lose accuracy, and spread a NaN over their whole tile.
  const bool imprecise = (problem_.exact && has(Note::TENSOR_CORE)) || has(Note::FFT) ||
                         has(Note::WINOGRAD) || has(Note::DOWN_CONVERT_INPUTS) ||
                         (has(Note::REDUCED_PRECISION_REDUCTION) && !is_long_sum_);
  return {.index = index,
          .name = name,
          .tensor_cores = has(Note::TENSOR_CORE),
          .deterministic = !has(Note::NONDETERMINISTIC),
          .compiles = std::ranges::count(behavior, fe::BehaviorNote_t::RUNTIME_COMPILATION) > 0,
          .keeps_numerics = !imprecise};
}

Graph::Plan Graph::Borrow(const Graph& other, const Plan& plan) {
  int64_t engine;
  std::unordered_map<fe::KnobType_t, int64_t> knobs;
  Check(other.frontend_->plans.get_engine_and_knobs_at_index(plan.index, engine, knobs));
  Check(frontend_->create_execution_plan(engine, knobs));
  return Describe(frontend_->get_execution_plan_count() - 1);
}

int64_t Graph::Build(const Plan& plan, int64_t workspace_limit) {
  frontend_->deselect_workspace_greater_than(workspace_limit);
  auto status = frontend_->build_plan_at_index(plan.index);
  // Its own message ends in a count of bytes, which would make each such refusal a different one.
  if (status.get_message().find("workspace violation") != std::string::npos) {
    throw Failure("needs more workspace");
  }
  Check(status);
  counters::compilations += plan.compiles;
  return WorkspaceBytes(plan);
}

int64_t Graph::Restore(const Plan& plan, const std::string& serialized) {
  const auto lease = handles_.tuning.Borrow(device_.tuning_stream.get());
  Check(fe::detail::create_cudnn_execution_plan(frontend_->plans.execution_plans[plan.index],
                                                serialized, lease.handle));
  return WorkspaceBytes(plan);
}

std::string Graph::Serialize(const Plan& plan) const {
  try {
    return frontend_->plans.execution_plans[plan.index]->getJsonRepresentation();
  } catch (const fe::cudnnException& error) {
    throw Failure(Concat("cuDNN: ", error.what()));
  }
}

int64_t Graph::WorkspaceBytes(const Plan& plan) const {
  int64_t bytes;
  Check(frontend_->get_workspace_size_plan_at_index(plan.index, bytes));
  return bytes;
}

void Graph::Launch(const Plan& plan, CUstream stream, const Buffers& buffers) const {
  // The tensors that a problem lacks are the last ones.
  auto by_uid = buffers.tensors;
  int count = kBias;
  if (epilogue_) {
    by_uid[count++] = buffers.tensors[region::kFirstOperandSlot + epilogue_->bias];
    if (epilogue_->residual)
      by_uid[count++] = buffers.tensors[region::kFirstOperandSlot + *epilogue_->residual];
  }
  const auto lease = (TuningLock::IsMine() ? handles_.tuning : handles_.launch).Borrow(stream);
  Check(frontend_->execute_plan_at_index(lease.handle, by_uid.data(), count, buffers.workspace,
                                         plan.index));
}

void Graph::Drop(const Plan& plan) { frontend_->plans.execution_plans[plan.index].reset(); }

}  // namespace jcc::cudnn
