#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "conv/depthwise/schedules.h"

namespace jcc::depthwise {
namespace {

// The extended Euclidean algorithm. The arguments must be coprime.
int64_t ModularInverse(int64_t value, int64_t modulus) {
  value %= modulus;
  if (value <= 1) return value;
  return modulus - ModularInverse(modulus, value) * modulus / value;
}

// Describes the problem's spatial axis `i`, or an axis of length 1 if there is no such axis.
Axis MakeAxis(const Problem& p, int i, int tile, int chunk) {
  const bool transposed = p.pass == Pass::kDgrad;
  Axis a{};
  a.source_size = a.tiled_size = a.window = a.stride = a.dilation = 1;
  if (i >= 0 && i < p.rank()) {
    a.source_size = (transposed ? p.y : p.x)[i + 1];
    a.tiled_size = (transposed ? p.x : p.y)[i + 1];
    a.window = p.w[i + 1];
    a.stride = p.strides[i];
    a.dilation = a.window > 1 ? p.dilation[i] : 1;
    a.low = p.pad_low[i];
  }
  a.common = std::gcd(a.stride, a.dilation);
  const int64_t stride = a.stride / a.common, dilation = a.dilation / a.common;
  a.spacing = transposed ? a.stride * dilation : dilation;
  a.slide = transposed ? 1 : stride;
  a.source_step = transposed ? -dilation : a.dilation;
  a.tap_step = transposed ? stride : 1;
  a.inverse = ModularInverse(dilation, a.tap_step);

  a.tile = tile;
  const int64_t period = a.spacing * tile;
  a.tiles = a.tiled_size / period * a.spacing + std::min(a.spacing, a.tiled_size % period);
  const int64_t last = (a.tiles - 1) / a.spacing * period + (a.tiles - 1) % a.spacing;
  const int64_t length = (tile - 1) * a.spacing;
  a.overhangs = last + length >= a.tiled_size;

  // Depending on its position, a tile has this many taps or one more.
  const int64_t fewest = a.window / a.tap_step, most = a.taps();
  a.chunk = chunk;
  a.chunks = CeilDiv(most, chunk);
  auto in_last_chunk = [&](int64_t taps) { return taps % chunk ? taps % chunk : chunk; };
  a.sure_taps = std::min(in_last_chunk(fewest), in_last_chunk(most));

  const int64_t later_chunks = (a.chunks - 1) * chunk * a.source_step;
  if (transposed) {
    a.least_source = (length + a.low - (a.tap_step - 1) * a.dilation) / a.stride + later_chunks;
    a.most_source = (last + length + a.low) / a.stride;
  } else {
    a.least_source = -a.low;
    a.most_source = last * a.stride - a.low + later_chunks;
  }
  return a;
}

// 64-bit arithmetic is slow, and addresses have it anyway: Index only counts tiles and positions.
bool NeedsWideIndex(const Schedule& s) {
  constexpr int64_t kLimit = 1 << 30;
  return std::max({s.tiles(), s.weights()}) > kLimit ||
         std::ranges::any_of(s.axes, [](const Axis& a) {
           // A sweep looks up to two steps past its span.
           const double reach = (a.window + 3.0 * a.span()) * a.dilation + a.low;
           return 1.0 * (a.tiled_size + a.spacing * a.tile) * a.stride + a.source_size + reach >
                  kLimit;
         });
}

std::string EngineName(Pass pass, const Schedule& s) {
  const auto& [d, h, w] = s.axes;
  return Concat(Name(pass), "/kernel_v", s.vector, "_t", d.tile, "x", h.tile, "x", w.tile, "_c",
                d.chunk, "x", h.chunk, "x", w.chunk, "_b", s.lanes, "x", s.slots, "_s", s.strip,
                "_m", s.min_blocks, s.sweeps ? Concat("_sweep", s.step) : "");
}

}  // namespace

Schedule MakeSchedule(const Problem& p, const Tiling& t) {
  const int64_t inputs = p.w.back(), outputs = p.y.back() / p.groups();
  Schedule s{};
  s.transposed = p.pass == Pass::kDgrad;
  s.batch = p.x.front();
  s.groups = p.groups();
  s.source_width = s.transposed ? outputs : inputs;
  s.tiled_width = s.transposed ? inputs : outputs;
  s.weight_group_step = outputs;
  s.weight_member_step = inputs > 1 ? s.groups : 1;
  s.sweeps = t.sweep_step > 0;
  s.step = s.sweeps ? t.sweep_step : t.tile[1];
  // A lone axis is the width, unless it is to be swept.
  const int first = s.sweeps && p.rank() == 1 ? 1 : 3 - p.rank();
  for (int i = 0; i < 3; ++i) s.axes[i] = MakeAxis(p, i - first, t.tile[i], t.chunk[i]);
  s.vector = t.vector;
  s.channels = p.pass == Pass::kWgrad ? s.tap_weights() : s.groups * s.tiled_width;
  s.lanes = t.lanes;
  s.slots = t.slots;
  s.strip = t.strip;
  s.min_blocks = t.min_blocks;
  // Keeps every thread of the reduction busy.
  s.parts = std::clamp(s.slots / kStagedAccumulators, 1, kMaxParts);
  return s;
}

UsualKernel KernelOf(const Problem& p, const Schedule& s) {
  const char* index = NeedsWideIndex(s) ? "long long" : "int";
  const bool wgrad = p.pass == Pass::kWgrad;
  return {.name = EngineName(p.pass, s),
          .family = "depthwise",
          .constants = Concat("using Index = ", index, ";\nusing UnsignedIndex = unsigned ", index,
                              ";\n", DefineSchedule("Schedule", s)),
          .capability = 50,
          .threads = s.threads(),
          .shared_bytes = 0,
          .columns = s.lane_blocks() * (wgrad ? s.chunks() : 1),
          .steps = CeilDiv(s.tiles(), s.slots),
          .loops = wgrad,
          .parts = wgrad ? s.parts : 0,
          .starts_at_any_pixel = true};
}

}  // namespace jcc::depthwise
