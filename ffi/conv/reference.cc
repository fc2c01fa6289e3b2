#include "conv/reference.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <ranges>
#include <span>

#include "base/arithmetic.h"
#include "fusion/host_math.h"

namespace jcc {
namespace {

// The bias starts with these, as an activation must not hide a NaN, or make one.
constexpr std::array<float, 4> kFirstBiases = {1, NAN, INFINITY, -INFINITY};
constexpr size_t kMaxSamples = 48;
constexpr size_t kMinSamples = 3;
constexpr int64_t kTermBudget = 4'000'000;  // An element of a weight gradient is a very long sum.

const std::vector<float>& Values(size_t slot) {
  static const auto biases = [] {
    std::vector<float> values = CheckValues(kBias);
    std::ranges::copy(kFirstBiases, values.begin());
    return values;
  }();
  return slot == kBias ? biases : CheckValues(slot);
}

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

// From a sample of the convolution to that of the epilogue's result.
Sample Finish(const Problem& p, const Sample& sample, int64_t bias_index) {
  const Epilogue& epilogue = p.epilogue;
  auto value = [](Tensor tensor, int64_t index) {
    return Values(tensor)[index % Values(tensor).size()];
  };
  auto finish = [&](double z) {
    z = Activate<HostMath, double>(epilogue.activation, z, epilogue.slope);
    return ReductionOnHost(epilogue.reduction, p.shape(p.result()), sample.index, z).value;
  };
  const double z = sample.expected + (epilogue.bias ? value(kBias, bias_index) : 0) +
                   (epilogue.residual ? value(kResidual, sample.index) : 0);
  const double expected = finish(z);
  double spread = 0;
  for (double error : {-sample.tolerance, sample.tolerance}) {
    spread = std::max(spread, std::abs(finish(z + error) - expected));
  }
  return {sample.slot, sample.index, expected, spread + (1 + std::abs(expected)) / 64};
}

// A reduction adds up the whole result, which the host cannot. So its sums need only be numbers.
void AddReduction(ReferenceCheck& check, const Problem& p) {
  const Sizes shape = p.shape(p.result());
  for (const TensorSpec& tensor : ReductionOperands(p.epilogue.reduction, p.result_dtype, shape)) {
    check.operands[tensor.slot].pattern = CheckPattern(tensor.slot, tensor.dtype);
  }
  // The first channel's bias is a number only in the first of the bias's rows.
  if (p.epilogue.bias_rows > p.epilogue.reduction.rows) return;
  for (size_t slot : {kFirstSumSlot, kSecondSumSlot})
    check.samples.push_back({slot, 0, 0, INFINITY});
}

}  // namespace

std::optional<ReferenceCheck> LevelCheck(const Problem& p) {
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
  for (Tensor t : p.operands()) check.operands[t].pattern = Encode(Values(t), p.dtype_of(t));
  check.operands[kY].leading_zeros = Elements(p.y) - Elements(TailOfY(p));
  // A wider result must not have been rounded to the operands' dtype on the way.
  const double precision = p.widens() && p.pass != Pass::kWgrad ? 2048 : 64;
  std::mt19937_64 random;
  std::vector<Sample>& samples = check.samples;
  int64_t terms = 0;
  const int64_t channels = p.shape(p.result()).back();
  const size_t least = kMinSamples + (p.epilogue.bias ? kFirstBiases.size() : 0);
  while (samples.size() < least || (samples.size() < kMaxSamples && terms < kTermBudget)) {
    // The first sample is the first element, and the second the last. Others mix ends and middles.
    Sizes at;
    for (int64_t size : p.shape(p.result())) {
      const size_t kind = samples.size() < 2 ? samples.size() : random() % 4;
      at.push_back(kind == 0 ? 0 : kind == 1 ? size - 1 : random() % size);
    }
    if (samples.size() >= kMinSamples && samples.size() < least) {
      at.back() = (samples.size() - kMinSamples) % channels;
      if (p.epilogue.bias_rows > 1) at.front() = 0;
    }
    int64_t index = 0;
    for (size_t axis = 0; axis < at.size(); ++axis) index += at[axis] * Step(p, p.result(), axis);
    std::vector<Links> axes = LinksOf(p, at);
    std::ranges::sort(axes, {}, &Links::size);  // The longest loop goes innermost.
    const auto operands = p.operands();
    Sum sum{Values(operands[0]), Values(operands[1]), {operands[0], operands[1]}};
    sum.Add(axes, 0, 0);
    terms += sum.terms;
    const double tolerance = (std::abs(sum.total) + std::sqrt(sum.squares)) / precision;
    const Sample sample{p.result(), index, sum.total, tolerance};
    const int64_t bias_index = at.front() % p.epilogue.bias_rows * channels + at.back();
    samples.push_back(p.epilogue.bias || p.epilogue.reduction ? Finish(p, sample, bias_index)
                                                              : sample);
  }
  if (p.epilogue.reduction) AddReduction(check, p);
  return check;
}

}  // namespace jcc
