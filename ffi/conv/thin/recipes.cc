#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "conv/families.h"
#include "conv/thin/schedules.h"
#include "region/source.h"

namespace jcc::thin {
namespace {

constexpr int kCapability = 80;
// These keep every pixel, weight and element of a row, and their small multiples, within an int.
constexpr int64_t kMaxCount = 1 << 29, kMaxReach = 1 << 20, kMaxStride = 64, kMaxPhases = 1024;

// One patch serves all phases of an input gradient, whose taps a large dilation puts far apart.
bool HasRoomForPhases(const Problem& p) {
  if (p.pass != Pass::kDgrad || Elements(p.strides) == 1) return true;
  const int width = ByteWidth(p.dtype),
            chunk = std::min<int64_t>(p.outputs(), 2 * kVectorBytes / width);
  const auto smallest = BestTile(p, {true, 1, {1, 1, 1}, 1, chunk, false}, kM);
  return smallest && smallest->patch.elements() * width <= kMaxPatchBytes / 4;
}

bool Covers(const Problem& p) {
  if (p.pass == Pass::kWgrad && !p.outputs_last) return false;
  if (p.groups() > 1 && p.is_depthwise() && p.inputs() * p.outputs() < 4)
    return false;  // MMAs would be all but empty.
  if (p.dtype == DType::kF64 || p.exact || !p.region.sums.empty()) return false;
  for (int i = 0; i < 3; ++i) {
    const Axis a = p.axis(i);
    if (a.stride > kMaxStride ||
        std::max<int64_t>(a.low, int64_t{a.window} * a.dilation) > kMaxReach) {
      return false;
    }
  }
  const Axis last = p.axis(2);
  const double row =
      1.0 * (std::max(last.size, last.out) + last.low) * std::max(p.x.back(), p.y.back());
  return Elements(p.strides) <= kMaxPhases && row <= 2 * kMaxCount && HasRoomForPhases(p) &&
         std::max({Elements(p.x) / p.x.back(), p.positions(), Elements(p.w)}) <= kMaxCount;
}

// Estimates a GEMM whose A is read through the window, from a tensor with that many channels to a
// group.
double GemmMicroseconds(const Problem& p, double k, double n, int channels, Tensor source) {
  constexpr double kWeightBytes = 64 << 10, kL2BytesPerMicrosecond = 5e6;
  const int width = ByteWidth(p.dtype);
  const double steps = 1.0 * p.positions() / kM * p.groups() * std::ceil(k * width / kKBytes);
  const double tiles = std::ceil(n / kN), loads = channels * width % 4 ? 10 : 7;
  // A block takes the columns whose weights fit shared memory, or gathers them again for each tile.
  const double resident =
      p.pass == Pass::kWgrad ? 16 : std::min(kWeightBytes / (k * kN * width), 16.0);
  const bool streams = resident < std::min(tiles, 4.0);
  const double slices = std::ceil(tiles / (streams ? 8 : resident));
  const double per_tile = streams ? 2.8 : p.pass == Pass::kWgrad ? 2.6 : 1.9;
  return std::hypot(steps * (loads * slices + per_tile * tiles) / kCyclesPerMicrosecond,
                    (slices - 1) * p.bytes(source) / kL2BytesPerMicrosecond);
}

double Microseconds(const Problem& p) {
  const bool backward = p.pass == Pass::kDgrad;
  const int source = backward ? p.outputs() : p.inputs(),
            result = backward ? p.inputs() : p.outputs();
  const double taps = p.taps();
  double time = GemmMicroseconds(p, taps * source, result, source, backward ? kY : kX);
  if (p.pass != Pass::kWgrad) {
    const int n_taps = NTapChoices(p).back();
    const double col2im =
        0.1 * p.positions() * p.groups() * n_taps * result / kCyclesPerMicrosecond;
    time = std::min(time, col2im + GemmMicroseconds(p, taps / n_taps * source, n_taps * result,
                                                    source, backward ? kY : kX));
  } else if (HasAdjoint(p)) {
    time = std::min(time, GemmMicroseconds(p, taps * result, source, result, kY));
  }
  return 1.2 * WithMemoryAndLaunches(p, time);
}

std::optional<Support> SupportFor(const Problem& p) {
  if (!Covers(p)) return std::nullopt;
  return Support{p.pass == Pass::kWgrad ? PartialSumBytes(p, 1) : SplitKBytes(p),
                 Microseconds(p),
                 {kCapability}};
}

UsualKernel KernelOf(const Problem& p, const Gemm& g, const std::string& settings) {
  const Im2col& a = g.a;
  std::string tile = Concat(a.images), piece;
  for (int i = 3 - p.rank(); i < 3; ++i) {
    tile += Concat("x", a.axes[i].tile);
    piece += Concat(a.axes[i].piece, "x");
  }
  const Warps& w = g.warps;
  UsualKernel kernel{};
  kernel.name = Concat(Name(p.pass), "/kernel_thin_t", tile, "_k", piece, a.chunk, "_u", a.unit,
                       "_g", a.block_groups, "_w", w.m, "x", w.n, "x", w.k, "_m", w.m_tiles, "x",
                       w.n_tiles, "_s", g.stages, settings);
  kernel.family = "thin";
  kernel.capability = kCapability;
  kernel.threads = g.threads();
  kernel.steps = a.tiles();
  kernel.loops = true;
  return kernel;
}

jit::Recipe RecipeOf(const Problem& p, const FpropDgrad& s) {
  using jit::Address;
  const int n_taps = s.gemm.a.axes[2].n_taps;
  UsualKernel kernel =
      KernelOf(p, s.gemm,
               Concat(n_taps > 1    ? Concat("_col2im", n_taps)
                      : s.is_staged ? "_staged"
                                    : "",
                      s.reuses_rows ? "_rows" : "", s.is_resident ? "" : "_streamed",
                      s.k_splits > 1 ? Concat("_split", s.k_splits) : ""));
  kernel.constants = DefineSchedule("FpropDgrad", s);
  kernel.shared_bytes = s.shared_bytes();
  kernel.columns = s.columns();
  jit::Recipe recipe = MakeRecipe(p, kernel);
  auto& arguments = recipe.launches.front().arguments;
  arguments.insert(arguments.end() - 1, jit::Workspace{});
  if (s.k_splits == 1) return recipe;
  const int64_t elements = Elements(p.shape(p.result()));
  recipe.fixed_bytes = 4 * elements * s.k_splits;
  std::vector<jit::Argument> of_sum = region::Arguments(p.region);
  of_sum.insert(of_sum.begin(), {jit::Workspace{}, Address{p.result()}});
  recipe.launches.push_back(
      {"thin_sum", {CeilDiv(elements, kSumThreads), kSumThreads}, false, of_sum});
  return recipe;
}

jit::Recipe RecipeOf(const Problem& p, const Wgrad& s) {
  UsualKernel kernel =
      KernelOf(p, s.gemm, Concat(s.is_adjoint() ? "_adjoint" : "", s.is_direct ? "_unsplit" : ""));
  kernel.constants = DefineSchedule("Wgrad", s);
  kernel.shared_bytes = s.shared_bytes();
  kernel.columns = s.columns();
  kernel.parts = !s.is_direct;
  if (s.is_direct) kernel.steps = 1;
  return MakeRecipe(p, kernel);
}

std::vector<jit::Recipe> Propose(const Problem& p, const Target& target) {
  std::vector<jit::Recipe> recipes;
  if (p.pass == Pass::kWgrad) {
    for (const Wgrad& s : ProposeWgrad(p, target)) recipes.push_back(RecipeOf(p, s));
  } else {
    for (const FpropDgrad& s : ProposeFpropDgrad(p, target)) recipes.push_back(RecipeOf(p, s));
  }
  return recipes;
}

}  // namespace

const Family kFamily = {"thin", "from Ampere on, most layers in 16 bits and TF32", SupportFor,
                        Propose};

}  // namespace jcc::thin
