// Known operands, and a sample of the results worked out on the host. Some of cuDNN's engines
// accept a problem and then compute something else; this is how the tuner finds them out.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "base/tensor.h"
#include "runtime/engine.h"

namespace jcc {

struct Sample {
  size_t slot;
  int64_t index;  // Into the flattened result.
  double expected;
  double tolerance;

  bool Matches(double actual) const {
    if (std::isnan(expected)) return std::isnan(actual);
    return std::isinf(expected) ? actual == expected : std::abs(actual - expected) <= tolerance;
  }
};

struct ReferenceCheck {
  struct Filling {
    std::vector<char> pattern;  // Repeated to fill the operand.
    int64_t leading_zeros = 0;  // How many of its first elements are zeros instead.
  };
  std::array<Filling, kSlots> operands;
  std::vector<Sample> samples;
};

// One period of an operand. They have either sign and a magnitude from 1/4 to 1, and are exact in
// every dtype.
const std::vector<float>& CheckValues(size_t slot);
// The same values, with another period unless that is 0.
std::vector<float> CheckValues(size_t slot, int64_t period);

inline double CheckValue(size_t slot, int64_t index) {
  const std::vector<float>& values = CheckValues(slot);
  return values[index % values.size()];
}
inline std::vector<char> CheckPattern(size_t slot, DType dtype) {
  return Encode(CheckValues(slot), dtype);
}

}  // namespace jcc
