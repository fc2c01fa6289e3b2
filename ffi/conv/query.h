// What a source of engines is asked for.
#pragma once

#include "conv/problem.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/policy.h"

namespace jcc {

struct Query {
  Problem problem;
  Policy policy;
  const Code& stored;  // It need not be compiled again.
  Device& device;
  // Whether other engines exist, so that slow ones are not worth building.
  bool has_rivals = false;
  bool has_favourite = false;  // Among them. See `Offer`.
};

}  // namespace jcc
