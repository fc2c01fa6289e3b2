// How an operation's engine is to be chosen.
#pragma once

#include <string>
#include <string_view>

#include "runtime/engine.h"

namespace jcc {

struct Policy {
  bool autotune;
  bool deterministic;  // Rules out `autotune`, and atomics even in an engine that is named.
  std::string engine;  // "auto", the source "cudnn" or "kernel", or one engine's name.
  int64_t workspace_bytes;

  bool names_one_engine() const { return engine.find('/') != std::string::npos; }
  bool AdmitsSource(std::string_view source) const {
    if (!names_one_engine()) return engine == "auto" || engine == source;
    return IsOurs(engine) == (source == "kernel");
  }
  bool Admits(std::string_view source, std::string_view name) const {
    return names_one_engine() ? engine == name : AdmitsSource(source);
  }
};

}  // namespace jcc
