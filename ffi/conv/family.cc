#include "conv/family.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "region/source.h"

namespace jcc {
namespace {

// How many weights a block of sum_partials adds up. It keeps every thread busy, in a few hundred
// blocks.
int64_t SumColumns(const Problem& p) {
  return std::min<uint64_t>(std::bit_ceil<uint64_t>(CeilDiv(Elements(p.w), 256)), 128);
}

std::vector<jit::Launch> Launches(const Problem& p, const UsualKernel& k,
                                  const std::string& function) {
  using jit::Address, jit::Splits, jit::Workspace;
  const cuda::Grid grid{k.columns, k.threads, k.shared_bytes};
  if (p.pass != Pass::kWgrad) {
    std::vector<jit::Argument> arguments = region::Arguments(p.region);
    arguments.insert(arguments.begin(),
                     {Address{p.pass == Pass::kFprop ? kX : kY}, Address{kW}, Address{p.result()}});
    arguments.push_back(Splits{});
    return {{function, grid, true, arguments}};
  }
  if (k.parts == 0)
    return {{function, grid, true, {Address{kX}, Address{kY}, Address{kW}, Splits{}}}};
  return {{function, grid, true, {Address{kX}, Address{kY}, Workspace{}, Splits{}}},
          {"sum_partials",
           {CeilDiv(Elements(p.w), SumColumns(p)), kSumThreads},
           false,
           {Workspace{}, Address{kW}, Splits{static_cast<uint32_t>(k.parts)}}}};
}

}  // namespace

double WithMemoryAndLaunches(const Problem& p, double arithmetic) {
  constexpr double kBytesPerMicrosecond = 4.3e6, kLaunch = 2.5;
  const double memory = (p.bytes(kX) + p.bytes(kW) + p.bytes(kY)) / kBytesPerMicrosecond;
  return kLaunch * (p.pass == Pass::kWgrad ? 2 : 1) + std::hypot(arithmetic, memory);
}

jit::Recipe MakeRecipe(const Problem& p, const UsualKernel& k) {
  const std::string kind = p.pass == Pass::kWgrad ? "wgrad" : "fprop_dgrad";
  const std::string folder = Concat("conv/", k.family, "/kernels/");
  jit::Recipe recipe{
      .name = k.name,
      .family = k.family,
      .main_file = Concat(folder, kind, ".cu"),
      .specialisation = Concat("#include \"", folder, "schedule.h\"\n",
                               Specialisation(p.region, p.result_dtype, p.shape(p.result())),
                               "namespace jcc {\nusing Element = ", jit::TypeName(p.dtype),
                               ";\nconstexpr long long kWeights = ", Elements(p.w),
                               ";\nconstexpr unsigned kSumThreads = ", kSumThreads,
                               ", kSumColumns = ", SumColumns(p), ";\nnamespace ", k.family, " {\n",
                               k.constants, "}\n}\n"),
      .architecture = {k.capability},
      .launches = Launches(p, k, Concat(k.family, "_", kind)),
      .steps = k.steps,
      .loops = k.loops,
      .split_bytes = PartialSumBytes(p, k.parts),
      .starts_at_any_pixel = k.starts_at_any_pixel};
  if (!p.region.sums.empty()) {
    constexpr int64_t kUsualBlocks = 512;
    const Sizes shape = p.shape(p.result());
    recipe.split_bytes = PartBytes(p.region, shape);
    AddTotal(recipe, p.region, shape, k.loops ? std::min(k.steps, kUsualBlocks) : k.steps);
  }
  return recipe;
}

int64_t RegionSumBytes(const Problem& p, int positions) {
  if (p.region.sums.empty()) return 0;
  const Sizes shape = p.shape(p.result());
  const int64_t all = Elements(shape) / shape.back();
  const int64_t phases = p.region.rows() * (p.pass == Pass::kDgrad ? Elements(p.strides) : 1);
  const int64_t parts = std::max(all / positions, std::min<int64_t>(all / 8 + 64, 2048)) + phases;
  return parts * PartBytes(p.region, shape);
}

int64_t PartialSumBytes(const Problem& p, int rows) { return rows * Elements(p.w) * sizeof(float); }

}  // namespace jcc
