#include "runtime/reference_check.h"

#include <random>

namespace jcc {

const std::vector<float>& CheckValues(size_t slot) {
  static const auto values = [] {
    // Distinct primes, so that no shift by whole rows or channels maps the operands onto
    // themselves.
    constexpr std::array<int, kSlots> kPeriods = {8191, 8179, 8171, 8167, 8161, 8147, 8123,
                                                  8117, 8111, 8101, 8093, 8089, 8087, 8081,
                                                  8069, 8059, 8053, 8039, 8017, 8011};
    std::mt19937 random;
    std::array<std::vector<float>, kSlots> all;
    for (size_t t = 0; t < all.size(); ++t) {
      for (int i = 0; i < kPeriods[t]; ++i) {
        const float magnitude = (64 + random() % 192) / 256.0f;
        all[t].push_back(random() % 2 ? magnitude : -magnitude);
      }
    }
    return all;
  }();
  return values[slot];
}

std::vector<float> CheckValues(size_t slot, int64_t period) {
  std::vector<float> values(period ? period : CheckValues(slot).size());
  for (size_t i = 0; i < values.size(); ++i) values[i] = CheckValue(slot, i);
  return values;
}

}  // namespace jcc
