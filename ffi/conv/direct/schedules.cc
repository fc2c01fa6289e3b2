#include <algorithm>
#include <array>
#include <cmath>

#include "base/arithmetic.h"
#include "conv/direct/recipes.h"

namespace jcc::direct {
namespace {

constexpr size_t kProposals = 4;
constexpr int kMaxAccumulators = 64, kMaxColumns = 16;
constexpr int kMaxSharedAccumulators = 8192;  // In a block. They pass through static shared memory.
constexpr int64_t kMaxPartialBytes = 16 << 20;

Schedule Untiled(const Problem& p) {
  Schedule s{};
  s.dgrad = p.pass == Pass::kDgrad;
  s.wgrad = p.pass == Pass::kWgrad;
  s.outputs_last = p.outputs_last;
  s.batch = p.x.front();
  s.groups = p.groups();
  s.inputs = p.w.back();
  s.outputs = p.w.front() / p.groups();
  s.element_bytes = ByteWidth(p.dtype);
  for (int i = 0; i < 3; ++i) s.axes[i] = p.axis(i);
  s.splits = 1;
  return s;
}

// So many of a warp's threads lie so many elements apart.
struct Spread {
  double count, distance;
};

// The L1 cache's cycles for one access of a warp: one for each line that it touches.
double Access(const Schedule& s, int elements, std::array<Spread, 4> spreads) {
  std::ranges::sort(spreads, {}, &Spread::distance);
  const double line = 128 / s.element_bytes;
  double span = elements, pieces = 1;
  for (const auto& [count, distance] : spreads) {
    if (distance <= std::max(span, line)) {
      span += (count - 1) * distance;
    } else {
      pieces *= count;
    }
  }
  return std::max(pieces * std::ceil(span / line), elements * s.element_bytes / 8.0);
}

struct Loads {
  double source, columns, result;  // Cycles for one access to each.
};

Loads LoadsOf(const Schedule& s) {
  int left = 32;
  auto take = [&](int lanes) -> double {
    lanes = std::min(lanes, left);
    left /= lanes;
    return lanes;
  };
  const double channels = take(s.channel_lanes), columns = take(s.column_lanes);
  const double rows = take(s.row_lanes), k_lanes = take(s.k_lanes);
  const double depth = s.depth, width = s.columns, source = s.source_channels();
  const double pixel = s.groups * source, result_pixel = s.groups * s.column_channels();
  const Spread groups{std::ceil(columns / s.group_tiles()), source}, none{1, 0};
  const int stride = s.axes[2].stride, access = s.access();
  if (s.wgrad) {
    const double vectors = std::min<double>(rows, s.vectors());
    const Spread taps{std::ceil(rows / vectors), pixel * s.axes[2].dilation};
    return {Access(s, s.depth, {{{vectors, depth}, taps, groups, {k_lanes, pixel * stride}}}),
            Access(s, access, {{{columns, width}, {k_lanes, result_pixel}, none, none}}),
            Access(s, access, {{{columns, width}, {rows, result_pixel}, none, none}})};
  }
  const Spread taps{k_lanes, source * result_pixel};
  const Spread across{columns, width * source * (s.dgrad ? s.groups : s.window())};
  return {
      Access(
          s, s.depth,
          {{{channels, depth}, groups, {rows, pixel * (s.dgrad ? 1 : stride)}, {k_lanes, pixel}}}),
      s.weights_lie_across()
          ? Access(s, access, {{{columns, width}, {channels, depth * result_pixel}, taps, none}})
          : Access(s, s.depth, {{{channels, depth}, across, taps, none}}),
      Access(s, access, {{{columns, width}, {rows, result_pixel}, none, none}})};
}

double Resident(const Schedule& s) {
  const double registers = 32 + s.lines() * s.columns + 3 * s.rows +
                           std::min(s.unrolled(), 2) * (s.rows + s.columns) * s.depth;
  return std::clamp(std::floor(65536 / (registers * s.threads())), 1.0, 2048.0 / s.threads());
}

// The cycles of the busiest multiprocessor, which issues instructions, serves loads, or waits for
// them.
double Cycles(const Schedule& s, const Loads& loads, int multiprocessors) {
  constexpr double kLatency = 450, kL2BytesPerCycle = 28, kSecondKernel = 3500;
  const double outer =
      s.wgrad ? RoundUp(CeilDiv(s.positions(), 1LL * s.splits * s.k_lanes), s.unrolled())
              : DivUp(s.taps(), s.k_lanes);
  const double steps = s.wgrad ? outer : outer * DivUp(s.vectors(), s.channel_lanes);
  const double accesses = s.columns / s.access(), sums = s.lines() * s.columns;
  const double column_loads = s.wgrad                  ? accesses
                              : s.weights_lie_across() ? s.depth * accesses
                                                       : s.columns;
  const double widened =
      s.element_bytes == 2 ? s.rows * s.depth + (s.wgrad ? 1 : s.depth) * s.columns : 0;
  const double shared = s.sharers() > 1 ? 2 * sums : 0, stores = s.lines() * accesses / s.sharers();
  const double instructions = steps * (s.products() + 2 * (s.rows + column_loads) + widened) +
                              outer * (12 + 6 * s.rows) + 60 + 25 * s.rows + 2 * shared +
                              std::ceil(stores) * (20 + 8 * s.access());
  const double cache = steps * (s.rows * loads.source + column_loads * loads.columns) + shared +
                       2 * stores * loads.result;
  // What a block reads more than once, it mostly finds in the L1 cache.
  const double fetched =
      steps * s.sharers() * s.element_bytes *
      (s.column_lanes * s.columns * (s.wgrad ? 1 : s.depth) * (s.wgrad ? 1 : 0.3) +
       s.row_lanes * s.rows * s.depth * DivUp(s.column_lanes, s.group_tiles()) /
           std::sqrt(s.taps()));
  const double blocks = CeilDiv(s.blocks() * s.splits, multiprocessors), warps = s.threads() / 32;
  const double busy =
      blocks * std::hypot(warps * instructions / 4, warps * cache, fetched / kL2BytesPerCycle);
  const double waiting = std::ceil(blocks / Resident(s)) *
                         ((std::ceil(steps / s.unrolled()) + 2) * kLatency + 2 * instructions);
  const double weights = 1.0 * s.window() * s.inputs * s.outputs * s.groups;
  const double adding = kSecondKernel + 8 * weights * s.splits / kL2BytesPerCycle / multiprocessors;
  return std::hypot(busy, waiting) + (s.splits > 1 ? adding : 0);
}

struct Ranked {
  double cycles;
  Schedule schedule;
};

// Keeps the best way to arrange a block's threads around the schedule's tile.
void AddLanes(Schedule s, int multiprocessors, std::vector<Ranked>& all) {
  const int64_t part_bytes = 4LL * s.window() * s.inputs * s.outputs * s.groups;
  Ranked best[2] = {{INFINITY, s}, {INFINITY, s}};  // With few sharers or splits, and with many.
  auto rank = [&](const Loads& loads) {
    const double cycles = Cycles(s, loads, multiprocessors);
    Ranked& rival = best[s.wgrad ? s.splits > 1 : s.sharers() > 4];
    if (cycles < rival.cycles) rival = {cycles, s};
  };
  const int threads = s.lines() * s.columns * 256 > kMaxSharedAccumulators ? 128 : 256;
  const int vectors = s.wgrad ? 1 : s.vectors(), k = s.wgrad ? s.positions() : s.taps();
  auto fits = [](int lanes, int room, int64_t work) { return lanes <= room && lanes < 2 * work; };
  for (s.column_lanes = 1; fits(s.column_lanes, 64, s.groups * s.group_tiles());
       s.column_lanes *= 2) {
    const int room = threads / s.column_lanes;
    for (s.channel_lanes = 1; fits(s.channel_lanes, room, vectors); s.channel_lanes *= 2) {
      for (s.k_lanes = 1; fits(s.k_lanes, room / s.channel_lanes, k); s.k_lanes *= 2) {
        s.row_lanes = room / s.sharers();
        s.splits = 1;
        const Loads loads = LoadsOf(s);
        rank(loads);
        if (!s.wgrad) continue;
        s.splits = std::min<int64_t>(
            {static_cast<int64_t>(Resident(s) * multiprocessors) / s.blocks(),
             CeilDiv(k, s.k_lanes * s.unrolled()), kMaxPartialBytes / part_bytes});
        if (s.splits > 1) rank(loads);
      }
    }
  }
  for (const Ranked& ranked : best) {
    if (ranked.cycles < INFINITY) all.push_back(ranked);
  }
}

// The model is rough, so timing near twins would waste the few proposals.
double Likeness(const Schedule& a, const Schedule& b) {
  auto near = [](double x, double y) { return std::max(x / y, y / x) < 2; };
  const int shared = near(a.products(), b.products()) + near(a.columns, b.columns) +
                     near(a.sharers(), b.sharers()) + ((a.splits > 1) == (b.splits > 1));
  return std::pow(shared / 4.0, 2);
}

}  // namespace

std::vector<Schedule> ProposeSchedules(const Problem& p, int multiprocessors) {
  Schedule s = Untiled(p);
  std::vector<Ranked> all;
  const int widest = Gcd(s.source_channels(), 16 / s.element_bytes), channels = s.column_channels();
  for (s.depth = widest; s.depth >= DivUp(widest, 2); s.depth /= 2) {
    for (s.columns = 1; s.columns <= std::min(kMaxColumns, channels); ++s.columns) {
      if (channels % s.columns && s.columns != 4 && s.columns != 8) continue;
      for (s.rows = 1; s.rows <= 8 && s.lines() * s.columns <= kMaxAccumulators; s.rows *= 2) {
        if ((s.rows + s.columns) * s.depth <= 96) AddLanes(s, multiprocessors, all);
      }
    }
  }
  std::vector<Schedule> proposed;
  while (proposed.size() < kProposals && !all.empty()) {
    const auto best = std::ranges::min_element(all, {}, &Ranked::cycles);
    proposed.push_back(best->schedule);
    all.erase(best);
    for (Ranked& other : all) other.cycles *= 1 + 0.4 * Likeness(proposed.back(), other.schedule);
  }
  return proposed;
}

}  // namespace jcc::direct
