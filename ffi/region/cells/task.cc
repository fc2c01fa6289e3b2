#include "region/cells/task.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace jcc::region::cells {
namespace {

using Kind = Instruction::Kind;
using Reading = Operand::Extent;

// jax_cudnn_conv/_region/select.py keeps within these.
constexpr int64_t kMaxPositions = 1 << 30, kMaxWindow = 32, kMaxReducedChannels = 4096;

// The attribute has that many numbers for each spatial axis, or none.
Sizes ForEachAxis(const Attributes& a, const char* name, size_t count, const Sizes& shape) {
  const Sizes numbers = a.Has(name) ? a.Integers(name) : Sizes{};
  Require(numbers.empty() || numbers.size() == count * (shape.size() - 2),
          "a region's windows and halos must have numbers for each spatial axis");
  Require(std::ranges::all_of(numbers, [](int64_t n) { return n >= -1 && n <= kMaxPositions; }),
          "a region's windows or halos are out of range");
  return numbers;
}

Halo ReadHalo(const int64_t* numbers, int64_t size) {
  const auto [length, start, step] = std::array{numbers[0], numbers[1], numbers[2]};
  const int64_t last = start + (length - 1) * step;
  const bool is_blank = start == -1 && step == 0;
  Require(length >= 0 && step <= 1 &&
              (is_blank || (std::min(start, last) >= 0 && std::max(start, last) < size)),
          "a halo must copy positions that exist");
  return {static_cast<int>(length), static_cast<int>(start), static_cast<int>(step)};
}

Geometry ReadGeometry(const Separate& t, const Attributes& attributes) {
  const Sizes windows = ForEachAxis(attributes, "windows", 4, t.shape);
  const Sizes halos = ForEachAxis(attributes, "halos", 6, t.shape);
  const int64_t positions = Elements(t.shape) / t.channels();
  Require(positions <= kMaxPositions, "a region has too many positions to go by cells");
  Geometry g{.axes = {}, .channels = static_cast<int>(t.channels())};
  if (windows.empty() && halos.empty()) {
    Axis& last = g.axes[kAxes - 1];
    last.size = last.pooled = last.cells = positions / t.shape.front();
    return g;
  }
  const int rank = t.shape.size() - 2;
  Require(rank <= kAxes && (windows.empty() || halos.empty()),
          "a region has either windows or halos, along at most three axes");
  const bool spreads = std::ranges::count(t.region.operands, Reading::kSpread, &Operand::extent);
  Sizes reach = {t.shape.front()}, taps;
  for (int i = 0; i < rank; ++i) {
    Axis& a = g.axes[kAxes - rank + i];
    a.size = a.pooled = t.shape[1 + i];
    if (!halos.empty()) {
      a.before = ReadHalo(&halos[6 * i], a.size), a.after = ReadHalo(&halos[6 * i + 3], a.size);
    } else {
      const int64_t* own = &windows[4 * i];
      a.window = own[0], a.stride = own[1], a.low = own[2], a.pooled = own[3];
      Require(std::min({a.window, a.stride, a.pooled}) >= 1 && a.low >= 0 && a.low < a.window &&
                  (a.pooled - 1) * own[1] < own[2] + a.size,
              "each of a region's windows must hold a position");
    }
    a.taps = spreads ? a.stride : a.window;
    a.cells = spreads ? CeilDiv(int64_t{a.low} + a.size, a.stride) : a.pooled;
    taps.push_back(std::max(a.window, a.stride));
    reach.push_back(std::max<int64_t>(int64_t{a.before.length} + a.size + a.after.length, a.cells));
  }
  Require(Elements(taps) <= kMaxWindow && Elements(reach) <= kMaxPositions,
          "a region's windows or halos are too large");
  return g;
}

std::vector<Extent> ExtentsOf(const Region& region) {
  std::vector<Extent> extents;
  for (const Instruction& at : region.code) {
    Extent own;
    for (int argument : at.arguments) {
      own.has_taps |= extents[argument].has_taps;
      own.has_channels |= extents[argument].has_channels;
    }
    if (at.kind == Kind::kOperand) {
      const Operand& operand = region.operands[at.operand];
      own = {operand.is_whole() && operand.extent != Reading::kPooled, true};
    } else if (at.kind == Kind::kCellOperator && at.op->name.starts_with("channel")) {
      own.has_channels = false;
    } else if (at.kind == Kind::kCellOperator) {
      own.has_taps = !at.op->name.starts_with("window");
    }
    extents.push_back(own);
  }
  return extents;
}

void Validate(const Task& t) {
  const Region& r = t.region;
  auto all_axes = [&](auto holds) { return std::ranges::all_of(t.geometry.axes, holds); };
  const bool is_tiled = all_axes([](const Axis& a) { return a.is_tiled(); });
  const bool are_windows =
      all_axes([](const Axis& a) { return a.taps == a.window && a.cells == a.pooled; });
  const bool has_one_tap = all_axes([](const Axis& a) { return a.window * a.stride == 1; });
  auto suits = [&](int value) {
    const Grid grid = t.GridOf(value);
    return grid == Grid::kPooled ? are_windows : is_tiled && (grid == Grid::kWhole || has_one_tap);
  };
  bool is_sound = true;
  for (const auto& store : r.stores) is_sound &= !store || suits(*store);
  for (const Sum& sum : r.sums)
    is_sound &= suits(sum.value) && !t.Is(sum.value, "pad") && !t.Is(sum.value, "pack");
  for (const Instruction& at : r.code) {
    is_sound &= are_windows || at.kind != Kind::kCellOperator || !at.op->name.starts_with("window");
  }
  for (const Operand& operand : r.operands)
    is_sound &= has_one_tap || operand.extent != Reading::kFolded;
  Require(is_sound, "a region's cells must cover each of its results once");

  for (size_t i = 0; i < r.operands.size(); ++i) {
    const bool names_winners =
        r.operands[i].dtype == DType::kInt8 && r.operands[i].extent == Reading::kPooled;
    const bool is_followed =
        i + 1 < r.operands.size() && r.operands[i + 1].extent == Reading::kSpread;
    Require((r.operands[i].dtype == DType::kInt8) == is_followed && names_winners == is_followed &&
                r.operands.front().extent != Reading::kSpread,
            "a region's winners must be pooled, in int8, and come just before what is spread");
  }
  std::set<Grid> of_moments;
  for (const Sum& sum : r.sums) {
    if (sum.columns() > 1) of_moments.insert(t.GridOf(sum.value));
  }
  Require(of_moments.size() <= 1, "a region's moments must be over the same positions");
  Require(!r.reads_bits() && (!t.packs() || t.channels() % 8 == 0),
          "a region that goes by cells reads no bits, and stores only whole bytes of them");
  Require(!t.reduces_channels() || t.channels() <= kMaxReducedChannels,
          "a region reduces too many channels");
}

}  // namespace

