#include "depthwise/tilings.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

#include "depthwise/cost.h"

namespace jcc::depthwise {
namespace {

constexpr size_t kProposals = 8;
constexpr int kBlockThreads = 128;
// These bound the unrolled code, and with it the time to compile.
constexpr int kMaxProducts = 1400;
constexpr int kMaxScalarProducts = 256;
constexpr int kMaxSpan = 260;
// The estimate of registers is rough, and the compiler needs spare ones to load ahead.
constexpr double kRegisterMargin = 1.25;
constexpr int kMaxRegisters = 255 / kRegisterMargin;

// For each limit, the size that splits `length` into the fewest, most even pieces within it.
std::set<int> EvenPieces(int64_t length, std::initializer_list<int> limits) {
  std::set<int> sizes;
  for (int limit : limits) sizes.insert(CeilDiv(length, CeilDiv(length, limit)));
  return sizes;
}

// Pairs of a tile and a chunk size.
std::vector<std::pair<int, int>> AxisChoices(const Axis& a) {
  std::vector<std::pair<int, int>> choices;
  for (int tile :
       EvenPieces(CeilDiv(a.tiled_size, a.spacing), {1, 2, 3, 4, 6, 7, 8, 12, 16, 24, 32})) {
    for (int chunk : EvenPieces(CeilDiv(a.window, a.tap_step), {1, 2, 4, 8, 16, 32})) {
      if ((tile - 1) * a.slide + chunk <= kMaxSpan) choices.emplace_back(tile, chunk);
    }
  }
  return choices;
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

int Products(const Schedule& s) {
  int64_t products = s.vector;
  for (const Axis& a : s.axes) products *= a.tile * a.chunk;
  return std::min<int64_t>(products, INT32_MAX);
}

std::vector<Ranked> RankAll(const Problem& p, int multiprocessors) {
  Tiling t{1, {1, 1, 1}, {1, 1, 1}, 1, 1, 1, 1};
  const Schedule plain = MakeSchedule(p, t);
  const auto [ds, hs, ws] = std::array{AxisChoices(plain.axes[0]), AxisChoices(plain.axes[1]),
                                       AxisChoices(plain.axes[2])};
  std::vector<Ranked> all;
  auto consider = [&] {
    Schedule s = MakeSchedule(p, t);
    const int registers = Registers(p.pass, s);
    const int span = s.axes[0].span() * s.axes[1].span() * s.axes[2].span();
    if (Products(s) > kMaxProducts || registers > kMaxRegisters || span > kMaxSpan) return;
    s.strip = ChooseStrip(p, s);
    Ranked best{INFINITY, s};
    for (int min_blocks : {2, 3, 4, 5, 6, 8}) {
      s.min_blocks = min_blocks;
      if (RegisterLimit(s.threads(), min_blocks) < kRegisterMargin * registers) break;
      if (const double cost = Cycles(p, s, multiprocessors); cost < best.cost) best = {cost, s};
    }
    all.push_back(best);
  };
  for (int vector : {1, 2, 4, 8}) {
    if (!CanVectorise(p, plain, vector)) continue;
    t.vector = vector;
    t.lanes = ChooseLanes(plain.channels / vector, 32);
    t.slots = kBlockThreads / t.lanes;
    for (const auto& d : ds) {
      for (const auto& h : hs) {
        for (const auto& w : ws) {
          t.tile = {d.first, h.first, w.first};
          t.chunk = {d.second, h.second, w.second};
          consider();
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

}  // namespace

std::vector<Schedule> ProposeSchedules(const Problem& p, int multiprocessors) {
  std::vector<Schedule> proposed;
  std::vector<Ranked> all = RankAll(p, multiprocessors);
  const Schedule scalar =
      std::ranges::min(all, {}, [](const Ranked& r) {
        const bool small = r.schedule.vector == 1 && Products(r.schedule) <= kMaxScalarProducts;
        return small ? r.cost : INFINITY;
      }).schedule;
  auto same = [&](const Ranked& r) {
    return EngineName(p.pass, r.schedule) == EngineName(p.pass, scalar);
  };
  while (proposed.size() + 1 < kProposals && !all.empty()) {
    const auto best = std::ranges::min_element(all, {}, &Ranked::cost);
    const Schedule chosen = best->schedule;
    if (!same(*best)) proposed.push_back(chosen);
    all.erase(best);
    for (Ranked& other : all) other.cost *= 1 + 0.2 * Likeness(chosen, other.schedule);
  }
  proposed.push_back(scalar);
  return proposed;
}

}  // namespace jcc::depthwise
