// Finds the engines that race for a problem: our kernels, and cuDNN's.
#pragma once

#include "conv/problem.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/kernel_engines.h"

namespace jcc {

// What a source of engines is asked for.
struct Query {
  Problem problem;
  Policy policy;
  const Code& stored;  // It need not be compiled again.
  Device& device;
  // Whether other engines exist, so that slow ones are not worth building.
  bool has_rivals = false;
  bool has_favourite = false;  // Among them. See `Support`.
};

Candidates FindCandidates(Query query, const Binaries& binaries);

}  // namespace jcc
