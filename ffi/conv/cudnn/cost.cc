// A rough model of the time of cuDNN's best engine. Its constants are fitted to about 500 passes on
// an H200 with cuDNN 9.19.
#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "conv/cudnn/engines.h"

namespace jcc::cudnn {
namespace {

constexpr int kVectorBytes = 16, kFewTaps = 32, kMaxFastStride = 8;
// What it costs to start an engine, a further kernel, and an engine for a lone group.
constexpr double kEngine = 7, kKernel = 2, kGroup = 10;
constexpr double kBytesPerMicrosecond = 4.6e6, kFmasPerMicrosecond = 2.6e7;
constexpr double kMultiprocessors = 132, kTile = 128;  // A tile's positions, and most channels.

double Copy(double elements, int width) {
  return kKernel + elements / std::min(7.5e5, 1.9e6 / width);
}

// The microseconds for one tap at one position. Tiles span 64 channels or more, however few there
// are. Loads are slow from positions that do not start a 32-byte sector, and less than a vector has
// special engines.
double Step(const Problem& p, int64_t inputs, int64_t outputs) {
  const int width = ByteWidth(p.dtype);
  if (p.pass == Pass::kDgrad) std::swap(inputs, outputs);
  if (p.exact || p.dtype == DType::kF64) {
    return 1.0 * RoundUp(inputs, 4) * RoundUp(outputs, 32) / kFmasPerMicrosecond;
  }
  const int64_t row = inputs * width;
  if (p.pass == Pass::kWgrad) {
    const double tile = RoundUp(inputs, 64) * RoundUp(outputs, 64) * std::pow(width / 2, 2.2);
    return tile / (std::max(inputs, outputs) <= 64 ? 2.7e8 : 3.5e8) *
           (row % 32 || outputs * width % 32 ? 1.3 : 1) * (row < kVectorBytes ? 0.16 : 1);
  }
  const double loaded = RoundUp(row, 64) + (row % 32 ? 85 : 0);
  return loaded * std::max(RoundUp(outputs, 64) / 128.0, 0.77) / 6.3e6 *
         (row < kVectorBytes ? 0.44 : 1);
}

// The factor on the time of a geometry that the newest engines do not take, or take badly.
double Slowdown(const Problem& p, double phases) {
  if (p.taps() == 1 && phases == 1) return 0.75;
  double factor = 1;
  if (p.pass == Pass::kDgrad && phases > 1) {
    factor = p.groups() == 1 && std::ranges::max(p.dilation) == 1 ? 1.6 : phases;
  }
  if (p.taps() > kFewTaps || std::ranges::max(p.strides) > kMaxFastStride) {
    factor *= p.pass == Pass::kWgrad ? 2.5 : 1.8;
  }
  // With very long windows, there is often no tensor-core engine at all for these.
  const bool is_long = *std::max_element(p.w.begin() + 1, p.w.end() - 1) > 64;
  return factor * (is_long && (p.pass == Pass::kFprop) == (p.groups() > 1) ? 3 : 1);
}

// One multiprocessor takes a tile's whole sum, so few tiles leave most of them idle.
double Idling(const Problem& p) {
  if (p.pass == Pass::kWgrad || p.exact || p.dtype == DType::kF64) return 1;
  const Sizes shape = p.shape(p.result());
  const double tiles = p.groups() * (Elements(shape) / shape.back() / kTile) *
                       std::ceil(shape.back() / p.groups() / kTile);
  return std::hypot(1, kMultiprocessors / tiles);
}

}  // namespace

double Microseconds(const Problem& p) {
  const int width = ByteWidth(p.dtype);
  const int64_t inputs = p.inputs(), outputs = p.outputs(), groups = p.groups();
  const double memory = (p.bytes(kX) + p.bytes(kW) + p.bytes(kY)) / kBytesPerMicrosecond;
  if (groups > 1 && inputs == 1 && outputs == 1) {  // These have engines of their own.
    return kEngine +
           std::hypot(2 * memory, 4.0 * p.positions() * Elements(p.w) / kFmasPerMicrosecond);
  }
  double phases = 1, padding = 0;
  for (int64_t stride : p.strides) phases *= stride;
  // A plain GEMM has engines that take any number of channels as they are.
  for (const auto& [shape, channels] : {std::pair(p.x, inputs), std::pair(p.y, outputs)}) {
    if (channels * width % kVectorBytes == 0 || (p.taps() == 1 && phases == 1 && groups == 1))
      continue;
    padding += 2 * Copy(1.0 * Elements(shape) / channels * RoundUp(channels, 8), width);
  }
  double extra = p.pass == Pass::kWgrad ? 2 * kKernel : 0, step = Step(p, inputs, outputs);
  if (groups > 1) {
    // Groups are read where they lie if some tile of channels holds whole ones. Otherwise older
    // engines gather each group's channels first, or launch a kernel for each group.
    const int least = p.pass == Pass::kWgrad && width > 2 ? 64 : 4;
    const bool is_in_place = inputs == outputs && inputs >= least && 128 % inputs == 0 &&
                             (p.rank() < 3 || p.taps() <= kFewTaps) && !p.exact;
    if (is_in_place) {
      const int64_t tile = std::max<int64_t>(inputs, 128 / width);
      step = Step(p, tile, tile) * inputs / tile * (inputs * width < kVectorBytes ? 1.5 : 1);
      padding = 0;
    } else {
      step = 1.5 * std::max(step, p.rank() == 3 ? 2 * inputs * outputs / kFmasPerMicrosecond : 0);
      extra += Copy(Elements(p.x), width) + Copy(Elements(p.y), width);
      if (padding == 0 && (inputs != outputs || inputs > 128)) extra += kGroup * groups;
    }
  }
  const double arithmetic =
      step * groups * p.positions() * p.taps() * Slowdown(p, phases) * Idling(p);
  // The two overlap, but not perfectly.
  return kEngine + extra + padding +
         std::pow(std::pow(arithmetic, 1.7) + std::pow(memory, 1.7), 1 / 1.7);
}

}  // namespace jcc::cudnn
