#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "conv/depthwise/schedules.h"

namespace jcc::depthwise {
namespace {

// Effective rates for one multiprocessor, fitted to the times of 1,200 random schedules on an H200.
// On another GPU they rank less well, which the tuner's timing makes up for.
constexpr double kInstructionsPerCycle = 3.6;
constexpr double kL1LinesPerCycle = 1.6;
constexpr double kL2BytesPerCycle = 55;
constexpr double kDramBytesPerCycle = 21;
constexpr double kPartialLinePenalty = 1.2;
// The same fit gave one warp's cycles per instruction, and its stall per loaded word when
// multiplied by its spare registers.
constexpr double kCyclesPerInstruction = 1.25;
constexpr double kStallCycles = 2200;
constexpr double kFreeRegisters = 135;

// A sweep's step takes at least as long as a load from a busy DRAM.
constexpr double kMissCycles = 1000;

constexpr double kLineBytes = 128;
// Each scheduler has its own share of the registers and of the warps.
constexpr int kSchedulers = 4, kSchedulerRegisters = 16384;

// What a thread does for one chunk of taps or one step of a sweep, leaving out what is padding for
// every tile.
struct Work {
  double products = 1, loads = 1, tile = 1, chunk = 1;

  Work operator*(const Work& other) const {
    return {products * other.products, loads * other.loads, tile * other.tile, chunk * other.chunk};
  }
};

Work WorkAlong(const Axis& a) {
  Work work{0, 0, 1.0 * a.tile, 1.0 * a.chunk};
  for (int i = 0; i < a.span(); ++i) {
    if (a.is_always_padding(i)) continue;
    const int64_t first = CeilDiv(std::max(i - a.chunk + 1, 0), a.slide);
    const int64_t users = std::min<int64_t>(i / a.slide, a.tile - 1) - first + 1;
    work.products += users;
    work.loads += users > 0;
  }
  return work;
}

Work WorkOf(const Schedule& s) {
  const auto& [d, h, w] = s.axes;
  const double rows = s.step, taps = h.chunk;
  const Work step{rows * taps, rows * std::min<double>(h.slide, taps), rows, taps};
  return WorkAlong(d) * (s.sweeps ? step : WorkAlong(h)) * WorkAlong(w);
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

double TiledLines(const Schedule& s, double width) {
  const Axis& w = s.axes[2];
  return AccessLines(s, width, s.vector, w.spacing > 1 ? 1 : w.tile);
}

double SourceLines(const Schedule& s, double width) {
  const Axis& w = s.axes[2];
  const double step = (w.spacing > 1 ? 1 : w.tile) * (s.transposed ? 1 : w.stride);
  return AccessLines(s, width, SourceVector(s), step);
}

// What one warp needs for one tile. The constants in the counts of instructions are index
// arithmetic, as found in the machine code.
struct Demand {
  double instructions, l1_lines, cycles;
};

Demand UnrolledDemand(const Problem& p, const Schedule& s) {
  const bool wgrad = p.pass == Pass::kWgrad;
  const Work work = WorkOf(s);
  const double width = ByteWidth(p.dtype), widens = width == 2;
  const double rounds = s.chunks() * (wgrad ? 1 : s.source_width);
  const double held = wgrad ? work.tile : work.chunk, stores = wgrad ? 0 : work.tile;

  const double instructions =
      rounds * (s.vector * work.products + work.loads * (1.5 + SourceVector(s) * widens) +
                held * (1 + s.vector * widens) + (wgrad ? 50 : 12)) +
      stores * (2 + s.vector * widens / 2) + (wgrad ? 0 : 50);
  const double tiled_lines = TiledLines(s, width);
  const double l1_lines =
      rounds * (work.loads * SourceLines(s, width) + held * (wgrad ? tiled_lines : 1)) +
      2 * stores * tiled_lines;
  // Spare registers let a warp have more loads in flight, and so stall less often.
  const double words = rounds * work.loads * std::max(SourceVector(s) * width / 4, 1.0);
  const double spare = RegisterLimit(s.threads(), s.min_blocks) - Registers(p, s);
  return {instructions, l1_lines,
          kCyclesPerInstruction * instructions + kStallCycles * words / (spare + kFreeRegisters)};
}

Demand SweepDemand(const Problem& p, const Schedule& s) {
  const bool wgrad = p.pass == Pass::kWgrad;
  const Work work = WorkOf(s);
  const double width = ByteWidth(p.dtype), carried = work.tile / s.step * s.carried_rows();
  const Axis& h = s.axes[1];
  const int64_t rows = std::min<int64_t>(h.span(), CeilDiv(h.source_size, std::abs(h.source_step)));
  const double steps = std::max(CeilDiv(h.tile, s.step), CeilDiv(rows - 1, s.step * h.slide) + 1);

  // Carried sums move as they are added to, but carried cotangents have to be copied.
  const double per_position = wgrad ? 1.5 + s.vector : 1.5 + s.vector * (width == 2) / 2.0;
  const double per_step = s.vector * work.products + work.loads * (1.5 + SourceVector(s)) +
                          work.tile * per_position + wgrad * carried * s.vector + 4 * s.step + 20;
  const double once = 150 + carried * per_position + (wgrad ? 0 : work.chunk * (1 + s.vector));
  const double l1_lines = steps * (work.loads * SourceLines(s, width) +
                                   (wgrad ? 1 : 2) * work.tile * TiledLines(s, width));
  return {steps * per_step + once, l1_lines,
          steps * std::max(kCyclesPerInstruction * per_step, kMissCycles) + 1.5 * kMissCycles};
}

int UnrolledRegisters(Pass pass, const Schedule& s) {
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

// A step's operands are there twice: as floats, and as the words of the next step.
int SweepRegisters(const Problem& p, const Schedule& s) {
  const Work work = WorkOf(s);
  auto words = [&](int vector) { return CeilDiv(vector * ByteWidth(p.dtype), 4); };
  const double positions = work.tile / s.step * (s.step + s.carried_rows());
  return (work.chunk + positions) * s.vector +
         work.loads * (SourceVector(s) + words(SourceVector(s))) +
         (p.pass == Pass::kWgrad ? 1.5 * work.tile * words(s.vector) + 24 : 14);
}

// The registers for a region's fetched operands, and for its coefficients and sums, which only a
// sweep keeps throughout.
int RegionRegisters(const Problem& p, const Schedule& s) {
  const region::Region& r = p.region;
  if (r.sums.empty()) return 0;
  const int words = CeilDiv(s.vector * ByteWidth(p.result_dtype), 4);
  return r.Reads(true).size() * WorkOf(s).tile * words +
         s.sweeps * (r.Reads(false).size() + r.columns() + r.has_moments()) * s.vector;
}

}  // namespace

int RegisterLimit(int threads, int min_blocks) {
  const int64_t warps = CeilDiv(CeilDiv(threads, 32) * min_blocks, kSchedulers);
  return std::min<int>(kSchedulerRegisters / (32 * warps) / 8 * 8, 255);
}

int Registers(const Problem& p, const Schedule& s) {
  return (s.sweeps ? SweepRegisters(p, s) : UnrolledRegisters(p.pass, s)) + RegionRegisters(p, s);
}

double BlockFootprint(Pass pass, const Schedule& s) {
  auto extent = [&](const Axis& a, double tiles) {
    const double taps = pass == Pass::kWgrad ? a.chunk : a.taps();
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
  const Demand warp = s.sweeps ? SweepDemand(p, s) : UnrolledDemand(p, s);
  const auto& [d, h, w] = s.axes;
  const double visits = wgrad ? s.chunks() : 1;

  // These counts are for one multiprocessor. A sweep's blocks are few and long, so the busiest
  // multiprocessor and scheduler set the time.
  auto whole = [&](double count) { return s.sweeps ? std::ceil(count) : count; };
  const double blocks =
      whole(1.0 * s.lane_blocks() * CeilDiv(s.tiles(), s.slots) / multiprocessors);
  const double warps = blocks * CeilDiv(s.threads(), 32);
  const double share = std::min(warps, warps / blocks * s.min_blocks) / kSchedulers;
  const double run = s.lanes * s.vector * ByteWidth(p.dtype);
  const double positions = BlockFootprint(p.pass, s) + 1.0 * s.slots * d.tile * h.tile * w.tile;
  const double bytes =
      p.bytes(kX) + p.bytes(kY) + FurtherBytes(p.region, p.result_dtype, p.shape(p.result()));
  const double dram_bytes =
      bytes / multiprocessors * (run < kLineBytes && s.lane_blocks() > 1 ? kPartialLinePenalty : 1);
  const double limits[] = {
      warps * warp.instructions / kInstructionsPerCycle * whole(share) / share,
      warps * warp.l1_lines / kL1LinesPerCycle,
      blocks * run * positions * visits / kL2BytesPerCycle,
      dram_bytes / kDramBytesPerCycle,
      whole(blocks / s.min_blocks) * warp.cycles,
  };
  // The units overlap, but not perfectly, so this is a soft maximum.
  double squares = 0;
  for (double limit : limits) squares += limit * limit;
  // The last blocks run alone, and the weight gradient's then add up every thread's sums.
  const double tail = s.sweeps ? 0 : 0.6 * warp.cycles / visits;
  const double sums = 1.0 * d.chunk * h.chunk * w.chunk * s.vector * s.threads() * s.min_blocks;
  return std::sqrt(squares) + tail + (wgrad ? sums / 20 : 0);
}

}  // namespace jcc::depthwise
