// Notices Ctrl-C. Python's own handler only sets a flag, which it cannot look at while XLA runs.
#pragma once

#include <cstdint>

namespace jcc {

// Whether Ctrl-C will raise KeyboardInterrupt. A program with a handler of its own may mean to
// finish its step first, so for that nothing is cut short.
void SetInterruptible(bool interruptible);

// While there is one, SIGINT is counted on its way to the process's handler.
class InterruptionWatch {
 public:
  // With several GPUs it notices nothing. XLA's threads for them meet after the initialize stage,
  // and abort the process if one has failed on the way. No thread can know that none is there yet.
  explicit InterruptionWatch(int gpus);
  InterruptionWatch(const InterruptionWatch&) = delete;
  InterruptionWatch& operator=(const InterruptionWatch&) = delete;
  ~InterruptionWatch();

  // Throws Interrupted if one has arrived since the watch began.
  void Check() const;

 private:
  const uint32_t signals_at_start_;
};

}  // namespace jcc
