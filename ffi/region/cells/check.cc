#include <algorithm>
#include <random>
#include <utility>

#include "region/cells/operation.h"
#include "region/intervals.h"

namespace jcc::region::cells {
namespace {

using Kind = Instruction::Kind;
using Reading = Operand::Extent;

constexpr int kSampledCells = 6, kSampledChannels = 4;

const Operator& Named(std::string_view name) {
  return *std::ranges::find(kOperators, name, &Operator::name);
}

bool IsInside(Point p, Point sizes) {
  return std::ranges::equal(p.at, sizes.at, [](int at, int size) { return at >= 0 && at < size; });
}

// A sum in any order errs by a share of its terms' magnitudes.
Interval Total(const std::vector<Interval>& terms) {
  Interval total{0, 0};
  double magnitude = 0;
  for (const auto [low, high] : terms)
    total = {total.low + low, total.high + high}, magnitude += std::max(-low, high);
  const double error = 0x1p-17 * magnitude;
  return magnitude < 0x1p120 ? Interval{total.low - error, total.high + error} : kUnknown;
}

Interval Largest(const std::vector<Interval>& terms) {
  Interval largest = terms.front();
  for (const Interval& term : terms) largest = Apply(Named("max"), largest, term, term);
  return largest;
}

Interval Winner(const std::vector<Interval>& terms) {
  double winner = 0;
  for (size_t i = 1; i < terms.size(); ++i) {
    if (terms[winner].high < terms[i].low) {
      winner = i;
    } else if (!(terms[winner].low >= terms[i].high)) {
      return kUnknown;
    }
  }
  return {winner, winner};
}

class HostCells {
 public:
  // The operands that differ by position repeat after one position if they are uniform.
  HostCells(const Task& task, bool is_uniform, ReferenceCheck& check)
      : t_(task), g_(task.geometry), taps_(Volume(g_.taps())) {
    for (const Operand& operand : task.region.operands) {
      const size_t slot = kFirstOperandSlot + patterns_.size();
      auto& values = patterns_.emplace_back(
          CheckValues(slot, is_uniform && operand.is_whole() ? g_.channels : 0));
      for (float& value : values) {
        if (operand.dtype == DType::kBool) value = value > 0;
        if (operand.dtype == DType::kInt8)
          value = static_cast<int>(256 * (value + 1)) % Volume(g_.window());
      }
      check.operands[slot].pattern = Encode(values, operand.dtype);
    }
  }

  // `channel` is the one that will be asked for, and the others count only if they are reduced or
  // packed.
  void Evaluate(int example, Point corner, int channel) {
    example_ = example, corner_ = corner, channel_ = channel;
    const int count = t_.reduces_channels() ? g_.channels : t_.packs() ? 8 : 1;
    first_ = channel / count * count;
    values_.clear();
    for (int number = 0; const Instruction& at : t_.region.code) {
      const auto [has_taps, has_channels] = t_.extents[number];
      const int channels = has_channels ? count : 1;
      const bool is_rounded =
          std::ranges::count(t_.region.stores, number) && t_.DTypeOf(number) == t_.dtype;
      std::vector<std::vector<Interval>> own(has_taps ? taps_ : 1);
      for (int tap = 0; auto& by_channel : own) {
        for (int i = 0; i < channels; ++i) {
          const Interval value = Compute(at, tap, first_ + i);
          by_channel.push_back(is_rounded ? Rounded(value, t_.dtype) : value);
        }
        ++tap;
      }
      values_.push_back(std::move(own));
      ++number;
    }
  }

  // Calls `visit(index, interval)` for each element that the value has in this cell and channel.
  void ForEachElement(int value, auto visit) const {
    const Grid grid = t_.GridOf(value);
    for (int tap = 0; tap < (grid == Grid::kWhole ? taps_ : 1); ++tap) {
      for (Point p : Places(grid, tap)) {
        const int64_t index = Index(grid, p, channel_);
        t_.Is(value, "pack") ? visit(index / 8, Byte(value, tap))
                             : visit(index, At(value, tap, channel_));
      }
    }
  }

