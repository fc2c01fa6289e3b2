#include "cuda/driver.h"

#include <unistd.h>

#include <cstdlib>
#include <future>
#include <regex>

#include "base/error.h"

namespace jcc::cuda {
namespace {

// Any thread may drop the memory's last owner, even once the driver has shut down.
std::shared_ptr<void> Own(void* memory, CUstream stream, std::function<void()> release) {
  CUcontext context;
  JCC_CUDA(StreamGetCtx, stream, &context);
  return {memory, [context, release](void*) mutable {
            if (Api().CtxPushCurrent(context) != CUDA_SUCCESS) return;
            release();
            Api().CtxPopCurrent(&context);
          }};
}

}  // namespace

const Driver& Api() {
  static const Driver* driver = new Driver;
  return *driver;
}

void Check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* reason = nullptr;
  Api().GetErrorString(result, &reason);
  throw Failure(Concat(call, " failed: ", reason ? reason : "unknown error"));
}

Stream MakeStream() {
  CUstream stream;
  JCC_CUDA(StreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return Stream(stream);
}

Event MakeEvent() {
  CUevent event;
  JCC_CUDA(EventCreate, &event, CU_EVENT_DEFAULT);
  return Event(event);
}

// A memory pool comes first, because cuMemFree waits for the whole device and for its peers. Some
// vGPUs have no pools.
std::shared_ptr<void> Allocate(size_t bytes, CUstream stream) {
  CUdeviceptr address;
  CUresult result = Api().MemAllocAsync(&address, bytes, stream);
  const bool has_pool = result != CUDA_ERROR_NOT_SUPPORTED;
  if (!has_pool) result = Api().MemAlloc(&address, bytes);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  Check(result, has_pool ? "cuMemAllocAsync" : "cuMemAlloc");
  return Own(reinterpret_cast<void*>(address), stream, [=] {
    has_pool ? Api().MemFreeAsync(address, stream) : Api().MemFree(address);
    Api().StreamSynchronize(stream);  // Only now does the driver's pool shrink.
  });
}

std::shared_ptr<void> AllocateOnHost(size_t bytes, CUstream stream) {
  // Linux would kill a process rather than refuse to pin more than it has.
  if (bytes / getpagesize() > static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) / 2) return nullptr;
  void* memory;
  const CUresult result = Api().MemHostAlloc(&memory, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
  if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
  Check(result, "cuMemHostAlloc");
  return Own(memory, stream, [=] {
    Api().StreamSynchronize(stream);
    Api().MemFreeHost(memory);
  });
}

void CopyRows(Rows to, Rows from, size_t width, size_t count, CUstream stream) {
  if (to.pitch == width && from.pitch == width) {
    JCC_CUDA(MemcpyDtoDAsync, Address(to.start), Address(from.start), width * count, stream);
    return;
  }
  CUDA_MEMCPY2D copy{};
  copy.srcMemoryType = copy.dstMemoryType = CU_MEMORYTYPE_DEVICE;
  copy.srcDevice = Address(from.start), copy.srcPitch = from.pitch;
  copy.dstDevice = Address(to.start), copy.dstPitch = to.pitch;
  copy.WidthInBytes = width, copy.Height = count;
  JCC_CUDA(Memcpy2DAsync, &copy, stream);
}

size_t CountNodes(CUstream stream, const std::function<void()>& enqueue) {
  using Graph = Owner<CUgraph, &Driver::GraphDestroy>;
  CUgraph captured = nullptr;
  // Relaxed, because an engine's first launch may load code or set up a library.
  JCC_CUDA(StreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  try {
    enqueue();
  } catch (...) {
    Api().StreamEndCapture(stream, &captured);
    const Graph abandoned(captured);
    throw;
  }
  JCC_CUDA(StreamEndCapture, stream, &captured);
  size_t count = 0;
  JCC_CUDA(GraphGetNodes, Graph(captured).get(), nullptr, &count);
  return count;
}

void EnqueueAtOnce(CUstream stream, const std::function<void()>& enqueue) {
  // The wait has a limit, since `enqueue` may itself wait for the stream, as when its queue is
  // full.
  auto wait = [](void* data) {
    const std::unique_ptr<std::future<void>> enqueued(static_cast<std::future<void>*>(data));
    enqueued->wait_for(std::chrono::milliseconds(20));
  };
  std::promise<void> promise;  // Its destructor ends the wait.
  JCC_CUDA(LaunchHostFunc, stream, wait, new std::future<void>(promise.get_future()));
  enqueue();
}

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  JCC_CUDA(StreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

int CountDevices() {
  int count;
  JCC_CUDA(DeviceGetCount, &count);
  return count;
}

CUdevice CurrentDevice() {
  CUdevice device;
  JCC_CUDA(CtxGetDevice, &device);
  return device;
}

ScopedContext::ScopedContext(CUstream stream) {
  CUcontext context;
  JCC_CUDA(StreamGetCtx, stream, &context);
  JCC_CUDA(CtxPushCurrent, context);
}

ScopedContext::~ScopedContext() {
  CUcontext popped;
  Api().CtxPopCurrent(&popped);
}

std::optional<int> PretendedCapability() {
  const char* text = std::getenv("JAX_CUDNN_CONV_CAPABILITY");
  if (!text || !*text) return std::nullopt;
  std::cmatch parts;
  const std::regex form(R"(\s*(?:sm_?)?([5-9]|1\d)[.,]?(\d)\s*)", std::regex::icase);
  if (!std::regex_match(text, parts, form)) {
    throw InvalidArgument(Concat("JAX_CUDNN_CONV_CAPABILITY must be a compute capability such as ",
                                 "8.0, but it is '", text, "'"));
  }
  return std::stoi(parts.str(1) + parts.str(2));
}

bool IsTf32SwitchedOff() {
  const char* text = std::getenv("NVIDIA_TF32_OVERRIDE");
  std::string word;
  std::istringstream(text ? text : "") >> word;
  return word == "0";
}

}  // namespace jcc::cuda
