#include "conv/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <random>
#include <ranges>
#include <span>

#include "base/arithmetic.h"
#include "region/check.h"

namespace jcc {
namespace {

constexpr size_t kMaxSamples = 48;
constexpr size_t kMinSamples = 3;
constexpr int64_t kTermBudget = 4'000'000;  // An element of a weight gradient is a very long sum.

// How far apart in memory neighbours along an axis are.
int64_t Step(const Problem& p, Tensor tensor, int axis) {
  const Sizes shape = p.shape(tensor);
  const int64_t packed = Elements({shape.begin() + axis + 1, shape.end()});
  if (tensor != kW || !p.outputs_last) return packed;
  return axis == 0 ? 1 : packed * shape.front();
}

// The shape of the end of y that is not zeroed. The host could not add up all the terms of a huge
// weight gradient, so only its last positions count, where an index would have overflowed.
Sizes TailOfY(const Problem& p) {
  Sizes tail = p.y;
  int64_t positions = 1 << 23;
  for (int axis = p.rank(); axis >= 0 && p.pass == Pass::kWgrad; --axis) {
    tail[axis] = std::min(tail[axis], positions);
    positions /= tail[axis];
  }
  return tail;
}

// A product w * x that belongs to an element of y is a choice of one link along the batch, one
// along each spatial axis and one among the channels. A link adds to the flat index of x, w and y.
using Link = std::array<int64_t, 3>;
using Links = std::vector<Link>;

// The links of the products that make up the result's element at `at`.
std::vector<Links> LinksOf(const Problem& p, const Sizes& at) {
  const Tensor result = p.result();
  const int last = p.rank() + 1;
  const Sizes tail = TailOfY(p);
  auto step = [&](Tensor tensor, int axis) { return Step(p, tensor, axis); };
  // Every position along an axis of `tensor`, or the one that is fixed because it is the result.
  auto positions = [&](Tensor tensor, int axis) {
    const int64_t size = p.shape(tensor)[axis];
    return tensor == result ? std::pair{at[axis], at[axis] + 1}
                            : std::pair{tensor == kY ? size - tail[axis] : 0, size};
  };
  std::vector<Links> all(last + 1);

  for (auto [n, end] = positions(result == kX ? kX : kY, 0); n < end; ++n) {
    all[0].push_back({n * step(kX, 0), 0, n * step(kY, 0)});
  }
  for (int axis = 1; axis < last; ++axis) {
    const Link steps = {step(kX, axis), step(kW, axis), step(kY, axis)};
    const int64_t stride = p.strides[axis - 1];
    for (auto [tap, taps] = positions(kW, axis); tap < taps; ++tap) {
      const int64_t shift = tap * p.dilation[axis - 1] - p.pad_low[axis - 1];
      auto [out, end] = positions(kY, axis);
      if (result == kX) {
        if (at[axis] < shift || (at[axis] - shift) % stride) continue;
        out = (at[axis] - shift) / stride;
        end = std::min(end, out + 1);
      }
      for (; out < end; ++out) {
        const int64_t in = out * stride + shift;
        if (in < 0 || in >= p.x[axis]) continue;
        all[axis].push_back({in * steps[kX], tap * steps[kW], out * steps[kY]});
      }
    }
  }
  const int64_t inputs = p.w.back(), outputs = p.y.back() / p.groups(), filter = step(kW, 0);
  if (result == kX) {
    for (int64_t j = 0, k = at[last] / inputs * outputs; j < outputs; ++j, ++k) {
      all[last].push_back({at[last], k * filter + at[last] % inputs * step(kW, last), k});
    }
  } else {
    const int64_t k = at[result == kW ? 0 : last];
    for (auto [c, end] = positions(kW, last); c < end; ++c) {
      all[last].push_back({k / outputs * inputs + c, k * filter + c * step(kW, last), k});
    }
  }
  return all;
}

struct Sum {
  const std::vector<float>&first, &second;
  const std::array<Tensor, 2> operands;
  double total = 0, squares = 0;
  int64_t terms = 0;