  Point Position(Point corner, int tap) const {
    const Point offset = Unravel(tap, g_.taps());
    for (int i = 0; i < kAxes; ++i) corner.at[i] = g_.axes[i].Position(corner.at[i], offset.at[i]);
    return corner;
  }

 private:
  Interval At(int value, int tap, int channel) const {
    const auto& by_channel = values_[value][tap % values_[value].size()];
    return by_channel[(channel - first_) % by_channel.size()];
  }

  Interval Byte(int mask, int tap) const {
    unsigned bits = 0;
    for (int i = 0; i < 8; ++i) {
      const auto [low, high] = At(mask, tap, channel_ / 8 * 8 + i);
      if (low != high) return kUnknown;
      bits |= (low != 0) << i;
    }
    const double byte = static_cast<int8_t>(bits);
    return {byte, byte};
  }

  int64_t Index(Grid grid, Point p, int channel) const {
    return int64_t{Ravel(example_, p, t_.SizesOf(grid))} * g_.channels + channel;
  }

  // Where a tap of this cell lies in a tensor, if anywhere.
  std::vector<Point> Places(Grid grid, int tap) const {
    const Point p = grid == Grid::kWhole ? Position(corner_, tap) : corner_;
    if (grid != Grid::kPadded) return std::vector<Point>(IsInside(p, t_.SizesOf(grid)), p);
    const Point counts = {g_.axes[0].Places(p.at[0]), g_.axes[1].Places(p.at[1]),
                          g_.axes[2].Places(p.at[2])};
    std::vector<Point> places;
    for (int number = 0; number < Volume(counts); ++number) {
      Point& place = places.emplace_back(Unravel(number, counts));
      for (int i = 0; i < kAxes; ++i) place.at[i] = g_.axes[i].Place(p.at[i], place.at[i]);
    }
    return places;
  }

  Interval Element(int operand, int64_t index) const {
    const double value = patterns_[operand][index % patterns_[operand].size()];
    return {value, value};
  }

  Interval Load(int j, int tap, int channel) const {
    const Operand& operand = t_.region.operands[j];
    if (!operand.is_whole()) {
      const int64_t row = example_ / (t_.shape.front() / t_.region.operand_rows);
      return Element(j, (operand.extent == Reading::kByRow) * row * g_.channels + channel);
    }
    const Grid grid = Task::GridOf(operand);
    std::vector<Interval> terms;
    if (operand.extent != Reading::kSpread) {
      for (Point p : Places(grid, tap)) terms.push_back(Element(j, Index(grid, p, channel)));
      return terms.empty() ? kUnknown : terms.size() == 1 ? terms[0] : Total(terms);
    }
    for (int number = 0; number < Volume(g_.lags()); ++number) {
      const Point lag = Unravel(number, g_.lags());
      Point p = corner_;
      for (int i = 0; i < kAxes; ++i) p.at[i] -= lag.at[i];
      if (IsInside(p, g_.pooled()) && Element(j - 1, Index(grid, p, channel)).low ==
                                          g_.NumberInWindow(Unravel(tap, g_.taps()), lag))
        terms.push_back(Element(j, Index(grid, p, channel)));
    }
    return Total(terms);
  }

  Interval Compute(const Instruction& at, int tap, int channel) const {
    if (at.kind == Kind::kOperand) return Load(at.operand, tap, channel);
    if (!at.op) return {at.constant, at.constant};
    auto argument = [&](size_t i) {
      return At(at.arguments[i % at.arguments.size()], tap, channel);
    };
    if (at.kind == Kind::kOperator) return Apply(*at.op, argument(0), argument(1), argument(2));

    const std::string_view name = at.op->name;
    const double identity = name.ends_with("sum") ? 0 : -INFINITY;
    std::vector<Interval> terms;
    for (int c = 0; c < g_.channels && name.starts_with("channel"); ++c)
      terms.push_back(At(at.arguments[0], tap, c));
    for (int i = 0; i < taps_ && name.starts_with("window"); ++i) {
      const bool is_inside = IsInside(Position(corner_, i), g_.whole());
      terms.push_back(is_inside ? At(at.arguments[0], i, channel) : Interval{identity, identity});
    }
    if (terms.empty()) return argument(0);
    return name.ends_with("sum")   ? Total(terms)
           : name.ends_with("max") ? Largest(terms)
                                   : Winner(terms);
  }

