#include "runtime/handler.h"

#include <map>
#include <mutex>
#include <optional>

#include "base/error.h"
#include "runtime/compile_queue.h"
#include "runtime/pieces.h"
#include "runtime/plan_cache.h"
#include "runtime/poison.h"
#include "runtime/staging.h"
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
  const std::vector<TensorSpec>& tensors() const { return tensors_; }
  const std::vector<TensorSpec>& buffers() const { return buffers_; }

  struct OnDevice {
    OnDevice(std::shared_ptr<const Plan> held, const std::vector<TensorSpec>& tensors,
             const Buffers& first, CUstream stream)
        : plan(std::move(held)), staging(tensors, *plan->engine, first, stream) {}

    const std::shared_ptr<const Plan> plan;
    Staging staging;
  };

  // Returns null until the site has been initialized on that device.
  OnDevice* on(int ordinal) {
    const std::lock_guard lock(mutex_);
    const auto found = devices_.find(ordinal);
    return found == devices_.end() ? nullptr : &found->second;
  }

  void Hold(int ordinal, std::shared_ptr<const Plan> plan, const Buffers& first, CUstream stream) {
    const std::lock_guard lock(mutex_);
    devices_.try_emplace(ordinal, std::move(plan), tensors_, first, stream);
    waiting_.reset();
  }

 private:
  const Request request_;
  const std::vector<TensorSpec> tensors_ = request_.operation->Tensors();
  const std::vector<TensorSpec> buffers_ = BufferSpecs(tensors_);
  std::mutex mutex_;
  std::map<int, OnDevice> devices_;
  std::optional<CompileQueueEntry> waiting_{request_};
};

class FfiAttributes final : public Attributes {
 public:
  explicit FfiAttributes(ffi::Dictionary& dictionary) : dictionary_(dictionary) {}

  bool Has(const char* name) const override { return dictionary_.contains(name); }
  int64_t Integer(const char* name) const override { return Get<int64_t>(name); }
  float Real(const char* name) const override { return Get<float>(name); }
  std::string String(const char* name) const override {
    return std::string(Get<std::string_view>(name));
  }
  Sizes Integers(const char* name) const override {
    const auto span = Get<ffi::Span<const int64_t>>(name);
    return {span.begin(), span.end()};
  }

 private:
  template <typename T>
  T Get(const char* name) const {
    auto value = dictionary_.get<T>(name);
    if (value.has_error()) {
      throw InvalidArgument(Concat("attribute '", name, "': ", value.error().message()));
    }
    return *value;
  }

  ffi::Dictionary& dictionary_;
};

// Runs a stage and turns whatever it throws into a status that names the operation.
template <typename Stage>
ffi::Error Guarded(const CallSite* site, Stage stage) noexcept {
  auto status = [&](ffi::ErrorCode code, const char* reason) {
    const std::string problem = site ? site->request().operation->Describe() + ": " : "";
    return ffi::Error(code, Concat("jax_cudnn_conv: ", problem, reason));
  };
  try {
    stage();
    return ffi::Error::Success();
  } catch (const InvalidArgument& error) {
    return status(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const Interrupted& error) {
    return status(ffi::ErrorCode::kCancelled, error.what());
  } catch (const std::bad_alloc&) {
    return status(ffi::ErrorCode::kResourceExhausted, "out of host memory");
  } catch (const std::exception& error) {
    return status(ffi::ErrorCode::kInternal, error.what());
  } catch (...) {
    return status(ffi::ErrorCode::kUnknown, "unknown exception");
  }
}

// The operands, the results and the workspace, in that order.
struct CallBuffers {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;

  ffi::AnyBuffer operator[](size_t index) const {
    auto value = [](auto buffer) {
      if (buffer.has_error()) throw InvalidArgument(buffer.error().message());
      return *buffer;
    };
    if (index < operands.size()) return value(operands.get<ffi::AnyBuffer>(index));
    return *value(results.get<ffi::AnyBuffer>(index - operands.size()));
  }
};

Sizes Squeezed(const auto& shape) {
  Sizes sizes(shape.begin(), shape.end());
  std::erase(sizes, 1);
  return sizes;
}

// Throws unless the call's buffers are what its attributes say. They are the same for every
// execution, and so are checked once, before anything is tuned for them.
void CheckBuffers(const CallSite& site, const CallBuffers& buffers) {
  const std::vector<TensorSpec>& tensors = site.buffers();
  const size_t operands = std::ranges::count(tensors, false, &TensorSpec::is_result);
  auto count = [](size_t needed, size_t given, const char* what) {
    if (needed != given) throw InvalidArgument(Concat("the call needs ", needed, what, given));
  };
  count(operands, buffers.operands.size(), " operands, not ");
  count(tensors.size() - operands + 1, buffers.results.size(), " results, not ");
  const Request& request = site.request();
  const int64_t workspace = buffers[tensors.size()].size_bytes();
  Require(workspace / request.operation->lanes() >= request.policy.workspace_bytes,
          "the workspace buffer is smaller than its attribute says");
  constexpr ffi::DataType kTypes[] = {ffi::F16, ffi::BF16, ffi::F32, ffi::F64, ffi::PRED, ffi::S8};
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (buffers[i].element_type() != kTypes[static_cast<int>(tensors[i].dtype)] ||
        !std::ranges::equal(Squeezed(buffers[i].dimensions()), Squeezed(tensors[i].shape))) {
      throw InvalidArgument(
          Concat("the buffer for ", tensors[i].name, " has another shape or dtype"));
    }
  }
}

