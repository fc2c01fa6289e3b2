#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <set>

#include "base/arithmetic.h"
#include "conv/depthwise/schedules.h"

namespace jcc::depthwise {
namespace {

constexpr size_t kProposals = 5;  // Of each kind: unrolled and swept.
constexpr int kBlockThreads = 128;
// These bound the unrolled code, and with it the time to compile.
constexpr int kMaxProducts = 1400, kMaxSweptProducts = 800;
constexpr int kMaxSpan = 260, kMaxSweptSpan = 40;
// In an unrolled tile the estimate of registers is rough, and loading ahead takes spare ones.
constexpr double kUnrolledRegisterMargin = 1.25;

struct AxisChoice {
  int tile, chunk, sweep_step;
};

int64_t Positions(const Axis& a) { return CeilDiv(a.tiled_size, a.spacing); }

std::vector<AxisChoice> UnrolledChoices(const Axis& a, bool whole_window) {
  std::vector<AxisChoice> choices;
  for (int tile : EvenPieces(Positions(a), {1, 2, 3, 4, 6, 7, 8, 12, 16, 24, 32})) {
    for (int chunk : EvenPieces(a.taps(), {1, 2, 4, 8, 16, 32})) {
      if (whole_window && chunk < a.taps()) continue;
      if ((tile - 1) * a.slide + chunk <= kMaxSpan) choices.push_back({tile, chunk, 0});
    }
  }
  return choices;
}

std::vector<AxisChoice> SweptChoices(const Axis& a) {
  std::vector<AxisChoice> choices;
  if (a.taps() > kMaxSpan) return choices;
  for (int tile : EvenPieces(Positions(a), {8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512})) {
    for (int step : {1, 2, 3, 4, 6, 8, 12, 16}) {
      if (2 * step <= tile && step * a.slide <= kMaxSweptSpan) {
        choices.push_back({tile, static_cast<int>(a.taps()), step});
      }
    }
  }
  return choices;
}

// A sweep stores its sums after one round, which must have a tap for every position.
bool CanSweep(const Problem& p, const Schedule& s) {
  if (p.pass == Pass::kWgrad) return true;
  auto leaves_gaps = [](const Axis& a) { return a.common > 1 || a.window < a.tap_step; };
  return s.source_width == 1 && !(s.transposed && std::ranges::any_of(s.axes, leaves_gaps));
}

// A vector must be contiguous and aligned in the result, the weights and the source.
bool CanVectorise(const Problem& p, const Schedule& s, int vector) {
  if (vector == 1) return true;
  if (vector * ByteWidth(p.dtype) > 16 || s.source_width > 1 || p.w.back() > 1) return false;
  return (s.tiled_width > 1 ? s.tiled_width : s.groups) % vector == 0;
}

// The number of lanes near `target` that leaves the fewest idle.
int ChooseLanes(int64_t vectors, int target) {
  auto waste = [&](int lanes) {
    const bool splits_warps = !std::has_single_bit<unsigned>(lanes) && lanes != vectors;
    return CeilDiv(vectors, lanes) * lanes *
           (1 + 0.03 * std::abs(std::log2(1.0 * lanes / target))) * (splits_warps ? 1.02 : 1);
  };
  int best = 1;
  for (int lanes = 2; lanes <= std::min<int64_t>(vectors, 64); ++lanes) {
    if (waste(lanes) < waste(best)) best = lanes;
  }
  return best;
}

// Pairs of a vector and a number of lanes. A sweep has few warps, so it also tries the narrower
// blocks that may fill more of them.
std::set<std::pair<int, int>> ChannelChoices(const Problem& p, const Schedule& s) {
  std::set<std::pair<int, int>> choices;
  for (int vector : {1, 2, 4, 8}) {
    if (!CanVectorise(p, s, vector)) continue;
    choices.emplace(vector, ChooseLanes(s.channels / vector, 32));
    if (s.sweeps) choices.emplace(vector, ChooseLanes(s.channels / vector, 16));
  }
  return choices;
}

// The strip that lets a block read the least. With only a few channels a warp has to lie along the
// width, or its accesses would not coalesce.
int64_t ChooseStrip(const Problem& p, Schedule s) {
  const int64_t tiles = s.axes[2].tiles, run = s.lanes * s.vector * ByteWidth(p.dtype);
  if (run < 32) return tiles;
  int64_t best = s.strip = tiles;
  double least = BlockFootprint(p.pass, s);
  for (s.strip = std::min<int64_t>(s.slots, tiles); s.strip >= 1; --s.strip) {
    if (tiles % s.strip != 0) continue;
    if (const double footprint = BlockFootprint(p.pass, s); footprint < least) {
      best = s.strip;
      least = footprint;
    }
  }
  return best;
}

struct Ranked {
  double cost;
  Schedule schedule;
};

// These two count only the unrolled part of a tile.
double Products(const Schedule& s) {
  const auto& [d, h, w] = s.axes;
  return 1.0 * s.vector * d.tile * s.step * w.tile * d.chunk * h.chunk * w.chunk;
}
double Span(const Schedule& s) {
  const auto& [d, h, w] = s.axes;
  return 1.0 * d.span() * (s.sweeps ? s.step * h.slide : h.span()) * w.span();
}

// Chooses the strip and the occupancy, unless the schedule is too large.
std::optional<Ranked> Complete(const Problem& p, Schedule s, int multiprocessors) {
  if (Products(s) > (s.sweeps ? kMaxSweptProducts : kMaxProducts)) return std::nullopt;
  if (Span(s) > (s.sweeps ? kMaxSweptSpan : kMaxSpan)) return std::nullopt;
  const double registers = Registers(p, s) * (s.sweeps ? 1 : kUnrolledRegisterMargin);
  std::optional<Ranked> best;
  for (int min_blocks : {2, 3, 4, 5, 6, 8}) {
    if (RegisterLimit(s.threads(), min_blocks) < registers) break;
    if (!best) s.strip = ChooseStrip(p, s);
    s.min_blocks = min_blocks;
    const double cost = Cycles(p, s, multiprocessors);
    if (!best || cost < best->cost) best = {cost, s};
  }
  return best;
}

std::vector<Ranked> RankAll(const Problem& p, bool sweeps, int multiprocessors) {
  Tiling t{1, {1, 1, 1}, {1, 1, 1}, 1, 1, 1, 1, sweeps};
  const Schedule plain = MakeSchedule(p, t);
  std::vector<Ranked> all;
  if (sweeps && !CanSweep(p, plain)) return all;
  const auto ds = UnrolledChoices(plain.axes[0], sweeps);
  const auto hs = sweeps ? SweptChoices(plain.axes[1]) : UnrolledChoices(plain.axes[1], false);
  const auto ws = UnrolledChoices(plain.axes[2], sweeps);
  for (const auto& [vector, lanes] : ChannelChoices(p, plain)) {
    t.vector = vector;
    t.lanes = lanes;
    t.slots = kBlockThreads / lanes;
    for (const AxisChoice& d : ds) {
      for (const AxisChoice& h : hs) {
        for (const AxisChoice& w : ws) {
          t.tile = {d.tile, h.tile, w.tile};
          t.chunk = {d.chunk, h.chunk, w.chunk};
          t.sweep_step = h.sweep_step;
          if (auto ranked = Complete(p, MakeSchedule(p, t), multiprocessors))
            all.push_back(*ranked);
        }
      }
    }
  }
  return all;
}

// The model is rough, so timing near twins of one schedule would waste the few proposals.
double Likeness(const Schedule& a, const Schedule& b) {
  auto near = [](double x, double y) { return std::max(x / y, y / x) < 1.5; };
  int shared = 2 * (a.vector == b.vector) + near(Products(a), Products(b));
  shared += std::ranges::equal(a.axes, b.axes, near, &Axis::tile, &Axis::tile) * 2;
  shared += std::ranges::equal(a.axes, b.axes, {}, &Axis::chunk, &Axis::chunk);
  return std::pow(shared / 6.0, 2);
}

void AppendBest(std::vector<Ranked> all, std::vector<Schedule>& proposed) {
  for (size_t i = 0; i < kProposals && !all.empty(); ++i) {
    const auto best = std::ranges::min_element(all, {}, &Ranked::cost);
    proposed.push_back(best->schedule);
    all.erase(best);
    for (Ranked& other : all) other.cost *= 1 + 0.2 * Likeness(proposed.back(), other.schedule);
  }
}

}  // namespace

std::vector<Schedule> ProposeSchedules(const Problem& p, int multiprocessors) {
  std::vector<Schedule> proposed;
  AppendBest(RankAll(p, false, multiprocessors), proposed);
  AppendBest(RankAll(p, true, multiprocessors), proposed);
  return proposed;
}

}  // namespace jcc::depthwise
