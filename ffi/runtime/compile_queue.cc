#include "runtime/compile_queue.h"

#include <algorithm>
#include <mutex>
#include <set>

namespace jcc {
namespace {

constexpr size_t kMaxUpcoming = 64;

struct CompileQueue {
  std::mutex mutex;
  std::list<const Request*> requests;
};

// The queue is never destroyed, because executables may outlive static objects.
CompileQueue& TheCompileQueue() {
  static CompileQueue* queue = new CompileQueue;
  return *queue;
}

}  // namespace

CompileQueueEntry::CompileQueueEntry(const Request& request) {
  auto& [mutex, requests] = TheCompileQueue();
  const std::lock_guard lock(mutex);
  place_ = requests.insert(requests.end(), &request);
}

CompileQueueEntry::~CompileQueueEntry() {
  auto& [mutex, requests] = TheCompileQueue();
  const std::lock_guard lock(mutex);
  requests.erase(place_);
}

std::vector<Request> RequestsAfter(const Request& request,
                                   const std::function<bool(const Request&)>& wanted) {
  auto& [mutex, requests] = TheCompileQueue();
  const std::lock_guard lock(mutex);
  std::vector<Request> upcoming;
  auto it = std::ranges::find(requests, &request);
  for (; it != requests.end() && upcoming.size() < kMaxUpcoming; ++it) {
    const Request& next = **it;
    if (next.key != request.key && !std::ranges::count(upcoming, next.key, &Request::key) &&
        wanted(next)) {
      upcoming.push_back(next);
    }
  }
  return upcoming;
}

size_t CountRequests(const std::function<bool(const Request&)>& wanted) {
  auto& [mutex, requests] = TheCompileQueue();
  const std::lock_guard lock(mutex);
  std::set<std::string_view> keys;
  for (const Request* request : requests) {
    if (wanted(*request)) keys.insert(request->key);
  }
  return keys.size();
}

}  // namespace jcc
