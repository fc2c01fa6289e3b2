#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "conv/thin/schedules.h"
#include "conv/tiling/shortlist.h"

namespace jcc::thin {
namespace {

constexpr size_t kProposals = 4;
constexpr int kMaxNTaps = 32, kMaxCol2imColumns = 64, kMaxCol2imPhases = 8, kMaxMmas = 32;
constexpr int kMaxCol2imHalo = 128, kMaxKSplits = 64;

// ldmatrix if it can, and else words, unless their slack would cost more than it saves.
void ChooseUnit(Im2col& a, int element_bytes) {
  const int vector = kVectorBytes / element_bytes;
  if (a.chunk % vector == 0 && !a.patch.is_dense && SetUnit(a, vector) && !a.slack) return;
  SetUnit(a, 1);
  const int plain = a.longest();
  if (element_bytes == 2 && SetUnit(a, 2) && 2 * a.longest() <= 3 * plain) return;
  SetUnit(a, 1);
}

int Registers(const Warps& w) { return w.accumulators() + 4 * w.m_tiles + 2 * w.n_tiles + 44; }

double CyclesOf(const Problem& p, const FpropDgrad& s, int resident, const Target& target) {
  const Gemm& g = s.gemm;
  const Im2col& a = g.a;
  const int m = g.warps.m_tiles, n = g.warps.n_tiles, unit_bytes = a.unit * g.element_bytes;
  const double warps = g.threads() / kWarp, parts = a.phases() * s.own_pieces();
  // Phases and last pieces may have fewer taps than the longest part.
  const double fill =
      1.0 * p.taps() / a.axes[2].n_taps * a.chunks() /
      (1.0 * a.phases() * a.pieces() * a.axes[0].piece * a.axes[1].piece * a.axes[2].piece);
  const double steps = parts * s.steps() * std::min(fill, 1.0);
  const double loads = unit_bytes == kVectorBytes ? 2 : unit_bytes == 4 ? 8 : 20;
  const double extras = 4 * (a.slack > 0) + 4 * (g.element_bytes == 4);
  Work work;
  work.mmas = warps * steps * m * n;
  work.instructions = work.mmas + warps * (steps * (m * (loads + extras) + n + 5) + 50 * parts);
  work.wavefronts = warps * steps * (m * (unit_bytes == 2 ? 8 : 4) + 2 * n + 2);
  work.waits = s.own_pieces() == 1 ? 1 : parts;
  work.AddCopy(a.patch, g.element_bytes, work.waits);

  const double weight_tiles = steps * a.block_groups * g.warps.columns() / kN;
  const double packing = 120 * steps + 30 * weight_tiles;
  const double trips = parts * Pieces(s.steps(), warps) * std::max(weight_tiles / steps / 8, 0.3);
  if (!s.is_resident) {
    work.instructions += packing + 300 * trips * warps;
    work.wavefronts += 16 * weight_tiles;
    work.l2_bytes += weight_tiles * kWeightTileBytes;
  }

  const double pixels = 1.0 * a.images * a.axes[0].tile * a.axes[1].tile * a.axes[2].tile *
                        a.phases() * (a.axes[2].n_taps > 1 ? a.axes[2].result_stride() : 1);
  const double stores = pixels * a.block_groups * g.slice / s.vector / kWarp;
  const int result_bytes = s.k_splits > 1 ? 4 : ByteWidth(p.result_dtype);
  const double result = pixels * a.block_groups * g.slice * result_bytes;
  if (s.is_staged) {
    const double moved =
        a.phases() * (warps * g.warps.accumulators() + 1.0 * a.rows() * s.staged_pitch() / kWarp);
    work.instructions += 1.5 * moved + 35 * stores;
    work.wavefronts += 1.5 * moved + 2 * stores;
    work.l2_bytes += result;
  } else {
    // A store covers 8 pixels, and sends a sector for each even if it has less to write.
    const int quad_bytes = std::min(4 * s.vector, g.slice) * result_bytes;
    const double count = a.phases() * warps * 4 * m * n / s.vector;
    work.instructions += a.phases() * warps * 24 * m + count * (4 + 2 * s.vector);
    work.wavefronts += 8 * count;
    work.l2_bytes += result * Padded(quad_bytes, 32) / quad_bytes * (s.vector == 1 ? 2 : 1);
  }
  double setup = s.is_resident ? 700 * trips + packing / 3 * std::min(resident, 2) : 0;
  if (s.k_splits > 1) {
    setup += 3500 + 4.0 * s.k_splits * Elements(p.shape(p.result())) / 30 / target.multiprocessors;
  }
  return Cycles(p, g, work, 1.0 * a.tiles() * s.columns(), resident, setup, target);
}

// Visits the ways to cover N. A block of several groups has all of their outputs.
void EachSlice(Gemm g, auto visit) {
  const int n_taps = g.a.axes[2].n_taps;
  const int tiles = CeilDiv(int64_t{n_taps} * g.outputs, kN);
  for (g.warps.n = 1; g.warps.n * g.a.block_groups <= kMaxWarps && g.warps.n <= tiles;
       g.warps.n *= 2) {
    const int needed = Pieces(tiles, g.warps.n);
    for (int limit : {2, 4, 8}) {
      g.warps.n_tiles = Pieces(needed, Pieces(needed, limit));
      g.slice = std::min(g.outputs, g.warps.columns() / n_taps);
      const bool is_whole = g.slice == g.outputs;
      if (is_whole || (n_taps == 1 && g.a.block_groups == 1)) visit(g);
      if (needed <= limit) break;
    }
  }
}

class Search {
 public:
  Search(const Problem& problem, const Target& target) : p_(problem), target_(target) {}

