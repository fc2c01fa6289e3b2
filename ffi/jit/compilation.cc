#include "jit/compilation.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

namespace jcc::jit {
namespace {

// Runs jobs in the order of their arrival, in threads that last for as long as there are any.
class Queue {
 public:
  std::future<std::string> Add(std::function<std::string()> work) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return std::async(std::launch::deferred, std::move(work));
    // The tuner needs a core, or its times would be the host's.
    if (threads_ < std::max<int>(std::thread::hardware_concurrency() - 1, 1)) {
      std::thread([this] { Serve(); }).detach();
      ++threads_;
    }
    return jobs_.emplace_back(std::move(work)).get_future();
  }

  void Stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    jobs_.clear();
    changed_.wait(lock, [&] { return threads_ == 0; });
  }

  // Lets the running jobs end, and starts no more until Resume.
  void Pause() {
    std::unique_lock lock(mutex_);
    ++pauses_;
    changed_.wait(lock, [&] { return running_ == 0; });
  }

  void Resume() {
    const std::lock_guard lock(mutex_);
    --pauses_;
    changed_.notify_all();
  }

 private:
  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return pauses_ == 0; });
      if (jobs_.empty()) break;
      auto job = std::move(jobs_.front());
      jobs_.pop_front();
      ++running_;
      lock.unlock();
      job();
      lock.lock();
      --running_;
      changed_.notify_all();
    }
    --threads_;
    changed_.notify_all();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::packaged_task<std::string()>> jobs_;
  int threads_ = 0, running_ = 0, pauses_ = 0;
  bool stopped_ = false;
};

// NVRTC takes its locks again at exit, so no thread may be inside it at a fork. The child has none
// of our threads, and starts afresh.
Queue& TheQueue() {
  static Queue* queue = new Queue;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { queue->Pause(); }, [] { queue->Resume(); }, [] { queue = new Queue; });
  return *queue;
}

}  // namespace

std::future<std::string> CompileLater(const Recipe& recipe, int capability) {
  return TheQueue().Add([=] { return Compile(recipe, capability); });
}

void StopCompiling() { TheQueue().Stop(); }

}  // namespace jcc::jit
