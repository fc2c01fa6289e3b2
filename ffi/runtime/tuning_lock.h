// The lock that a thread holds while it tunes on a device. It times the tuning, and notices Ctrl-C.
#pragma once

#include <chrono>
#include <mutex>

#include "base/interruption.h"
#include "runtime/device.h"

namespace jcc {

// When each phase of a tuning stops taking on more work, in seconds from its start. That leaves
// time to end within 30. A search without timing ignores them, so as to be reproducible.
inline constexpr double kPlanningSeconds = 8, kCompilingSeconds = 14;
inline constexpr double kScreeningSeconds = 20, kFinalSeconds = 25;

class TuningLock {
 public:
  // Waits until no other thread holds it, so that two tuners never time against each other.
  explicit TuningLock(Device& device) : lock_(device.tuning) { current_ = this; }
  ~TuningLock() { current_ = nullptr; }

  static bool IsMine() { return current_ != nullptr; }

  // How long this thread has held the lock. Throws Interrupted after Ctrl-C.
  static double Seconds() {
    current_->watch_.Check();
    return std::chrono::duration<double>(Clock::now() - current_->start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static inline thread_local const TuningLock* current_ = nullptr;

  const InterruptionWatch watch_{cuda::CountDevices()};
  const std::lock_guard<std::mutex> lock_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace jcc
