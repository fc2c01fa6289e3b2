#include "conv/dense/recipes.h"

#include <algorithm>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "conv/dense/kernels/schedule.h"

namespace jcc::dense {
namespace {

constexpr size_t kProposals = 5;
constexpr int kCapability = 80;
constexpr int kMaxSlabs = 4;  // Along one side of a warp, whose sums then fill 128 registers.
// The smallest GPUs with these instructions give a block 99 KiB, and an A100 holds 164 in all.
constexpr int kBlockBytes = 99 << 10, kMultiprocessorBytes = 200 << 10;
constexpr int kLeastStages = 3, kMaxStages = 6;
constexpr int64_t kMaxSize = 1 << 30;  // Keeps every position and row within an int.

Schedule Untiled(const Problem& p) {
  Schedule s{};
  s.batch = p.x.front();
  s.groups = p.groups();
  s.inputs = p.w.back();
  s.outputs_last = p.outputs_last;
  for (int i = 0; i < 3; ++i) s.axes[i] = p.axis(i);
  s.rows.length = Elements(p.w) / p.w.front();
  s.outputs.length = p.w.front() / p.groups();
  return s;
}

// A rough count for the busiest multiprocessor. It only ranks schedules; the tuner times the best.
double Cycles(const Schedule& s, int multiprocessors) {
  constexpr double kProductsPerCycle = 2500, kSharedBytesPerCycle = 128, kL2BytesPerCycle = 28;
  const double rows = s.rows.tile(), outputs = s.outputs.tile();
  const double copied = (rows + outputs) * kElementBytes;
  const double loaded = s.threads() / 32 * (s.rows.slabs + s.outputs.slabs) * kSlab * kElementBytes;
  const double position = std::hypot(rows * outputs / kProductsPerCycle, copied / kL2BytesPerCycle,
                                     (copied + loaded) / kSharedBytesPerCycle);
  const int64_t resident = std::min(s.min_blocks(), kMultiprocessorBytes / s.shared_bytes());
  const int64_t splits = std::clamp<int64_t>(resident * multiprocessors / s.tiles(), 1, s.steps());
  const double partial_sums = 2 * rows * outputs * sizeof(float) / kL2BytesPerCycle;
  return CeilDiv(s.tiles() * splits, multiprocessors) *
         (position * s.positions() / splits + partial_sums);
}

std::vector<Schedule> AllSchedules(Schedule s) {
  std::vector<Schedule> all;
  for (int warps : {4, 8}) {
    for (s.rows.warps = 1; s.rows.warps <= warps; s.rows.warps *= 2) {
      s.outputs.warps = warps / s.rows.warps;
      for (s.rows.slabs = 1; s.rows.slabs <= kMaxSlabs; ++s.rows.slabs) {
        for (s.outputs.slabs = 1; s.outputs.slabs <= kMaxSlabs; ++s.outputs.slabs) {
          s.depth = 32;
          s.run_steps = kRunPositions / s.depth;
          const int room = std::min(kBlockBytes, kMultiprocessorBytes / s.min_blocks());
          s.stages = std::clamp(room / s.stage_bytes(), kLeastStages, kMaxStages);
          if (s.shared_bytes() <= kBlockBytes) all.push_back(s);
        }
      }
    }
  }
  return all;
}

std::string Initializer(const Side& side) {
  return Concat("{.length = ", side.length, ", .warps = ", side.warps, ", .slabs = ", side.slabs,
                "}");
}

std::string Initializer(const Schedule& s) {
  return Concat("{.batch = ", s.batch, ", .groups = ", s.groups, ", .inputs = ", s.inputs,
                ", .outputs_last = ", s.outputs_last, ", .axes = {\n", Initializer(s.axes[0]),
                ",\n", Initializer(s.axes[1]), ",\n", Initializer(s.axes[2]),
                "},\n.rows = ", Initializer(s.rows), ", .outputs = ", Initializer(s.outputs),
                ",\n.depth = ", s.depth, ", .stages = ", s.stages, ", .run_steps = ", s.run_steps,
                "}");
}

UsualKernel KernelOf(const Schedule& s) {
  return {.name = Concat("wgrad/kernel_dense_t", s.rows.tile(), "x", s.outputs.tile(), "_w",
                         s.rows.warps, "x", s.outputs.warps, "_d", s.depth, "_s", s.stages),
          .family = "dense",
          .constants = Concat("constexpr Schedule kSchedule = ", Initializer(s), ";\n"),
          .capability = kCapability,
          .threads = s.threads(),
          .shared_bytes = s.shared_bytes(),
          .columns = s.tiles(),
          .steps = s.steps(),
          .loops = true,
          .parts = 1};
}

std::optional<Offer> MakeOffer(const Problem& p) {
  const int64_t outputs = p.w.front() / p.groups();
  int64_t largest = std::max(p.positions(), Elements(p.w));
  for (int i = 0; i < p.rank(); ++i) {
    largest = std::max({largest, p.pad_low[i] + p.x[i + 1] + p.pad_high[i]});
  }
  const bool covers = p.pass == Pass::kWgrad && (p.widens() || p.is_long_sum()) &&
                      ByteWidth(p.dtype) == kElementBytes && p.w.back() % kChunk == 0 &&
                      outputs % kChunk == 0 && largest <= kMaxSize;
  if (!covers) return std::nullopt;
  return Offer{PartialSumBytes(p, 1), p.widens(), 1.3e8, {kCapability}};
}

std::vector<jit::Recipe> Propose(const Problem& p, int multiprocessors) {
  std::vector<Schedule> all = AllSchedules(Untiled(p));
  std::ranges::stable_sort(all, {}, [&](const Schedule& s) { return Cycles(s, multiprocessors); });
  // On a long sum it only stands in for engines of cuDNN's that drift, which few do.
  all.resize(p.widens() ? kProposals : 1);
  std::vector<jit::Recipe> recipes;
  for (const Schedule& s : all) recipes.emplace_back(MakeRecipe(p, KernelOf(s))).yields = true;
  return recipes;
}

}  // namespace

const Family kFamily = {"16-bit weight gradients that are very long or have a float32 result",
                        MakeOffer, Propose};

}  // namespace jcc::dense
