// A thread's turn at tuning on a device. It has a clock, and Ctrl-C ends it.
#pragma once

#include <chrono>
#include <mutex>

#include "base/interruption.h"
#include "runtime/device.h"

namespace jcc {

// When each phase of a tuning stops taking on more work, in seconds from its start. That leaves
// time to end within 30. A search without timing ignores them, so as to be reproducible.
inline constexpr double kPlanningSeconds = 8, kCompilingSeconds = 14;
inline constexpr double kFirstLookSeconds = 20, kFinalSeconds = 25;

class Turn {
 public:
  // Waits until no other thread has one, so that two tuners never time against each other.
  explicit Turn(Device& device) : lock_(device.tuning) { current_ = this; }
  ~Turn() { current_ = nullptr; }

  static bool IsMine() { return current_ != nullptr; }

  // How long this thread's turn has lasted. Throws Interrupted after Ctrl-C.
  static double Seconds() {
    current_->watch_.Check();
    return std::chrono::duration<double>(Clock::now() - current_->start_).count();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static inline thread_local const Turn* current_ = nullptr;

  const InterruptionWatch watch_{cuda::CountDevices()};
  const std::lock_guard<std::mutex> lock_;
  const Clock::time_point start_ = Clock::now();
};

}  // namespace jcc
