// The part of the CUDA driver API that we use, and owners for its objects. The driver, unlike the
// runtime, has one binary interface for CUDA 12 and 13.
#pragma once

#include <cuda.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>

#include "base/shared_library.h"

namespace jcc::cuda {

struct Driver {
  const SharedLibrary library{"libcuda.so.1"};

  JCC_SYMBOL(GetErrorString, cuGetErrorString);
  JCC_SYMBOL(CtxGetDevice, cuCtxGetDevice);
  JCC_SYMBOL(CtxPushCurrent, cuCtxPushCurrent_v2);
  JCC_SYMBOL(CtxPopCurrent, cuCtxPopCurrent_v2);
  JCC_SYMBOL(DeviceGet, cuDeviceGet);
  JCC_SYMBOL(DeviceGetAttribute, cuDeviceGetAttribute);
  JCC_SYMBOL(DeviceGetCount, cuDeviceGetCount);
  JCC_SYMBOL(DeviceGetName, cuDeviceGetName);
  JCC_SYMBOL(DriverGetVersion, cuDriverGetVersion);
  JCC_SYMBOL(EventCreate, cuEventCreate);
  JCC_SYMBOL(EventDestroy, cuEventDestroy_v2);
  JCC_SYMBOL(EventElapsedTime, cuEventElapsedTime);  // Not _v2, which drivers before 12.8 lack.
  JCC_SYMBOL(EventRecord, cuEventRecord);
  JCC_SYMBOL(EventSynchronize, cuEventSynchronize);
  JCC_SYMBOL(FuncSetAttribute, cuFuncSetAttribute);
  JCC_SYMBOL(GraphDestroy, cuGraphDestroy);
  JCC_SYMBOL(GraphGetNodes, cuGraphGetNodes);
  JCC_SYMBOL(LaunchHostFunc, cuLaunchHostFunc);
  JCC_SYMBOL(LaunchKernel, cuLaunchKernel);
  JCC_SYMBOL(MemAlloc, cuMemAlloc_v2);
  JCC_SYMBOL(MemAllocAsync, cuMemAllocAsync);
  JCC_SYMBOL(MemFree, cuMemFree_v2);
  JCC_SYMBOL(MemFreeAsync, cuMemFreeAsync);
  JCC_SYMBOL(MemFreeHost, cuMemFreeHost);
  JCC_SYMBOL(MemGetInfo, cuMemGetInfo_v2);
  JCC_SYMBOL(MemHostAlloc, cuMemHostAlloc);
  JCC_SYMBOL(Memcpy2DAsync, cuMemcpy2DAsync_v2);
  JCC_SYMBOL(MemcpyDtoDAsync, cuMemcpyDtoDAsync_v2);
  JCC_SYMBOL(MemcpyDtoHAsync, cuMemcpyDtoHAsync_v2);
  JCC_SYMBOL(MemsetAsync, cuMemsetD8Async);
  JCC_SYMBOL(MemcpyHtoDAsync, cuMemcpyHtoDAsync_v2);
  JCC_SYMBOL(ModuleGetFunction, cuModuleGetFunction);
  JCC_SYMBOL(ModuleLoadData, cuModuleLoadData);
  JCC_SYMBOL(ModuleUnload, cuModuleUnload);
  JCC_SYMBOL(OccupancyMaxActiveBlocks, cuOccupancyMaxActiveBlocksPerMultiprocessor);
  JCC_SYMBOL(StreamBeginCapture, cuStreamBeginCapture_v2);
  JCC_SYMBOL(StreamCreate, cuStreamCreate);
  JCC_SYMBOL(StreamDestroy, cuStreamDestroy_v2);
  JCC_SYMBOL(StreamEndCapture, cuStreamEndCapture);
  JCC_SYMBOL(StreamGetCtx, cuStreamGetCtx);
  JCC_SYMBOL(StreamIsCapturing, cuStreamIsCapturing);
  JCC_SYMBOL(StreamSynchronize, cuStreamSynchronize);
  JCC_SYMBOL(StreamWaitEvent, cuStreamWaitEvent);
  JCC_SYMBOL(TensorMapEncodeTiled, cuTensorMapEncodeTiled);
};

const Driver& Api();

void Check(CUresult result, const char* call);
#define JCC_CUDA(call, ...) ::jcc::cuda::Check(::jcc::cuda::Api().call(__VA_ARGS__), "cu" #call)

template <auto destroy>
struct Deleter {
  void operator()(auto* object) const { (Api().*destroy)(object); }
};
template <typename Handle, auto destroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, Deleter<destroy>>;

using Stream = Owner<CUstream, &Driver::StreamDestroy>;
using Event = Owner<CUevent, &Driver::EventDestroy>;

Stream MakeStream();
Event MakeEvent();

inline CUdeviceptr Address(const void* memory) { return reinterpret_cast<CUdeviceptr>(memory); }

// Memory in the order of `stream`, which must outlive it, or null if the GPU has none.
std::shared_ptr<void> Allocate(size_t bytes, CUstream stream);

// Pinned host memory that kernels can address, or null if the host has none. Freeing it waits for
// the whole GPU.
std::shared_ptr<void> AllocateOnHost(size_t bytes, CUstream stream);

struct Rows {
  char* start;
  size_t pitch;
};
// Copies `width` bytes of each of `count` rows, within the device.
void CopyRows(Rows to, Rows from, size_t width, size_t count, CUstream stream);

// Captures what `enqueue` puts on `stream` as a CUDA graph, and returns how many kernels, copies
// and fills that has. Nothing runs: CUPTI can corrupt memory when a graph is launched, and we
// cannot tell whether a profiler is attached. So only XLA, which can, launches graphs.
size_t CountNodes(CUstream stream, const std::function<void()>& enqueue);

// Holds the stream back until `enqueue` returns, so that its work runs without gaps for the host.
void EnqueueAtOnce(CUstream stream, const std::function<void()>& enqueue);

bool IsCapturing(CUstream stream);

// The number of GPUs that this process can see.
int CountDevices();

// The current context's device.
CUdevice CurrentDevice();

// Makes a stream's context current for a scope.
class ScopedContext {
 public:
  explicit ScopedContext(CUstream stream);
  ScopedContext(const ScopedContext&) = delete;
  ScopedContext& operator=(const ScopedContext&) = delete;
  ~ScopedContext();
};

// $JAX_CUDNN_CONV_CAPABILITY, such as 80 for "8.0", lets a GPU pass for an older one, to try what
// that would run. Throws InvalidArgument if it is no capability.
std::optional<int> PretendedCapability();

// Whether NVIDIA_TF32_OVERRIDE=0 is set, which cuDNN and cuBLAS obey whatever a program asks for.
bool IsTf32SwitchedOff();

}  // namespace jcc::cuda