  void Add(std::span<const Links> axes, int64_t i, int64_t j) {
    for (const Link& link : axes.front()) {
      const int64_t a = i + link[operands[0]], b = j + link[operands[1]];
      if (axes.size() > 1) {
        Add(axes.subspan(1), a, b);
        continue;
      }
      const double term = first[a % first.size()] * second[b % second.size()];
      total += term;
      squares += term * term;
      ++terms;
    }
  }
};

Sum SumAt(const Problem& p, const Sizes& at, const std::vector<float>& first,
          const std::vector<float>& second) {
  std::vector<Links> axes = LinksOf(p, at);
  std::ranges::sort(axes, {}, &Links::size);  // The longest loop goes innermost.
  Sum sum{first, second, p.operands()};
  sum.Add(axes, 0, 0);
  return sum;
}

region::Interval Around(const Sum& sum, double precision) {
  const double tolerance = (std::abs(sum.total) + std::sqrt(sum.squares)) / precision;
  return {sum.total - tolerance, sum.total + tolerance};
}

// Positions along a spatial axis of the result that the same taps reach.
struct Class {
  int64_t position, count;
};

std::vector<Class> ClassesAlong(const Problem& p, int axis) {
  std::map<std::pair<int64_t, int64_t>, Class> by_taps;
  const int64_t stride = p.strides[axis - 1];
  for (int64_t at = 0; at < p.shape(p.result())[axis]; ++at) {
    std::pair<int64_t, int64_t> first_and_count{};
    for (int64_t tap = p.w[axis] - 1; tap >= 0; --tap) {
      const int64_t shift = tap * p.dilation[axis - 1] - p.pad_low[axis - 1];
      const int64_t other = p.pass == Pass::kFprop ? at * stride + shift : at - shift;
      const bool reaches = p.pass == Pass::kFprop
                               ? other < p.x[axis]
                               : other % stride == 0 && other / stride < p.y[axis];
      if (other >= 0 && reaches) first_and_count = {tap, first_and_count.second + 1};
    }
    ++by_taps.try_emplace(first_and_count, Class{at, 0}).first->second.count;
  }
  std::vector<Class> classes;
  for (const auto& [taps, found] : by_taps) classes.push_back(found);
  return classes;
}

}  // namespace

std::optional<ReferenceCheck> UniformCheck(const Problem& p) {
  int64_t index = 0, terms = p.y.front();
  for (int i = 0; i < p.rank(); ++i) {
    // How many of y's positions a tap links with one of x's.
    auto links = [&](int64_t tap) {
      const int64_t low = p.pad_low[i] - tap * p.dilation[i];
      auto below = [&](int64_t end) {
        return std::clamp<int64_t>(CeilDiv(end, p.strides[i]), 0, p.y[i + 1]);
      };
      return below(low + p.x[i + 1]) - below(low);
    };
    const int64_t tap = std::ranges::max(std::views::iota(int64_t{0}, p.w[i + 1]), {}, links);
    index += tap * Step(p, kW, i + 1);
    terms *= links(tap);
  }
  if (terms == 0) return std::nullopt;
  // The bits of this number's square alternate, so wherever a term is cut off, it loses about as
  // much as random terms do. The power of two keeps the sum within float16's range.
  const float value = std::ldexp(209.0f / 256, -std::max(std::ilogb(terms + 1) - 10, 0) / 2);
  const double expected = 1.0 * terms * value * value;
  const int digits = p.result_dtype == DType::kBF16 ? 8 : p.result_dtype == DType::kF16 ? 11 : 24;
  ReferenceCheck check;
  for (Tensor t : p.operands()) check.operands[t].pattern = Encode({value}, p.dtype);
  check.samples = {{kW, index, expected, std::ldexp(1, std::ilogb(expected) - digits)}};
  return check;
}

ReferenceCheck RandomCheck(const Problem& p) {
  ReferenceCheck check;
  for (Tensor t : p.operands()) check.operands[t].pattern = CheckPattern(t, p.dtype);
  const region::HostRegion host(p.region, p.result_dtype, p.shape(p.result()));
  host.FillOperands(check);
  check.operands[kY].leading_zeros = Elements(p.y) - Elements(TailOfY(p));
  // A wider result must not have been rounded to the operands' dtype on the way.
  const double precision = p.widens() && p.pass != Pass::kWgrad ? 2048 : 64;
  std::mt19937_64 random;
  int64_t terms = 0;
  const int64_t channels = p.shape(p.result()).back();
  const size_t least = kMinSamples + (p.region.empty() ? 0 : host.kSpecialChannels);
  for (size_t count = 0; count < least || (count < kMaxSamples && terms < kTermBudget); ++count) {
    // The first sample is the first element, and the second the last. Others mix ends and middles.
    Sizes at;
    for (int64_t size : p.shape(p.result())) {
      const size_t kind = count < 2 ? count : random() % 4;
      at.push_back(kind == 0 ? 0 : kind == 1 ? size - 1 : random() % size);
    }
    if (count >= kMinSamples && count < least)
      at.front() = 0, at.back() = (count - kMinSamples) % channels;
    int64_t index = 0;
    for (size_t axis = 0; axis < at.size(); ++axis) index += at[axis] * Step(p, p.result(), axis);
    const Sum sum = SumAt(p, at, CheckValues(p.operands()[0]), CheckValues(p.operands()[1]));
    terms += sum.terms;
    const region::Interval value = Around(sum, precision);
    if (p.region.empty()) {
      check.samples.push_back({p.result(), index, sum.total, value.high - sum.total});
    } else {
      host.AddStores(check, p.result(), index, value);
    }
  }
  return check;
}

std::optional<ReferenceCheck> SumsCheck(const Problem& p) {
  const Sizes shape = p.shape(p.result());
  if (p.region.sums.empty() || std::ranges::max(shape) * p.taps() > 16 * kTermBudget) return {};
  std::vector<std::vector<Class>> axes;
  int64_t combinations = 1;
  for (int axis = 1; axis <= p.rank(); ++axis)
    combinations *= axes.emplace_back(ClassesAlong(p, axis)).size();
  const int64_t pieces = p.region.rows() / p.region.sum_rows;
  if (combinations * (p.taps() * p.summed_channels() + pieces) > kTermBudget) return {};

  ReferenceCheck check;
  std::vector<std::vector<float>> patterns;
  for (Tensor t : p.operands()) {
    patterns.push_back(CheckValues(t, t == kW ? 0 : p.shape(t).back()));
    check.operands[t].pattern = Encode(patterns.back(), p.dtype);
  }
  const region::HostRegion host(p.region, p.result_dtype, shape, 1);
  host.FillOperands(check);
  const int64_t examples = shape.front() / p.region.rows();
  const int64_t positions = Elements(shape) / shape.back() / p.region.rows();
  for (const int64_t is_last : {0, 1}) {
    const int64_t row = is_last * (p.region.sum_rows - 1), channel = is_last * (shape.back() - 1);
    std::vector<region::Alike> alike;
    for (int64_t i = 0; i < combinations; ++i) {
      Sizes at = {0};
      int64_t count = examples;
      for (int64_t rest = i; const std::vector<Class>& classes : axes) {
        at.push_back(classes[rest % classes.size()].position);
        count *= classes[rest % classes.size()].count;
        rest /= classes.size();
      }
      at.push_back(channel);
      const region::Interval input = Around(SumAt(p, at, patterns[0], patterns[1]), 1024);
      for (int64_t piece = row * pieces; piece < (row + 1) * pieces; ++piece)
        alike.push_back({count, piece * positions, input});
    }
    host.AddSums(check, row, channel, alike);
  }
  return check;
}

}  // namespace jcc