  const Task& t_;
  const Geometry& g_;
  const int taps_;
  std::vector<std::vector<float>> patterns_;

  int example_ = 0, channel_ = 0, first_ = 0;
  Point corner_{};
  std::vector<std::vector<std::vector<Interval>>> values_;  // By instruction, tap and channel.
};

// Cells along an axis that differ in nothing that uniform operands could show.
struct Alike {
  int cell;
  int64_t count;
};
std::vector<Alike> AlikeCells(const Axis& a) {
  std::vector<Alike> runs;
  std::array<int, 5> last{};
  for (int cell = 0; cell < a.cells; ++cell) {
    const std::array edges = {std::min(a.Position(cell, 0), 0),
                              std::max(a.Position(cell, a.taps), a.size), std::min(cell, a.lags()),
                              std::max(cell + 1, a.pooled), a.Places(cell)};
    if (std::exchange(last, edges) != edges) runs.push_back({cell, 0});
    ++runs.back().count;
  }
  return runs;
}

}  // namespace

ReferenceCheck CheckOfStores(const Task& t) {
  ReferenceCheck check;
  HostCells host(t, false, check);
  std::mt19937_64 random;
  const int64_t in_an_example = Volume(t.geometry.cells()), all = t.shape.front() * in_an_example;
  for (int i = 0; i < kSampledCells * kSampledChannels && t.region.stores[0]; ++i) {
    const int64_t cell = i == 0 ? 0 : i == 1 ? all - 1 : random() % all;
    const int channel = i == 0 ? 0 : i == 1 ? t.channels() - 1 : random() % t.channels();
    host.Evaluate(cell / in_an_example, Unravel(cell, t.geometry.cells()), channel);
    for (int k = 0; k < 2 && t.region.stores[k]; ++k) {
      host.ForEachElement(*t.region.stores[k], [&](int64_t index, Interval value) {
        AddSample(check, k ? kSecondStoreSlot : t.slot, index, value);
      });
    }
    if (t.reduces_channels() && i + 1 == kSampledCells) break;  // Each takes far longer.
  }
  return check;
}

ReferenceCheck CheckOfSums(const Task& t) {
  ReferenceCheck check;
  HostCells host(t, true, check);
  const Region& r = t.region;
  const int64_t pieces = r.rows() / r.sum_rows, examples = t.shape.front() / r.rows();
  const int64_t row = r.sum_rows - 1, channel = t.channels() - 1;
  const std::array runs = {AlikeCells(t.geometry.axes[0]), AlikeCells(t.geometry.axes[1]),
                           AlikeCells(t.geometry.axes[2])};
  std::vector<std::vector<Terms>> terms(r.sums.size());
  auto add = [&](int64_t piece, Alike z, Alike y, Alike x) {
    host.Evaluate(piece * examples, {z.cell, y.cell, x.cell}, channel);
    for (size_t i = 0; i < terms.size(); ++i) {
      host.ForEachElement(r.sums[i].value, [&](int64_t, Interval value) {
        terms[i].push_back({examples * z.count * y.count * x.count, value});
      });
    }
  };
  for (int64_t piece = row * pieces; piece < (row + 1) * pieces; ++piece) {
    for (Alike z : runs[0]) {
      for (Alike y : runs[1]) {
        for (Alike x : runs[2]) add(piece, z, y, x);
      }
    }
  }
  AddSumSamples(check, r, row * t.channels() + channel, terms);
  return check;
}

}  // namespace jcc::region::cells
