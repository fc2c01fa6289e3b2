// Runs a specialised kernel on the CPU, a block at a time, with a coroutine for each thread.
#include <setjmp.h>
#include <ucontext.h>

#include MAIN_FILE

using namespace jcc;

namespace {

constexpr int kMaxThreads = 1024, kStackBytes = 1 << 16;
jmp_buf scheduler, paused[kMaxThreads];
enum { kNew, kPaused, kFinished } states[kMaxThreads];
char stacks[kMaxThreads][kStackBytes];
unsigned block_threads;

// Runs a thread up to its next barrier. Only its start goes through a context, as a switch of those
// makes a system call, which would be most of the time.
void Resume(void (*entry)()) {
  if (_setjmp(scheduler)) return;
  if (states[threadIdx.x] == kPaused) _longjmp(paused[threadIdx.x], 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stacks[threadIdx.x], 0, kStackBytes};
  start.uc_link = nullptr;
  makecontext(&start, entry, 0);
  setcontext(&start);
}

// The last to arrive runs on at once, ahead of the others, which shows up a missing barrier.
struct Barrier {
  unsigned arrivals = 0;

  void Wait(unsigned threads) {
    const unsigned goal = (arrivals++ / threads + 1) * threads;
    while (arrivals < goal) Yield();
  }
} block_barrier, warp_barriers[kMaxThreads / 32], warpgroup_barriers[kMaxThreads / 128];

template <typename Kernel>
void Launch(long long blocks, unsigned threads, Kernel kernel) {
  static Kernel* running;
  running = &kernel;
  block_threads = threads;
  block_barrier = {};
  void (*entry)() = [] {
    (*running)();
    states[threadIdx.x] = kFinished;
    _longjmp(scheduler, 1);
  };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (unsigned t = 0; t < threads; ++t) states[t] = kNew;
    for (bool waiting = true; waiting;) {
      waiting = false;
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
        if (states[threadIdx.x] != kFinished) Resume(entry);
        waiting |= states[threadIdx.x] != kFinished;
      }
    }
  }
}

}  // namespace

void Yield() {
  states[threadIdx.x] = kPaused;
  if (!_setjmp(paused[threadIdx.x])) _longjmp(scheduler, 1);
}
void __syncthreads() { block_barrier.Wait(block_threads); }
bool __syncthreads_or(bool condition) {
  static bool any;
  any |= condition;
  __syncthreads();
  const bool result = any;
  __syncthreads();
  any = false;
  __syncthreads();
  return result;
}
void SyncWarp() { warp_barriers[threadIdx.x / 32].Wait(32); }
void SyncWarpgroup() { warpgroup_barriers[threadIdx.x / 128].Wait(128); }

// A pointer that suits any parameter.
struct Pointer {
  void* address;

  template <typename T>
  operator T*() const {
    return static_cast<T*>(address);
  }
};

extern "C" __attribute__((visibility("default"))) void run(Pointer* tensors, Pointer workspace) {
#include "launches.inc"
}
