// What one custom call asks for.
#pragma once

#include <memory>
#include <string>

#include "runtime/attributes.h"
#include "runtime/engine.h"
#include "runtime/operation.h"

namespace jcc {

// Makes an operation from a call's attributes, or throws InvalidArgument.
using Reader = std::shared_ptr<const Operation> (*)(const Attributes& attributes);

struct Request {
  std::shared_ptr<const Operation> operation;
  Policy policy;
  std::string key;              // Requests with equal keys share a plan.
  std::string cache_directory;  // Empty if the tuning cache is off.
};

// jax_cudnn_conv/_runtime/custom_call.py writes the attributes that every operation has.
Request ReadRequest(Reader read, const Attributes& attributes);

// XLA does not pass its own switches for determinism on to a custom call, so we read them. `flags`
// is a value of XLA_FLAGS: the flags themselves, or the name of a file that holds them.
bool AsksForDeterminism(const std::string& flags);

// Like XLA, this reads the environment once.
bool XlaIsDeterministic();

}  // namespace jcc
