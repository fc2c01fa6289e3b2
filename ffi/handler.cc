#include "handler.h"

#include <map>
#include <mutex>
#include <optional>

#include "attributes.h"
#include "backlog.h"
#include "error.h"
#include "plan_cache.h"
#include "xla/ffi/api/ffi.h"

namespace jcc {
namespace {

namespace ffi = xla::ffi;

// Lives as long as its executable, and so keeps the plans that the executable's graphs replay.
class CallSite {
 public:
  static inline ffi::TypeId id = {};

  explicit CallSite(Request request) : request_(std::move(request)) {}

  const Request& request() const { return request_; }

  const Plan* plan(int ordinal) const {
    const std::lock_guard lock(mutex_);
    const auto found = plans_.find(ordinal);
    return found == plans_.end() ? nullptr : found->second.get();
  }

  void Hold(int ordinal, std::shared_ptr<const Plan> plan) {
    const std::lock_guard lock(mutex_);
    plans_.emplace(ordinal, std::move(plan));
    waiting_.reset();
  }

 private:
  const Request request_;
  mutable std::mutex mutex_;
  std::map<int, std::shared_ptr<const Plan>> plans_;
  std::optional<BacklogEntry> waiting_{request_};
};

struct FfiAttributes {
  ffi::Dictionary& dictionary;

  template <typename T>
  T Get(const char* name) const {
    auto value = dictionary.get<T>(name);
    if (value.has_error()) {
      throw InvalidArgument(Concat("attribute '", name, "': ", value.error().message()));
    }
    return *value;
  }
  int64_t Integer(const char* name) const { return Get<int64_t>(name); }
  float Real(const char* name) const { return Get<float>(name); }
  std::string String(const char* name) const { return std::string(Get<std::string_view>(name)); }
  Sizes Integers(const char* name) const {
    const auto span = Get<ffi::Span<const int64_t>>(name);
    return {span.begin(), span.end()};
  }
};

// Runs a stage and turns whatever it throws into a status that names the problem.
template <typename Stage>
ffi::Error Guarded(const CallSite* site, Stage stage) noexcept {
  auto status = [&](ffi::ErrorCode code, const char* reason) {
    const std::string problem = site ? Describe(site->request().problem) + ": " : "";
    return ffi::Error(code, Concat("jax_cudnn_conv: ", problem, reason));
  };
  try {
    stage();
    return ffi::Error::Success();
  } catch (const InvalidArgument& error) {
    return status(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return status(ffi::ErrorCode::kResourceExhausted, "out of host memory");
  } catch (const std::exception& error) {
    return status(ffi::ErrorCode::kInternal, error.what());
  } catch (...) {
    return status(ffi::ErrorCode::kUnknown, "unknown exception");
  }
}

Buffers Bind(const Request& request, const ffi::RemainingArgs& arguments,
             const ffi::AnyBuffer& result, const ffi::AnyBuffer& workspace) {
  const int64_t members = request.stack.members, lanes = request.stack.lanes;
  if (static_cast<int64_t>(workspace.size_bytes()) / lanes < request.policy.workspace_bytes) {
    throw InvalidArgument("the workspace buffer is smaller than its attribute says");
  }
  const Problem& p = request.problem;
  Buffers buffers{{}, workspace.untyped_data()};
  auto bind = [&](Tensor tensor, const ffi::AnyBuffer& buffer) {
    constexpr ffi::DataType kTypes[] = {ffi::F16, ffi::BF16, ffi::F32, ffi::F64};
    Sizes shape = p.stored_shape(tensor);
    if (members > 1) shape.insert(shape.begin(), members);
    if (buffer.element_type() != kTypes[static_cast<int>(p.dtype)] ||
        !std::ranges::equal(buffer.dimensions(), shape)) {
      throw InvalidArgument(Concat("the buffer for ", Name(tensor), " has another shape or dtype"));
    }
    buffers.tensors[tensor] = buffer.untyped_data();
  };
  const std::vector<Tensor> operands = p.operands();
  if (arguments.size() != operands.size()) {
    throw InvalidArgument(
        Concat("the call needs ", operands.size(), " operands, not ", arguments.size()));
  }
  for (size_t i = 0; i < operands.size(); ++i) {
    const auto buffer = arguments.get<ffi::AnyBuffer>(i);
    if (buffer.has_error()) throw InvalidArgument(buffer.error().message());
    bind(operands[i], *buffer);
  }
  bind(p.result(), result);
  return buffers;
}

ffi::ErrorOr<std::unique_ptr<CallSite>> Instantiate(ffi::Dictionary attributes) {
  std::unique_ptr<CallSite> site;
  const ffi::Error status = Guarded(
      nullptr, [&] { site = std::make_unique<CallSite>(ReadRequest(FfiAttributes{attributes})); });
  if (status.failure()) return ffi::Unexpected(status);
  return site;
}

ffi::Error Initialize(CallSite* site, int32_t ordinal, CUstream stream,
                      ffi::ScratchAllocator scratch, ffi::RemainingArgs, ffi::RemainingRets,
                      ffi::Dictionary) {
  return Guarded(site, [&] {
    if (site->plan(ordinal)) return;
    // XLA refuses an explicit alignment here, but aligns to 256 bytes anyway.
    auto allocate = [&](size_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); };
    site->Hold(ordinal, FindOrTunePlan(ordinal, site->request(), stream, allocate));
  });
}

ffi::Error Execute(CallSite* site, int32_t ordinal, CUstream stream, ffi::RemainingArgs operands,
                   ffi::Result<ffi::AnyBuffer> result, ffi::Result<ffi::AnyBuffer> workspace,
                   ffi::Dictionary) {
  return Guarded(site, [&] {
    const Plan* plan = site->plan(ordinal);
    if (!plan) throw Failure("XLA executed the call without initializing it");
    plan->engine->Launch(stream, Bind(site->request(), operands, *result, *workspace));
    ++plan->launches;
  });
}

template <ffi::ExecutionStage stage>
auto BindSite() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::State<CallSite>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Ctx<ffi::PlatformStream<CUstream>>();
}

XLA_FFI_DEFINE_HANDLER(kInstantiate, Instantiate, ffi::Ffi::BindInstantiate().Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kInitialize, Initialize,
                       BindSite<ffi::ExecutionStage::kInitialize>()
                           .Ctx<ffi::ScratchAllocator>()
                           .RemainingArgs()
                           .RemainingRets()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

XLA_FFI_DEFINE_HANDLER(kExecute, Execute,
                       BindSite<ffi::ExecutionStage::kExecute>()
                           .RemainingArgs()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attrs(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

Handler ConvolutionHandler() {
  static XLA_FFI_TypeInfo state_info = ffi::MakeTypeInfo<CallSite>();
  return {kInstantiate, kInitialize, kExecute, &CallSite::id, &state_info};
}

}  // namespace jcc