ffi::ErrorOr<std::unique_ptr<CallSite>> MakeSite(Reader read, ffi::Dictionary attributes) {
  std::unique_ptr<CallSite> site;
  const ffi::Error status = Guarded(nullptr, [&] {
    site = std::make_unique<CallSite>(ReadRequest(read, FfiAttributes(attributes)));
  });
  if (status.failure()) return ffi::Unexpected(status);
  return site;
}

Buffers AddressesOf(const CallSite& site, const CallBuffers& given) {
  const std::vector<TensorSpec>& tensors = site.buffers();
  Buffers buffers{{}, given[tensors.size()].untyped_data()};
  for (size_t i = 0; i < tensors.size(); ++i) {
    buffers.tensors[tensors[i].slot] = given[i].untyped_data();
  }
  return buffers;
}

ffi::Error FindSitesPlan(CallSite* site, int32_t ordinal, CUstream stream,
                         ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
                         ffi::RemainingRets results, ffi::Dictionary) {
  return Guarded(site, [&] {
    if (site->on(ordinal)) return;
    CheckBuffers(*site, {operands, results});
    auto allocate = [&](size_t bytes) {
      // XLA refuses an explicit alignment here, but aligns to 256 bytes anyway.
      void* memory = scratch.Allocate(bytes).value_or(nullptr);
      JCC_CUDA(StreamSynchronize, stream);  // Queued work may still use what XLA has freed.
      return memory;
    };
    site->Hold(ordinal, FindOrTunePlan(ordinal, site->request(), stream, allocate),
               AddressesOf(*site, {operands, results}), stream);
  });
}

ffi::Error LaunchSitesPlan(CallSite* site, int32_t ordinal, CUstream stream,
                           ffi::ScratchAllocator scratch, ffi::RemainingArgs operands,
                           ffi::RemainingRets results, ffi::Dictionary) {
  return Guarded(site, [&] {
    static const bool poisons = IsSwitchedOn("JAX_CUDNN_CONV_POISON");
    CallSite::OnDevice* here = site->on(ordinal);
    if (!here) throw Failure("XLA executed the call without initializing it");
    const CallBuffers given{operands, results};
    auto from_xla = [&](size_t bytes) { return scratch.Allocate(bytes).value_or(nullptr); };
    here->staging.Launch(AddressesOf(*site, given), stream, from_xla, [&](const Buffers& usable) {
      if (poisons)
        Poison(site->tensors(), usable, given[site->buffers().size()].size_bytes(), stream);
      here->plan->engine->Launch(stream, usable);
    });
    ++here->plan->launches;
  });
}

template <ffi::ExecutionStage stage>
auto BindSite() {
  return ffi::Ffi::Bind<stage>()
      .template Ctx<ffi::State<CallSite>>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Ctx<ffi::PlatformStream<CUstream>>()
      .template Ctx<ffi::ScratchAllocator>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs();
}

XLA_FFI_DEFINE_HANDLER(kInitialize, FindSitesPlan, BindSite<ffi::ExecutionStage::kInitialize>(),
                       {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER(kExecute, LaunchSitesPlan, BindSite<ffi::ExecutionStage::kExecute>(),
                       {ffi::Traits::kCmdBufferCompatible});

}  // namespace

XLA_FFI_Error* Instantiate(Reader read, XLA_FFI_CallFrame* frame) {
  auto make = [read](ffi::Dictionary attributes) { return MakeSite(read, attributes); };
  return ffi::Ffi::BindInstantiate()
      .Attrs()
      .To(make, {ffi::Traits::kCmdBufferCompatible})
      ->Call(frame);
}
XLA_FFI_Error* Initialize(XLA_FFI_CallFrame* frame) { return kInitialize(frame); }
XLA_FFI_Error* Execute(XLA_FFI_CallFrame* frame) { return kExecute(frame); }

XLA_FFI_TypeId* StateId() { return &CallSite::id; }
XLA_FFI_TypeInfo* StateInfo() {
  static XLA_FFI_TypeInfo info = ffi::MakeTypeInfo<CallSite>();
  return &info;
}

}  // namespace jcc
