#include "depthwise/cost.h"

#include <algorithm>
#include <cmath>

namespace jcc::depthwise {
namespace {

// A data-centre GPU in round numbers. Only their ratios matter, and those vary little.
constexpr double kDramBytesPerCycle = 15;  // For each multiprocessor, as is the next.
constexpr double kL2BytesPerCycle = 24;
constexpr double kMissCycles = 700;
constexpr int kSchedulers = 4;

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

// The L1 cycles for a warp's access of `vector` elements each, whose tiles are `step` positions
// apart.
double AccessCycles(const Schedule& s, double width, int vector, double step) {
  constexpr double kLine = 128;
  const double run = s.lanes * vector * width, runs = std::max(1.0, 32.0 / s.lanes);
  const double distance = s.strip > 1 ? step * s.channels * width : kLine;
  const double lines = distance > run ? runs * std::min(distance / kLine, 1.0) : 1;
  return std::max({32 * vector * width / kLine, lines, 1.0});
}

}  // namespace

int RegisterLimit(int threads, int min_blocks) {
  return std::min<int>(kRegisterFile / (CeilDiv(threads, 32) * 32 * min_blocks) / 8 * 8, 255);
}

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

double Cycles(const Problem& p, const Schedule& s, int multiprocessors) {
  const bool wgrad = p.pass == Pass::kWgrad;
  const Work work = WorkOf(s);
  const double width = ByteWidth(p.dtype), widens = width == 2;
  const double steps = s.chunks() * (wgrad ? 1 : s.source_width);
  const double held = wgrad ? work.tile : work.chunk, stores = wgrad ? 0 : work.tile;
  const int source_vector = SourceVector(s);

  // For one warp and one tile. The constants are index arithmetic, as counted in the machine code.
  const double instructions =
      steps * (s.vector * work.products + work.loads * (1.5 + source_vector * widens) +
               held * (1 + s.vector * widens) + (wgrad ? 50 : 12)) +
      stores * (2 + s.vector * widens / 2) + (wgrad ? 0 : 50);
  const Axis& w = s.axes[2];
  const double step = w.spacing > 1 ? 1 : w.tile;
  const double tiled_access = AccessCycles(s, width, s.vector, step);
  const double source_access =
      AccessCycles(s, width, source_vector, step * (s.transposed ? 1 : w.stride));
  const double l1_cycles =
      steps * (work.loads * source_access + held * (wgrad ? tiled_access : 1)) +
      2 * stores * tiled_access;
  // A warp stalls once for each batch of loads that its spare registers can hold.
  const double words = work.loads * std::max(source_vector * width / 4, 1.0);
  const int warps_per_block = CeilDiv(s.threads(), 32);
  const double spare = RegisterLimit(s.threads(), s.min_blocks) - Registers(p.pass, s) + 16;
  const double lifetime = 1.5 * instructions +
                          kMissCycles * (0.5 + steps * std::max(words / std::max(spare, 8.0), 0.5));

  // For one multiprocessor.
  const double blocks = 1.0 * s.lane_blocks() * CeilDiv(s.tiles(), s.slots) / multiprocessors;
  const double warps = blocks * warps_per_block;
  const double l2_bytes = blocks * s.lanes * s.vector * width *
                          (BlockFootprint(p.pass, s) + s.slots * work.tile) * (wgrad ? steps : 1);
  const double limits[] = {
      warps * instructions / kSchedulers,
      warps * l1_cycles,
      l2_bytes / kL2BytesPerCycle,
      (p.bytes(kX) + p.bytes(kY)) / kDramBytesPerCycle / multiprocessors,
      blocks / s.min_blocks * lifetime,
  };
  // The units overlap, but not perfectly, so this is a soft maximum. The last blocks run alone.
  double cubes = 0;
  for (double limit : limits) cubes += limit * limit * limit;
  return std::cbrt(cubes) + lifetime / (wgrad ? steps : 1) / 2;
}

}  // namespace jcc::depthwise
