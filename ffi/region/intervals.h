// Interval arithmetic, for the tuner's reference check of a region.
//
// A region may be ill-conditioned or jump, so no fixed tolerance would do. Each value is instead an
// interval that holds whatever an engine may rightly compute.
#pragma once

#include <cmath>
#include <vector>

#include "region/region.h"
#include "runtime/reference_check.h"

namespace jcc::region {

struct Interval {
  double low, high;  // Both are NaN if the value must be. With all numbers between, it may be.
};
constexpr Interval kUnknown{-INFINITY, INFINITY};

Interval Rounded(Interval value, DType dtype);
Interval Apply(const Operator& op, Interval a, Interval b, Interval c);

// Adds none if the value could be anything.
void AddSample(ReferenceCheck& check, size_t slot, int64_t index, Interval value);

// So many terms of a sum, which are all alike.
struct Terms {
  int64_t count;
  Interval value;
};
// Adds a sample for element `index` of each of the region's sums, from its terms.
void AddSumSamples(ReferenceCheck& check, const Region& region, int64_t index,
                   const std::vector<std::vector<Terms>>& terms);

}  // namespace jcc::region
