#include "base/interruption.h"

#include <signal.h>

#include <atomic>
#include <mutex>

#include "base/error.h"

namespace jcc {
namespace {

std::atomic<bool> is_interruptible = false;
std::atomic<uint32_t> signals = 0;

std::mutex mutex;
int watches = 0;
struct sigaction replaced;

void CountAndPassOn(int number) {
  ++signals;
  replaced.sa_handler(number);
}

struct sigaction CurrentAction() {
  struct sigaction action;
  sigaction(SIGINT, nullptr, &action);
  return action;
}

// Python's signal handler takes one argument.
bool IsPlainHandler(const struct sigaction& action) {
  return !(action.sa_flags & SA_SIGINFO) && action.sa_handler != SIG_DFL &&
         action.sa_handler != SIG_IGN && action.sa_handler != CountAndPassOn;
}

}  // namespace

void SetInterruptible(bool interruptible) { is_interruptible = interruptible; }

InterruptionWatch::InterruptionWatch(int gpus) : signals_at_start_(signals) {
  const std::lock_guard lock(mutex);
  ++watches;
  if (struct sigaction action = CurrentAction();
      is_interruptible && gpus == 1 && IsPlainHandler(action)) {
    replaced = action;
    action.sa_handler = CountAndPassOn;
    sigaction(SIGINT, &action, nullptr);
  }
}

InterruptionWatch::~InterruptionWatch() {
  const std::lock_guard lock(mutex);
  if (--watches == 0 && CurrentAction().sa_handler == CountAndPassOn) {
    sigaction(SIGINT, &replaced, nullptr);
  }
}

void InterruptionWatch::Check() const {
  if (signals != signals_at_start_) throw Interrupted("tuning was interrupted");
}

}  // namespace jcc
