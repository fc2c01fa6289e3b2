// The schedules that are worth compiling and timing.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <ranges>
#include <vector>

namespace jcc {

// Keeps the cheapest of each style. The model errs most between styles, so that is where to race.
template <typename T>
class Shortlist {
 public:
  using Style = std::array<int, 4>;

  void Add(const Style& style, double cost, const T& value) {
    const auto [place, is_new] = best_.try_emplace(style, cost, value);
    if (!is_new && cost < place->second.first) place->second = {cost, value};
  }

  // Returns up to `count` values, the cheapest first.
  std::vector<T> Best(size_t count = SIZE_MAX) const {
    std::vector<std::pair<double, T>> all;
    for (const auto& entry : best_ | std::views::values) all.push_back(entry);
    std::ranges::stable_sort(all, {}, &std::pair<double, T>::first);
    std::vector<T> best;
    for (const auto& [cost, value] : all) {
      if (best.size() < count) best.push_back(value);
    }
    return best;
  }

 private:
  std::map<Style, std::pair<double, T>> best_;
};

}  // namespace jcc
