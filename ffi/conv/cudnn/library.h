// The cuDNN that JAX has loaded, and an owner for its handles.
#pragma once

#include <cuda.h>
#include <cudnn.h>

#include <mutex>

#include "base/shared_library.h"

namespace jcc::cudnn {

struct Library {
  const SharedLibrary library{"libcudnn.so.9"};

  JCC_SYMBOL(Create, cudnnCreate);
  JCC_SYMBOL(Destroy, cudnnDestroy);
  JCC_SYMBOL(GetCudartVersion, cudnnGetCudartVersion);
  JCC_SYMBOL(GetErrorString, cudnnGetErrorString);
  JCC_SYMBOL(GetVersion, cudnnGetVersion);
  JCC_SYMBOL(SetStream, cudnnSetStream);
};

const Library& Api();

// A handle on the current device. cuDNN's handles and plans are not safe for concurrent use, so
// this one is lent to one thread at a time.
class Handle {
 public:
  Handle();
  Handle(const Handle&) = delete;
  Handle& operator=(const Handle&) = delete;
  ~Handle();

  struct Lease {
    std::unique_lock<std::mutex> lock;
    cudnnHandle_t handle;
  };
  Lease Borrow(CUstream stream);

 private:
  std::mutex mutex_;
  cudnnHandle_t handle_;
};

// A handle lends its own streams to whatever is being captured, and is busy for as long as that
// takes. So the thread that holds the tuning lock has its own.
struct Handles {
  Handle tuning, launch;

  // The handles are made on first use, for which that device's context must be current. They are
  // never destroyed.
  static Handles& Of(int ordinal);
};

}  // namespace jcc::cudnn
