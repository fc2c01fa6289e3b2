// Single flight: of the threads that want one key, the first computes its value and the rest wait.
#pragma once

#include <chrono>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>

namespace jcc {

template <typename Value>
class SingleFlight {
 public:
  using Held = std::shared_ptr<const Value>;

  // Returns `follow(value)` if somebody still holds a value that was found for the key, and else
  // `compute()`. While another thread computes, it calls `wait()` now and then, which may throw.
  Held Obtain(const std::string& key, auto compute, auto follow, auto wait) {
    std::unique_lock lock(mutex_);
    while (busy_.contains(key)) {
      finished_.wait_for(lock, std::chrono::milliseconds(50));
      wait();
    }
    if (const Held known = found_[key].lock()) {
      lock.unlock();
      return follow(*known);
    }
    busy_.insert(key);
    lock.unlock();
    try {
      return Finish(key, compute());
    } catch (...) {
      Finish(key, nullptr);
      throw;
    }
  }

 private:
  Held Finish(const std::string& key, Held value) {
    const std::lock_guard lock(mutex_);
    busy_.erase(key);
    found_[key] = value;
    std::erase_if(found_, [](const auto& entry) { return entry.second.expired(); });
    finished_.notify_all();
    return value;
  }

  std::mutex mutex_;
  std::condition_variable finished_;
  std::set<std::string> busy_;
  std::map<std::string, std::weak_ptr<const Value>> found_;
};

}  // namespace jcc
