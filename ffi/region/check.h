// Evaluates a region on the host, for the tuner's reference check.
#pragma once

#include <vector>

#include "region/intervals.h"
#include "region/region.h"
#include "runtime/reference_check.h"

namespace jcc::region {

// Positions of a row at which the input and every operand are alike.
struct Alike {
  int64_t count;
  int64_t position;  // One of them.
  Interval input;
};

class HostRegion {
 public:
  // The whole operands repeat after so many positions, or with 0 as late as they can.
  HostRegion(const Region& region, DType stored, const Sizes& shape, int64_t period = 0);

  void FillOperands(ReferenceCheck& check) const;
  // Adds samples of the stores at that flat index. The first store has `slot`.
  void AddStores(ReferenceCheck& check, size_t slot, int64_t index, Interval input) const;
  // Adds samples of a channel's sums, over the positions of the sums' row `row`.
  void AddSums(ReferenceCheck& check, int64_t row, int64_t channel,
               const std::vector<Alike>& positions) const;

  // The first small operand has a NaN and both infinities in the channels from 1 to before this
  // one, as an engine must not hide a NaN, or make one.
  static constexpr int kSpecialChannels = 4;

 private:
  std::vector<Interval> Evaluate(int64_t index, Interval input) const;

  const Region region_;
  const DType stored_;
  const Sizes shape_;
  std::vector<std::vector<float>> patterns_;
};

}  // namespace jcc::region
