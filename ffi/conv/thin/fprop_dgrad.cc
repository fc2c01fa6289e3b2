#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "conv/thin/schedules.h"
#include "conv/tiling/shortlist.h"

namespace jcc::thin {
namespace {

constexpr size_t kProposals = 4;
constexpr int kMaxNTaps = 32, kMaxCol2imColumns = 64, kMaxCol2imPhases = 16, kMaxMmas = 32;
constexpr int kMaxCol2imHalo = 128, kMaxKSplits = 64, kMaxReusedTaps = 9;

// ldmatrix if it can, and else words, unless their slack would cost more than it saves.
void ChooseUnit(Im2col& a, int element_bytes) {
  const int vector = kVectorBytes / element_bytes;
  if (a.chunk % vector == 0 && !a.patch.is_dense && SetUnit(a, vector) && !a.slack) return;
  SetUnit(a, 1);
  const int plain = a.longest();
  if (element_bytes == 2 && SetUnit(a, 2) && 2 * a.longest() <= 3 * plain) return;
  SetUnit(a, 1);
}

int Registers(const FpropDgrad& s) {
  const Warps& w = s.gemm.warps;
  return w.accumulators() + (s.reuses_rows ? 6 : 4) * w.m_tiles +
         (2 + 2 * s.is_staged) * w.n_tiles + 44;
}

void AddMainloop(Work& work, const FpropDgrad& s, double steps) {
  const Gemm& g = s.gemm;
  const int m = g.warps.m_tiles, n = g.warps.n_tiles, unit_bytes = g.a.unit * g.element_bytes;
  const double warps = g.threads() / kWarp, taps = s.reuses_rows ? g.a.axes[1].piece : 1;
  const double fragments = (m + taps - 1) / taps;
  const double loads = (unit_bytes == kVectorBytes ? 1
                        : unit_bytes == 4          ? 4
                                                   : 12) *
                       (s.reuses_rows ? 1 : 1.8);
  const double extras = 4 * (g.a.slack > 0) + 4 * (g.element_bytes == 4);
  work.mmas = warps * steps * m * n;
  work.instructions = work.mmas + warps * steps * (fragments * (loads + extras) + n + 5 / taps);
  work.wavefronts = warps * steps * (fragments * (unit_bytes == 2 ? 8 : 4) + 2 * n + 2 / taps);
}

void AddEpilogue(Work& work, const FpropDgrad& s, int result_bytes) {
  const Gemm& g = s.gemm;
  const Im2col& a = g.a;
  const double warps = g.threads() / kWarp;
  const double elements = 1.0 * a.images * a.axes[0].tile * a.axes[1].tile * a.axes[2].tile *
                          a.phases() * s.staged_width();
  const double held = a.phases() * warps * g.warps.accumulators();
  // The L2 cache takes whole sectors, even if a store has less for one.
  auto sectors = [&](int stretch) {
    return elements * Padded(stretch * result_bytes, 32) / stretch;
  };
  if (s.is_staged) {
    const double stores = elements / s.vector / kWarp, loads = elements * s.planes() / kWarp;
    work.instructions += 1.5 * held + 1.3 * loads + 35 * stores + 30 * a.phases() * warps;
    work.wavefronts += 1.7 * held + loads + 3 * stores;
    work.l2_bytes +=
        s.is_contiguous() ? elements * result_bytes : sectors(a.block_groups * g.slice);
  } else {
    work.instructions += a.phases() * warps * 24 * g.warps.m_tiles + held * (2 + 4.0 / s.vector);
    work.wavefronts += 8 * held / s.vector;
    work.l2_bytes += sectors(std::min(4 * s.vector, g.slice)) * (s.vector == 1 ? 2 : 1);
  }
}

double CyclesOf(const Problem& p, const FpropDgrad& s, const Target& target) {
  const Gemm& g = s.gemm;
  const Im2col& a = g.a;
  const double warps = g.threads() / kWarp, parts = a.phases() * s.own_pieces();
  // Phases and last pieces may have fewer taps than the longest part.
  const double fill =
      1.0 * p.taps() / s.n_taps() * a.chunks() /
      (1.0 * a.phases() * a.pieces() * a.axes[0].piece * a.axes[1].piece * a.axes[2].piece);
  Work work;
  AddMainloop(work, s, parts * s.steps() * std::min(fill, 1.0));
  AddEpilogue(work, s, s.k_splits > 1 ? 4 : ByteWidth(p.result_dtype));
  work.waits = s.own_pieces() == 1 ? 1 : parts;
  work.instructions += warps * (20 * parts + 40 * work.waits);
  work.AddCopy(a.patch, g.element_bytes, work.waits);

  // Gathering the weights takes each warp several trips to memory.
  const double rows = parts * s.steps() * g.k() / kWarp,
               tiles = a.block_groups * g.warps.columns() / kN;
  const double gathering = rows * (90 + 30 * tiles);
  const double latency =
      500 * std::max(parts, rows / warps * std::ceil(tiles / 4)) + 3 * gathering / warps;
  double setup = s.is_resident ? latency : 0;
  if (!s.is_resident) {
    work.instructions += gathering + 0.2 * latency * warps;
    work.wavefronts += 40 * rows * tiles;
    work.l2_bytes += rows * kWarp * tiles * kN * g.element_bytes;
  }
  if (s.k_splits > 1) {
    setup += 3500 + 4.0 * s.k_splits * Elements(p.shape(p.result())) / 30 / target.multiprocessors;
  }
  return Cycles(p, g, work, 1.0 * a.tiles() * s.columns(), s.min_blocks, setup, target);
}

// Visits the ways to cover N. A block of several groups has all of their outputs.
void EachSlice(Gemm g, auto visit) {
  const int n_taps = g.a.axes[2].n_taps;
  const int tiles = CeilDiv(int64_t{n_taps} * g.outputs, kN);
  for (g.warps.n = 1; g.warps.n * g.a.block_groups <= kMaxWarps && g.warps.n <= tiles;
       g.warps.n *= 2) {
    const int needed = DivUp(tiles, g.warps.n);
    for (int limit : {2, 4, 8}) {
      g.warps.n_tiles = DivUp(needed, DivUp(needed, limit));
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

  bool Try(const Reading& reading) {
    const Axis h = p_.axis(1);
    const bool are_rows_adjacent = h.dilation == 1 && (reading.backward || h.stride == 1);
    const bool may_reuse = are_rows_adjacent && reading.piece[1] > 1 &&
                           reading.piece[1] <= kMaxReusedTaps &&
                           reading.piece[2] * reading.chunk * ByteWidth(p_.dtype) > kKBytes / 2;
    bool fits = TryTiles(reading, 1);
    for (int row_tiles : {4, 8}) fits |= may_reuse && TryTiles(reading, row_tiles);
    return fits;
  }

  std::vector<FpropDgrad> Best() const { return list_.Best(kProposals); }

 private:
  bool TryTiles(const Reading& reading, int row_tiles) {
    const int element_bytes = ByteWidth(p_.dtype),
              outputs = reading.backward ? p_.inputs() : p_.outputs();
    const int most_tiles = row_tiles > 1 ? row_tiles : 4;
    bool fits = false;
    for (int rows = row_tiles * kM; rows <= kMaxWarps * most_tiles * kM / reading.block_groups;
         rows *= 2) {
      std::optional<Im2col> a = BestTile(p_, reading, rows, row_tiles);
      if (!a) continue;
      if (rows > row_tiles * kM && 2 * a->rows() <= rows) break;
      ChooseUnit(*a, element_bytes);
      EachSlice({*a, {1, 1, 1, 1, 1}, element_bytes, outputs, 0, 1}, [&](Gemm g) {
        Warps& w = g.warps;
        for (w.m_tiles = row_tiles; w.m_tiles <= std::min(most_tiles, rows / kM); w.m_tiles *= 2) {
          w.m = rows / kM / w.m_tiles;
          const int warps = g.threads() / kWarp;
          if (warps > kMaxWarps || w.m_tiles * w.n_tiles > kMaxMmas) continue;
          if (warps > 2 || w.m_tiles == 1)
            fits |= TryEpilogues({g, p_.outputs_last, row_tiles > 1, false, 1, true, 1, 1});
        }
      });
    }
    return fits;
  }

  bool TryEpilogues(FpropDgrad s) {
    const Gemm& g = s.gemm;
    const Walk& w = g.a.axes[2];
    s.vector = std::gcd(std::gcd(g.outputs, 2 * g.warps.n_tiles),
                        kVectorBytes / ByteWidth(p_.result_dtype));
    const bool fits = w.n_taps == 1 && TrySplits(s);
    if (w.n_taps == 1 && g.outputs % (2 * kN) == 0) return fits;
    s.is_staged = true;
    const int channels = g.a.groups * g.outputs;
    const int alignment = s.is_contiguous()
                              ? std::gcd(w.tile * s.staged_width(), w.result_size() * channels)
                          : g.slices() == 1 ? std::gcd(g.a.block_groups * g.slice, channels)
                                            : std::gcd(g.slice, g.outputs);
    s.vector = std::gcd(alignment, 4);
    return TrySplits(s) || fits;
  }

  bool TrySplits(FpropDgrad s) {
    bool fits = TryMemory(s);
    const int64_t blocks = s.gemm.a.tiles() * s.columns();
    const int64_t most =
        std::min<int64_t>({SplitKBytes(p_) / (4 * Elements(p_.shape(p_.result()))),
                           s.gemm.a.pieces(), 2 * target_.multiprocessors / blocks});
    if (most < 2) return fits;
    s.k_splits = DivUp(s.gemm.a.pieces(), DivUp(s.gemm.a.pieces(), most));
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
      s.min_blocks = ResidentBlocks(g.threads(), Registers(s), s.shared_bytes(), target_);
      if (s.min_blocks == 0) break;
      fits = true;
      list_.Add({2 * (s.n_taps() > 1) + s.reuses_rows, std::min(g.a.block_groups, 4),
                 g.warps.rows() > 128, g.stages > 1},
                CyclesOf(p_, s, target_), s);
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
  if (a.stride > (backward ? kMaxCol2imPhases : 1)) return choices;
  const int most = std::min<int64_t>(
      {a.window, kMaxNTaps, kMaxCol2imColumns / outputs, kMaxCol2imHalo / a.dilation + 1});
  for (int n = most; n > 1 && choices.size() < 3; --n) {
    // Every tap in N must have the same taps in K, and those must keep to one phase.
    const bool keeps_phase = !backward || n == a.window || n * a.dilation % a.stride == 0;
    // A long window may have no good divisor, and then two blocks of taps overlap.
    const bool may_overlap =
        a.stride == 1 && a.window > 2 * most && n == DivUp(a.window, DivUp(a.window, most));
    if (!keeps_phase || (a.window % n && !may_overlap)) continue;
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
  Search search(p, target);
  for (int n_taps : NTapChoices(p)) {
    EachReading(p, backward, n_taps, [&](const Reading& r) { return search.Try(r); });
  }
  return search.Best();
}

}  // namespace jcc::thin
