#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "conv/thin/schedules.h"
#include "conv/tiling/shortlist.h"

namespace jcc::thin {
namespace {

constexpr size_t kProposals = 4;
constexpr int kMaxMTiles = 10, kMaxMmas = 40, kMaxPositions = 1024;

int Registers(const Wgrad& s) {
  const Warps& w = s.gemm.warps;
  return w.accumulators() + 2 * w.n_tiles + 2 * w.m_tiles / s.gemm.a.unit + 4 * s.gemm.a.unit + 52;
}

double CyclesOf(const Problem& p, const Wgrad& s, const Target& target) {
  const Gemm& g = s.gemm;
  const double m = g.warps.m_tiles, n = g.warps.n_tiles, warps = g.threads() / kWarp;
  const double steps = warps * s.positions() / g.k() / g.warps.k, positions = g.k() / 4;
  const double a_loads = positions * 2 * m / g.a.unit, b_loads = positions * n / s.plain_unit;
  auto wavefronts = [&](int unit) { return std::max(unit * g.element_bytes / 4, 1); };
  bool is_ragged = g.a.rows() != s.positions();
  for (const Walk& w : g.a.axes) is_ragged |= w.positions() % w.tile && w.tiles() <= 2;
  Work work;
  work.mmas = steps * m * n;
  work.instructions = work.mmas + 60 * warps +
                      steps * (2 * (a_loads + b_loads) + (1 + is_ragged) * (4 * m + 2 * n) + 16);
  work.wavefronts =
      steps * (a_loads * wavefronts(g.a.unit) + b_loads * wavefronts(s.plain_unit) + 2);
  work.waits = 1;
  work.AddCopy(g.a.patch, g.element_bytes, 1);
  work.AddCopy(s.plain, g.element_bytes, 1);

  const double splits =
      std::clamp<double>(s.min_blocks * target.multiprocessors / s.columns(), 1, g.a.tiles());
  const double sums = 1.0 * g.a.longest() * g.a.block_groups * g.slice;
  const double blocks = std::ceil(splits * s.columns() / target.multiprocessors);
  const double setup =
      blocks * sums * (0.2 + 0.02 * g.warps.k) + 8 * g.warps.accumulators() +
      (s.is_direct ? 0 : 3000 + (splits + 2) * Elements(p.w) / 4 / target.multiprocessors);
  return Cycles(p, g, work, 1.0 * g.a.tiles() * s.columns(), s.min_blocks, setup, target);
}

class Search {
 public:
  Search(const Problem& problem, const Target& target) : p_(problem), target_(target) {}

  bool Try(const Reading& reading) {
    const int element_bytes = ByteWidth(p_.dtype);
    const int outputs = reading.backward ? p_.inputs() : p_.outputs();
    const auto [depth, height, width] = reading.piece;
    if (1.0 * depth * height * width * reading.chunk > kMaxWarps * kMaxMTiles * kM) return false;
    bool fits = false;
    for (int rows = kM; rows <= kMaxPositions; rows *= 2) {
      std::optional<Im2col> a = BestTile(p_, reading, rows);
      if (!a) continue;
      if (rows > kM && 2 * a->rows() <= rows) break;
      // The two widest units that pad M by less than half.
      SetUnit(*a, 1);
      const int plain = a->longest();
      for (int unit = kVectorBytes / element_bytes, tried = 0; unit >= 1 && tried < 2; unit /= 2) {
        if (!SetUnit(*a, unit) ||
            (unit > 1 && 2 * Padded(a->longest(), 8 * unit) > 3 * Padded(plain, kM))) {
          continue;
        }
        ++tried;
        fits |= TrySlices({*a, {1, 1, 1, 1, 1}, element_bytes, outputs, 0, 1});
      }
    }
    return fits;
  }

  std::vector<Wgrad> Best() const { return list_.Best(kProposals); }

 private:
  // A block of several groups has all of their channels.
  bool TrySlices(Gemm g) {
    bool fits = false;
    const int tiles = DivUp(g.outputs, kN);
    for (Warps& w = g.warps; w.n * g.a.block_groups <= kMaxWarps && w.n <= tiles; w.n *= 2) {
      const int needed = DivUp(tiles, w.n);
      for (int limit : {2, 4, 8}) {
        w.n_tiles = DivUp(needed, DivUp(needed, limit));
        g.slice = std::min(g.outputs, w.columns());
        if (g.slice == g.outputs || g.a.block_groups == 1) fits |= TryWarps(g);
        if (needed <= limit) break;
      }
    }
    return fits;
  }

  bool TryWarps(Gemm g) {
    Wgrad s{g, PlainPatch(g), 1, false, 1, 1};
    if (1.0 * s.plain.elements() * g.element_bytes > kMaxPatchBytes) return false;
    Warps& w = s.gemm.warps;
    s.plain_unit = std::gcd(std::gcd(w.n_tiles, kVectorBytes / g.element_bytes),
                            std::gcd(g.slice, s.plain.position_pitch));
    const int room = kMaxWarps / (w.n * g.a.block_groups), tiles = DivUp(g.a.longest(), kM);
    bool fits = false;
    for (w.m = 1; w.m <= std::min(room, tiles); ++w.m) {
      w.m_tiles = Padded(DivUp(tiles, w.m), std::max(g.a.unit / 2, 1));
      const bool has_idle_warp = (w.m - 1) * w.m_tiles >= tiles;
      if (w.m_tiles > kMaxMTiles || w.m_tiles * w.n_tiles > kMaxMmas || has_idle_warp) continue;
      for (w.k = 1; w.k * w.m <= room && (w.k - 1) * g.k() < g.a.rows(); w.k *= 2) {
        const bool is_largest = 2 * w.k * w.m > room || (2 * w.k - 1) * g.k() >= g.a.rows();
        if (is_largest || s.gemm.threads() >= 4 * kWarp) fits |= TryStages(s);
      }
    }
    return fits;
  }

  bool TryStages(Wgrad s) {
    Gemm& g = s.gemm;
    s.run = kRunPositions * g.warps.k / s.positions();
    bool fits = false;
    for (g.stages = 1; g.stages <= 3 && s.shared_bytes() <= SharedLimit(target_); ++g.stages) {
      s.min_blocks = ResidentBlocks(g.threads(), Registers(s), s.shared_bytes(), target_);
      if (s.min_blocks == 0 || Registers(s) > 255) break;
      fits = true;
      const bool has_one_split =
          g.a.tiles() == 1 || 2 * s.columns() > s.min_blocks * target_.multiprocessors;
      s.is_direct = has_one_split && g.a.tiles() <= s.run;
      list_.Add({s.is_adjoint(), g.warps.accumulators() > 48, g.threads() > 128, g.stages > 1},
                CyclesOf(p_, s, target_), s);
    }
    return fits;
  }

  const Problem& p_;
  const Target& target_;
  Shortlist<Wgrad> list_;
};

}  // namespace

bool HasAdjoint(const Problem& p) {
  return std::ranges::max(p.strides) == 1 && p.outputs() < p.inputs() && p.outputs() <= 2 * kN;
}

std::vector<Wgrad> ProposeWgrad(const Problem& p, const Target& target) {
  Search search(p, target);
  auto attempt = [&](const Reading& reading) { return search.Try(reading); };
  EachReading(p, false, 1, attempt);
  if (HasAdjoint(p)) EachReading(p, true, 1, attempt);
  return search.Best();
}

}  // namespace jcc::thin