  bool Try(const Reading& reading, int outputs) {
    bool fits = false;
    for (int rows = kM; rows <= kMaxWarps * 4 * kM / reading.block_groups; rows *= 2) {
      std::optional<Im2col> a = BestTile(p_, reading, rows);
      if (!a) continue;
      if (rows > kM && 2 * a->rows() <= rows) break;
      const int element_bytes = ByteWidth(p_.dtype);
      ChooseUnit(*a, element_bytes);
      EachSlice({*a, {1, 1, 1, 1, 1}, element_bytes, outputs, 0, 1}, [&](Gemm g) {
        for (g.warps.m_tiles = 1; g.warps.m_tiles <= std::min(4, rows / kM); g.warps.m_tiles *= 2) {
          g.warps.m = rows / kM / g.warps.m_tiles;
          const int warps = g.threads() / kWarp;
          if (warps > kMaxWarps || g.warps.m_tiles * g.warps.n_tiles > kMaxMmas) continue;
          if (warps > 2 || g.warps.m_tiles == 1) fits |= TryOutputs(g);
        }
      });
    }
    return fits;
  }

  std::vector<FpropDgrad> Best() const { return list_.Best(kProposals); }

 private:
  bool TryOutputs(const Gemm& g) {
    bool fits = false;
    const int widest = kVectorBytes / ByteWidth(p_.result_dtype);
    const int vector = std::gcd(std::gcd(g.outputs, 2 * g.warps.n_tiles), widest);
    if (g.a.axes[2].n_taps == 1) fits |= TrySplits({g, false, vector, true, 1, 1});
    if (g.a.axes[2].n_taps > 1 || g.outputs % kN) {
      fits |= TrySplits({g, true, std::gcd(g.outputs, widest / 4), true, 1, 1});
    }
    return fits;
  }

  bool TrySplits(FpropDgrad s) {
    bool fits = TryMemory(s);
    const int64_t blocks = s.gemm.a.tiles() * s.columns();
    const int64_t most =
        std::min<int64_t>({SplitKBytes(p_) / (4 * Elements(p_.shape(p_.result()))),
                           s.gemm.a.pieces(), 2 * target_.multiprocessors / blocks});
    if (most < 2) return fits;
    s.k_splits = Pieces(s.gemm.a.pieces(), Pieces(s.gemm.a.pieces(), most));
    return TryMemory(s) || fits;
  }

  bool TryMemory(FpropDgrad s) {
    Gemm& g = s.gemm;
    if (int64_t{s.steps()} * s.step_bytes() > SharedLimit(target_)) return false;
    bool fits = false;
    for (g.stages = 1; g.stages <= 3; ++g.stages) {
      s.is_resident = true;
      if (s.shared_bytes() > SharedLimit(target_)) s.is_resident = false;
      if (s.shared_bytes() > SharedLimit(target_)) break;
      s.min_blocks = ResidentBlocks(g.threads(), Registers(g.warps), s.shared_bytes(), target_);
      if (s.min_blocks == 0) break;
      fits = true;
      list_.Add(
          {g.a.axes[2].n_taps > 1, g.warps.accumulators() > 32, g.warps.rows() > 128, g.stages > 1},
          CyclesOf(p_, s, s.min_blocks, target_), s);
    }
    return fits;
  }

  const Problem& p_;
  const Target& target_;
  Shortlist<FpropDgrad> list_;
};

}  // namespace

std::vector<int> NTapChoices(const Problem& p) {
  const Axis a = p.axis(2);
  const bool backward = p.pass == Pass::kDgrad;
  const int64_t outputs = backward ? p.inputs() : p.outputs();
  std::vector<int> choices = {1};
  if (backward && a.stride > kMaxCol2imPhases) return choices;
  for (int n = std::min(a.window, kMaxNTaps); n > 1 && choices.size() < 3; --n) {
    // Every tap in N must have the same taps in K, and those must keep to one phase.
    const bool keeps_phase = !backward || n == a.window || n * a.dilation % a.stride == 0;
    const bool is_compact = int64_t{n - 1} * a.dilation <= kMaxCol2imHalo;
    if (a.window % n || !keeps_phase || !is_compact || n * outputs > kMaxCol2imColumns) continue;
    choices.insert(choices.begin() + 1, n);
  }
  return choices;
}

int64_t SplitKBytes(const Problem& p) {
  constexpr int64_t kFewElements = 1 << 19, kLongK = 1024, kMostBytes = 8 << 20;
  const int64_t elements = Elements(p.shape(p.result()));
  if (p.pass == Pass::kWgrad || elements > kFewElements ||
      p.taps() * p.summed_channels() < kLongK) {
    return 0;
  }
  return std::min(4 * elements * kMaxKSplits, kMostBytes);
}

std::vector<FpropDgrad> ProposeFpropDgrad(const Problem& p, const Target& target) {
  const bool backward = p.pass == Pass::kDgrad;
  const int outputs = backward ? p.inputs() : p.outputs();
  Search search(p, target);
  for (int n_taps : NTapChoices(p)) {
    EachReading(p, backward, n_taps, [&](const Reading& r) { return search.Try(r, outputs); });
  }
  return search.Best();
}

}  // namespace jcc::thin
