// The requests of call sites that XLA has compiled but not yet run, in program order. They tell the
// tuner what it will be asked for next.
#pragma once

#include <functional>
#include <list>
#include <vector>

#include "runtime/request.h"

namespace jcc {

// Keeps a request, which must outlive it, in the backlog.
class BacklogEntry {
 public:
  explicit BacklogEntry(const Request& request);
  BacklogEntry(const BacklogEntry&) = delete;
  BacklogEntry& operator=(const BacklogEntry&) = delete;
  ~BacklogEntry();

 private:
  std::list<const Request*>::iterator place_;
};

// The next few distinct requests that are `wanted`, after the very object that an entry keeps.
std::vector<Request> RequestsAfter(const Request& request,
                                   const std::function<bool(const Request&)>& wanted);

// How many distinct requests of all the programs are `wanted`.
size_t CountRequests(const std::function<bool(const Request&)>& wanted);

}  // namespace jcc
