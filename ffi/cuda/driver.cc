#include "cuda/driver.h"

#include "error.h"

namespace jcc::cuda {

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

GraphExec Capture(CUstream stream, const std::function<void()>& enqueue) {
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
  const Graph graph(captured);
  CUgraphExec exec;
  JCC_CUDA(GraphInstantiate, &exec, graph.get(), 0);
  return GraphExec(exec);
}

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  JCC_CUDA(StreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

int DeviceAttribute(CUdevice_attribute attribute) {
  CUdevice device;
  JCC_CUDA(CtxGetDevice, &device);
  int value;
  JCC_CUDA(DeviceGetAttribute, &value, attribute, device);
  return value;
}

std::string DeviceName() {
  CUdevice device;
  JCC_CUDA(CtxGetDevice, &device);
  char name[256];
  JCC_CUDA(DeviceGetName, name, sizeof name, device);
  return name;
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

}  // namespace jcc::cuda
