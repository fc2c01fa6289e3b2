// The requests of call sites that XLA has compiled but not yet run, in program order. They tell the
// tuner what it will be asked for next.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "runtime/request.h"

namespace jcc {

// Keeps a request, which must outlive it, in the compile queue.
class CompileQueueEntry {
 public:
  explicit CompileQueueEntry(const Request& request);
  CompileQueueEntry(const CompileQueueEntry&) = delete;
  CompileQueueEntry& operator=(const CompileQueueEntry&) = delete;
  ~CompileQueueEntry();

 private:
  std::list<const Request*>::iterator place_;
};

// The next few distinct requests that are `wanted` and follow `request` in the queue. That must be
// the object that a CompileQueueEntry was given, and not a copy.
std::vector<Request> RequestsAfter(const Request& request,
                                   const std::function<bool(const Request&)>& wanted);

// How many distinct requests of all the programs are `wanted`.
size_t CountRequests(const std::function<bool(const Request&)>& wanted);

}  // namespace jcc
