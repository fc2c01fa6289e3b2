#include "region/intervals.h"

#include <algorithm>

namespace jcc::region {
namespace {

// What one operation in float may lose. The GPU's fast exponential is the worst.
constexpr double kRelativeError = 0x1p-16, kTinyError = 0x1p-100;

bool IsUnknown(Interval v) { return v.low == -INFINITY && v.high == INFINITY; }
bool HasZero(Interval v) { return v.low <= 0 && v.high >= 0; }

Interval Widened(Interval v, double share, double least, double largest) {
  if (std::isnan(v.low) || (std::isinf(v.low) && v.low == v.high)) return v;
  const double size = std::max(-v.low, v.high), error = size > 0 ? share * size + least : 0;
  return size > largest ? kUnknown : Interval{v.low - error, v.high + error};
}

}  // namespace

Interval Rounded(Interval v, DType dtype) {
  if (dtype == DType::kF16) return Widened(v, 0x1p-11, 0x1p-24, 65504);
  return Widened(v, dtype == DType::kBF16 ? 0x1p-8 : 0x1p-23, kTinyError, 0x1p127);
}

// Most operations are monotonic in each argument, and so have their extremes at the corners.
Interval Apply(const Operator& op, Interval a, Interval b, Interval c) {
  if (op.name == "select_n" && a.low == a.high) return a.low ? c : b;
  if (IsUnknown(a) || IsUnknown(b) || IsUnknown(c)) return kUnknown;
  if ((op.name == "div" && HasZero(b)) || (op.name == "pow" && !(a.low > 0)) ||
      (op.name == "rsqrt" && HasZero(a)))
    return kUnknown;
  Interval hull{INFINITY, -INFINITY};
  int nans = 0;
  for (int i = 0; i < 8; ++i) {
    const double value =
        op.on_host(i & 1 ? a.low : a.high, i & 2 ? b.low : b.high, i & 4 ? c.low : c.high);
    nans += std::isnan(value);
    hull = {std::fmin(hull.low, value), std::fmax(hull.high, value)};
  }
  if (nans) return nans == 8 ? Interval{NAN, NAN} : kUnknown;
  if (op.name == "mul" && (HasZero(a) || HasZero(b)) && !std::isfinite(hull.high - hull.low))
    return kUnknown;
  if (op.name == "abs" && HasZero(a)) hull.low = 0;
  if (op.name == "sin" || op.name == "cos")
    hull = {hull.low - (a.high - a.low), hull.high + (a.high - a.low)};
  const bool may_tie = a.low <= b.high && b.low <= a.high && (a.low < a.high || b.low < b.high);
  if ((op.name == "eq" || op.name == "ne") && may_tie) return {0, 1};
  const bool rounds = op.cost > 1 || op.name == "add" || op.name == "sub" || op.name == "mul";
  return rounds ? Widened(hull, kRelativeError, kTinyError, 0x1p127) : hull;
}

void AddSample(ReferenceCheck& check, size_t slot, int64_t index, Interval v) {
  if (std::isnan(v.low) || v.low == v.high) {
    check.samples.push_back({slot, index, v.low, kTinyError});
  } else if (std::isfinite(v.high - v.low)) {
    check.samples.push_back({slot, index, (v.low + v.high) / 2, (v.high - v.low) / 2});
  }
}

void AddSumSamples(ReferenceCheck& check, const Region& region, int64_t index,
                   const std::vector<std::vector<Terms>>& terms) {
  // A thread adds many equal terms in float, whose roundings do not average out.
  constexpr double kSumError = 0x1p-10;
  size_t slot = kFirstSumSlot;
  for (auto own = terms.begin(); const Sum& sum : region.sums) {
    double count = 0, mean = 0, squares = 0, squared_errors = 0;
    for (const Terms& alike : *own) count += alike.count;
    for (const Terms& alike : *own++) {
      const auto [low, high] = alike.value;
      const double share = alike.count / count, middle = (low + high) / 2;
      const double error = (high - low) / 2 + kSumError * std::abs(middle);
      mean += share * middle, squares += share * middle * middle;
      squared_errors += share * error * error;
    }
    auto add = [&](double expected, double error) {
      if (squares * count < 0x1p120)
        AddSample(check, slot, index, {expected - error, expected + error});
      ++slot;
    };
    const double error = std::sqrt(squared_errors) + kTinyError;
    const double variance = std::max(squares - mean * mean, 0.0);
    if (sum.kind == Sum::Kind::kPlain) {
      add(count * mean, count * error);
      continue;
    }
    add(mean, error);
    add(variance, 2 * (2 * std::sqrt(variance) + error) * error + kTinyError);
    if (sum.kind == Sum::Kind::kMomentsAndRemainder) add(0, 0x1p-23 * (std::abs(mean) + error));
  }
}

}  // namespace jcc::region
