// What the process has done so far, for tests and bug reports.
#pragma once

#include <atomic>
#include <cstdint>

namespace jcc::counters {

inline std::atomic<int64_t> trials = 0;        // Runs of an engine, to check or to time it.
inline std::atomic<int64_t> compilations = 0;  // By NVRTC, for us or for cuDNN.

}  // namespace jcc::counters
