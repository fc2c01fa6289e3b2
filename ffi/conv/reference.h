// A few elements of a pass, worked out on the host.
#pragma once

#include <optional>

#include "conv/problem.h"
#include "runtime/reference_check.h"

namespace jcc {

// The operands are random, as zeros would hide errors and draw less power than real data. Many of
// the samples lie on the result's edges. They catch wrong or missing terms, and allow for any
// rounding.
ReferenceCheck RandomCheck(const Problem& problem);

// Checks a region's sums. Every pixel of an operand is alike, so the host need only work out the
// result once for each set of taps that the edges leave. Empty without sums, or with very many such
// sets.
std::optional<ReferenceCheck> SumsCheck(const Problem& problem);

// Terms of one sign and size show how much of a long sum an engine loses. The one sample's
// tolerance is the result's rounding. Empty if the weight gradient has no terms.
std::optional<ReferenceCheck> UniformCheck(const Problem& weight_gradient);

}  // namespace jcc