Task::Task(const Separate& separate, const Attributes& attributes)
    : Separate(separate), geometry(ReadGeometry(separate, attributes)), extents(ExtentsOf(region)) {
  Validate(*this);
}

bool Task::Is(int value, std::string_view name) const {
  return region.code[value].op && region.code[value].op->name == name;
}

bool Task::reduces_channels() const {
  return std::ranges::any_of(region.code, [](const Instruction& at) {
    return at.op && at.op->name.starts_with("channel");
  });
}

bool Task::packs() const {
  return std::ranges::any_of(region.stores,
                             [&](auto store) { return store && Is(*store, "pack"); });
}

Grid Task::GridOf(int value) const {
  return Is(value, "pad") ? Grid::kPadded : extents[value].has_taps ? Grid::kWhole : Grid::kPooled;
}

Grid Task::GridOf(const Operand& operand) {
  if (operand.extent == Reading::kFolded) return Grid::kPadded;
  return operand.extent == Reading::kWhole ? Grid::kWhole : Grid::kPooled;
}

DType Task::DTypeOf(int stored) const {
  return Is(stored, "window_winner") || Is(stored, "pack") ? DType::kInt8 : dtype;
}

Point Task::SizesOf(Grid grid) const {
  const Point sizes[] = {geometry.whole(), geometry.pooled(), geometry.padded()};
  return sizes[static_cast<int>(grid)];
}

Sizes Task::ShapeOf(Grid grid) const {
  const Point sizes = SizesOf(grid);
  if (std::ranges::equal(sizes.at, geometry.whole().at)) return shape;
  Sizes own = shape;
  std::copy_backward(std::end(sizes.at) - (shape.size() - 2), std::end(sizes.at), own.end() - 1);
  return own;
}

}  // namespace jcc::region::cells
