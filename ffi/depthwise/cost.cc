#include "depthwise/cost.h"

#include <algorithm>
#include <cmath>

namespace jcc::depthwise {
namespace {

// Effective rates for one multiprocessor, fitted to the times of 1,200 random schedules on an H200.
// On another GPU they rank less well, which the tuner's timing makes up for.
constexpr double kInstructionsPerCycle = 3.6;
constexpr double kL1LinesPerCycle = 1.6;
constexpr double kL2BytesPerCycle = 55;
constexpr double kDramBytesPerCycle = 21;
constexpr double kPartialLinePenalty = 1.2;
// And for one warp: its pace, and its stall for a word that it loads, times its spare registers.
constexpr double kCyclesPerInstruction = 1.25;
constexpr double kStallCycles = 2200;
constexpr double kFreeRegisters = 135;

constexpr double kLineBytes = 128;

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

// The cache lines that a warp touches in an access of `vector` elements each, whose tiles are
// `step` positions apart.
double AccessLines(const Schedule& s, double width, int vector, double step) {
  const double run = s.lanes * vector * width, runs = std::max(1.0, 32.0 / s.lanes);
  const double distance = s.strip > 1 ? step * s.channels * width : kLineBytes;
  const double lines = distance > run ? runs * std::min(distance / kLineBytes, 1.0) : 1;
  return std::max({32 * vector * width / kLineBytes, lines, 1.0});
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
  const double tiled_access = AccessLines(s, width, s.vector, step);
  const double source_access =
      AccessLines(s, width, source_vector, step * (s.transposed ? 1 : w.stride));
  const double l1_lines = steps * (work.loads * source_access + held * (wgrad ? tiled_access : 1)) +
                          2 * stores * tiled_access;
  // Spare registers let a warp have more loads in flight, and so stall less often.
  const double words = steps * work.loads * std::max(source_vector * width / 4, 1.0);
  const double spare = RegisterLimit(s.threads(), s.min_blocks) - Registers(p.pass, s);
  const double lifetime =
      kCyclesPerInstruction * instructions + kStallCycles * words / (spare + kFreeRegisters);

  // For one multiprocessor.
  const double blocks = 1.0 * s.lane_blocks() * CeilDiv(s.tiles(), s.slots) / multiprocessors;
  const double warps = blocks * CeilDiv(s.threads(), 32);
  const double run = s.lanes * s.vector * width;
  const double l2_bytes =
      blocks * run * (BlockFootprint(p.pass, s) + s.slots * work.tile) * (wgrad ? steps : 1);
  const double dram_bytes = 1.0 * (p.bytes(kX) + p.bytes(kY)) / multiprocessors *
                            (run < kLineBytes && s.lane_blocks() > 1 ? kPartialLinePenalty : 1);
  const double limits[] = {
      warps * instructions / kInstructionsPerCycle,
      warps * l1_lines / kL1LinesPerCycle,
      l2_bytes / kL2BytesPerCycle,
      dram_bytes / kDramBytesPerCycle,
      blocks / s.min_blocks * lifetime,
  };
  // The units overlap, but not perfectly, so this is a soft maximum.
  double squares = 0;
  for (double limit : limits) squares += limit * limit;
  // The last blocks run alone, and the weight gradient's then add up every thread's sums.
  const double tail = 0.6 * lifetime / (wgrad ? steps : 1);
  const double reduction = wgrad ? work.chunk * s.vector * s.threads() * s.min_blocks / 20.0 : 0;
  return std::sqrt(squares) + tail + reduction;
}

}  // namespace jcc::depthwise
