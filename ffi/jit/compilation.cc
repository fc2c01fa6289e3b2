#include "jit/compilation.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace jcc::jit {
namespace {

// Runs jobs in the order of their arrival, in threads that last for as long as there are any.
class Queue {
 public:
  std::future<std::string> Add(std::function<std::string()> work, const HeadStart* head_start) {
    const std::lock_guard lock(mutex_);
    if (stopped_) return std::async(std::launch::deferred, std::move(work));
    AddThread();
    std::list<Job>& jobs = head_start ? early_ : jobs_;
    jobs.push_back({std::packaged_task<std::string()>(std::move(work)), head_start});
    return jobs.back().task.get_future();
  }

  void Hurry(const HeadStart* head_start) {
    const std::lock_guard lock(mutex_);
    for (auto next = early_.begin(); next != early_.end();) {
      const auto job = next++;
      if (job->head_start != head_start) continue;
      AddThread();
      jobs_.splice(jobs_.end(), early_, job);
    }
  }

  void Drop(const HeadStart* head_start) {
    const std::lock_guard lock(mutex_);
    early_.remove_if([&](const Job& job) { return job.head_start == head_start; });
  }

  void Stop() {
    std::unique_lock lock(mutex_);
    stopped_ = true;
    jobs_.clear();
    early_.clear();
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
  struct Job {
    std::packaged_task<std::string()> task;
    const HeadStart* head_start;
  };

  void AddThread() {
    // The tuner needs a core, or its times would be the host's.
    if (threads_ >= std::max(cores_ - 1, 1)) return;
    std::thread([this] { Serve(); }).detach();
    ++threads_;
  }

  void Serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return pauses_ == 0; });
      // XLA is compiling too while there are early jobs.
      const bool has_room = running_ < std::max(cores_ / 2, 1);
      std::list<Job>& jobs = jobs_.empty() && has_room ? early_ : jobs_;
      if (jobs.empty()) break;
      auto job = std::move(jobs.front().task);
      jobs.pop_front();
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

  const int cores_ = std::thread::hardware_concurrency();
  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Job> jobs_, early_;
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

HeadStart::~HeadStart() { TheQueue().Drop(this); }
void HeadStart::Hurry() const { TheQueue().Hurry(this); }

std::future<std::string> CompileLater(const Recipe& recipe, int capability,
                                      const HeadStart* head_start) {
  return TheQueue().Add([=] { return Compile(recipe, capability); }, head_start);
}

void RunSoon(std::function<void()> job) {
  TheQueue().Add([job = std::move(job)] { return job(), std::string(); }, nullptr);
}

void StopCompiling() { TheQueue().Stop(); }

}  // namespace jcc::jit
