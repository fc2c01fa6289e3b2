// How the native side fails and warns. Exceptions stop at the handler, which turns them into XLA
// statuses.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <sstream>
#include <stdexcept>
#include <string>

namespace jcc {

// The caller asked for something malformed or impossible.
struct InvalidArgument : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// CUDA or cuDNN failed.
struct Failure : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The user pressed Ctrl-C. It is no Failure, so that nothing tries the next engine instead.
struct Interrupted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

inline void Require(bool condition, const char* rule) {
  if (!condition) throw InvalidArgument(rule);
}

// The enumerator whose index is that of `name` in `names`.
template <typename Enum>
Enum Parse(const auto& names, std::string_view name, const char* what) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw InvalidArgument(Concat("unknown ", what, " '", name, "'"));
  return static_cast<Enum>(found - names.begin());
}

// Goes to stderr because XLA's threads must not wait for the GIL.
inline void Warn(const std::string& message) {
  std::fprintf(stderr, "jax_cudnn_conv: warning: %s\n", message.c_str());
}

inline bool IsSwitchedOn(const char* variable) {
  const char* value = std::getenv(variable);
  return value && std::string_view(value) == "1";
}

// Writes to stderr if JAX_CUDNN_CONV_LOG is set. In a bug report, the last line names the engine
// that hung or crashed.
template <typename... Parts>
void Log(const Parts&... parts) {
  static const bool wanted = IsSwitchedOn("JAX_CUDNN_CONV_LOG");
  if (wanted) std::fprintf(stderr, "jax_cudnn_conv: %s\n", Concat(parts...).c_str());
}

inline void WarnOnce(std::atomic_flag& warned, const std::string& message) {
  if (!warned.test_and_set()) Warn(message);
}

}  // namespace jcc
