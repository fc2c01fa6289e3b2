#include "depthwise/cost.h"

#include <algorithm>
#include <cmath>

namespace jcc::depthwise {
namespace {

// What a thread does for one chunk of taps, leaving out what is padding for every tile.
struct Work {
  double products = 1, loads = 1, tile = 1, chunk = 1;
};

Work WorkOf(const Schedule& s) {
  Work work;
  for (const Axis& a : s.axes) {
    int products = 0, loads = 0;
    for (int i = 0; i < a.span(); ++i) {
      if (a.is_always_padding(i)) continue;
      const int64_t first = CeilDiv(std::max(i - a.chunk + 1, 0), a.slide);
      const int64_t users = std::min<int64_t>(i / a.slide, a.tile - 1) - first + 1;
      products += users;
      loads += users > 0;
    }
    work = {work.products * products, work.loads * loads, work.tile * a.tile, work.chunk * a.chunk};
  }
  return work;
}

int SourceVector(const Schedule& s) { return s.tiled_width > 1 ? 1 : s.vector; }

}  // namespace

int Registers(Pass pass, const Schedule& s) {
  const bool wgrad = pass == Pass::kWgrad;
  const auto& [d, h, w] = s.axes;
  auto summed = [&](const Axis& a) { return wgrad ? a.chunk : a.tile; };
  auto held = [&](const Axis& a) { return wgrad ? a.tile : a.chunk; };
  // A row of the held operand is live for as long as the walk has a use for it.
  auto overlap = [](const Axis& a) { return std::min(a.tile, a.chunk); };
  const int live = held(w) * (overlap(d) > 1 ? overlap(d) * held(h) : overlap(h));
  return (summed(d) * summed(h) * summed(w) + live) * s.vector +
         std::min(w.span(), 8) * SourceVector(s) + 20;
}

double BlockFootprint(Pass pass, const Schedule& s) {
  auto extent = [&](const Axis& a, double tiles) {
    const double taps = pass == Pass::kWgrad ? a.chunk : CeilDiv(a.window, a.tap_step);
    const double phases = std::min<double>(tiles, a.spacing);
    const double runs = s.transposed ? std::min<double>(phases, -a.source_step) : phases;
    return std::min<double>(a.source_size, runs * ((tiles / phases * a.tile - 1) * a.slide + taps));
  };
  const auto& [d, h, w] = s.axes;
  const double across = std::min<double>(s.strip, s.slots);
  const double down = std::min<double>(s.slots / across, h.tiles);
  return extent(d, 1) * extent(h, down) * extent(w, across) * s.slots / (across * down);
}

double Microseconds(const Problem& p, const Schedule& s, int multiprocessors) {
  const bool wgrad = p.pass == Pass::kWgrad;
  const Work work = WorkOf(s);
  const double width = ByteWidth(p.dtype), widens = width == 2;
  const double steps = s.chunks() * (wgrad ? 1 : s.source_width);
  const double blocks = s.lane_blocks() * CeilDiv(s.tiles(), s.slots);
  const double warps = blocks * CeilDiv(s.threads(), 32);
  const double held = wgrad ? work.tile : work.chunk;
  const double instructions =
      steps * (s.vector * work.products + work.loads * (1.5 + SourceVector(s) * widens) +
               held * (1 + s.vector * widens) + (wgrad ? 50 : 12)) +
      (wgrad ? 0 : 50 + work.tile * (1.5 + s.vector * widens / 2));
  const Axis& w = s.axes[2];
  auto waves = [&](int vector, double step) {
    const double run = s.lanes * vector * width, runs = std::max(1.0, 32.0 / s.lanes);
    const double distance = s.strip > 1 ? step * s.channels * width : 1e9;
    return std::max({32 * vector * width / 128, 1.0,
                     distance > run ? std::min(runs, runs * distance / 128) : 0});
  };
  const double step = w.spacing > 1 ? 1 : w.tile;
  const double l1 =
      steps * (work.loads * waves(SourceVector(s), step * (s.transposed ? 1 : w.stride)) +
               held * (wgrad ? waves(s.vector, step) : 1)) +
      (wgrad ? 0 : 2 * work.tile * waves(s.vector, step));
  const double l2 = blocks * s.lanes * s.vector * width *
                    (BlockFootprint(p.pass, s) + s.slots * work.tile) * (wgrad ? steps : 1);
  double sum = 0;
  for (double t :
       {warps * instructions / (4 * 1750.0 * multiprocessors),
        warps * l1 / (1750.0 * multiprocessors), l2 / 5.5e6, (p.bytes(kX) + p.bytes(kY)) / 4e6})
    sum += t * t * t;
  return std::cbrt(sum);
}

}  // namespace jcc::depthwise
