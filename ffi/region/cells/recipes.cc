#include <algorithm>
#include <bit>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "jit/schedule.h"
#include "region/cells/operation.h"
#include "region/source.h"

namespace jcc::region::cells {
namespace {

using Kind = Instruction::Kind;
using Reading = Operand::Extent;

constexpr int kVectorBytes = 16, kMaxOwnChannels = 16, kMaxBlocks = 1024, kUsualBlocks = 384;
constexpr int kStepsInAShortBlock = 2;

// Whether it is fetched for each window that reaches into a cell.
bool IsLagged(const Operand& operand) {
  return operand.extent == Reading::kSpread || operand.dtype == DType::kInt8;
}

// The bytes that a cell loads for each of its channels.
int FetchedBytes(const Task& t) {
  int bytes = 0;
  for (const Operand& operand : t.region.operands) {
    const int loads = operand.extent == Reading::kWhole ? Volume(t.geometry.taps())
                      : IsLagged(operand)               ? Volume(t.geometry.lags())
                                                        : operand.is_whole();
    bytes += loads * ByteWidth(operand.dtype);
  }
  return bytes;
}

// About how many registers a thread needs.
int Registers(const Task& t, const Schedule& s) {
  const Region& r = t.region;
  const int own = s.vector * s.chunks;
  const int kept = r.Reads(false).size() + r.columns() + r.has_moments();
  const int at_work = Volume(t.geometry.taps()) / 3 + (t.reduces_channels() ? 3 : 1);
  return 20 + own * (kept + at_work) + own * FetchedBytes(t) * s.cells * (1 + s.prefetches) / 4;
}

Schedule Complete(const Task& t, int vector, int chunks, int lanes, bool prefetches) {
  // A thread should have about so many bytes on their way at any time.
  constexpr int kBytesInFlight = 64;
  const int in_a_cell = std::max(vector * chunks * FetchedBytes(t), 1) * (1 + prefetches);
  const int cells = std::clamp(kBytesInFlight / in_a_cell, 1, 4);
  const int cells_in_a_row = t.shape.front() / t.region.rows() * Volume(t.geometry.cells());
  Schedule s{t.geometry, vector, chunks, lanes, cells, 1, prefetches, cells_in_a_row};
  const int registers = Registers(t, s);
  s.blocks = registers <= 48 ? 4 : registers <= 70 ? 3 : registers <= 170 ? 2 : 1;
  return s;
}

// Idle lanes, short vectors, few channels to share a cell's arithmetic and few blocks all cost
// time.
double Cost(const Task& t, const Schedule& s, int widest) {
  const double used =
      1.0 * t.channels() / (s.columns() * s.width()) * s.slots() * s.lanes / kThreads;
  const double run = std::min(s.vector * s.lanes * kVectorBytes / widest, 32) / 32.0;
  const double shared = t.reduces_channels() ? (s.lanes > 32 ? 6.0 : 3.0) : 1.0;
  const double crowding = std::max(Registers(t, s) / 128.0, 1.0);
  return (1 + shared / (s.vector * s.chunks)) * (1 + 0.1 * widest / s.vector) * crowding *
         crowding / used / run;
}

Schedule BestSchedule(const Task& t, bool prefetches) {
  int64_t width = t.region.stores[0] ? ByteWidth(t.dtype) : 2;
  for (int i : t.region.Reads(true)) width = std::max(width, ByteWidth(t.region.operands[i].dtype));
  // A thread stores its bits as whole bytes.
  const int widest = t.packs() ? 8 : kVectorBytes / width, narrowest = t.packs() ? 8 : 1;
  std::vector<Schedule> all;
  for (int vector = std::gcd(t.channels(), widest); vector >= narrowest; vector /= 2) {
    const int64_t vectors = t.channels() / vector;
    if (!t.reduces_channels())
      all.push_back(Complete(t, vector, 1, CeilDiv(vectors, CeilDiv(vectors, 32)), prefetches));
    for (int lanes = 1; t.reduces_channels() && lanes <= kThreads; lanes *= 2) {
      const int chunks = CeilDiv(vectors, lanes);
      if (vector * chunks <= kMaxOwnChannels)
        all.push_back(Complete(t, vector, chunks, lanes, prefetches));
    }
  }
  return std::ranges::min(all, {}, [&](const Schedule& s) { return Cost(t, s, widest); });
}

std::string Statement(const Task& t, int number) {
  const Instruction& at = t.region.code[number];
  if (at.kind == Kind::kOperand) {
    constexpr std::array kMethods = {"Whole", "Small", "Small", "", "Pooled", "Spread", "Folded"};
    return Concat("auto v", number, " = cell.template ",
                  kMethods[static_cast<int>(t.region.operands[at.operand].extent)], "<", at.operand,
                  ">();\n");
  }
  if (at.kind == Kind::kCellOperator)
    return Concat("auto v", number, " = cell.", at.op->source, "(v", at.arguments[0], ");\n");
  const char* taps = t.extents[number].has_taps ? "kTaps" : "1";
  const char* channels = t.extents[number].has_channels ? "kOwn" : "1";
  auto element = [&](int value) {
    const auto [has_taps, has_channels] = t.extents[value];
    return Concat("v", value, ".at[", has_taps ? Concat("e / ", channels) : "0", "][",
                  has_channels ? "e % kOwn" : "0", "]");
  };
  return Concat("Tile<", taps, ", ", channels, "> v", number, ";\n",
                Loop(at, number, Concat(taps, " * ", channels), element));
}

// Prints the region as the CUDA function `Run`.
std::string Print(const Task& t) {
  const Region& r = t.region;
  std::string body;
  for (int i = 0; bool is_live : r.Live()) {
    if (is_live) body += Statement(t, i);
    for (int store = 0; store < 2; ++store) {
      if (r.stores[store] != i) continue;
      constexpr std::array kMethods = {"StoreWhole", "StorePooled", "StorePadded"};
      const char* method = t.Is(i, "pack")            ? "StoreBits"
                           : t.Is(i, "window_winner") ? "StoreWinners"
                                                      : kMethods[static_cast<int>(t.GridOf(i))];
      body += Concat("cell.template ", method, "<", store, ">(v", i, ");\n");
    }
    ++i;
  }
  for (int i = 0; const Sum& sum : r.sums) {
    body += Concat("cell.template Add<", i++, ", ", t.extents[sum.value].has_taps, ">(v", sum.value,
                   ", is_first);\n");
  }
  return Concat("INLINE inline void Run(const auto& cell, bool is_first) {\n", body, "}\n");
}

std::string Masks(const Region& region) {
  auto mask = [&](auto holds) {
    std::vector<int> bits;
    for (size_t i = 0; i < region.operands.size(); ++i) {
      if (holds(region.operands[i])) bits.push_back(i);
    }
    return Mask(bits);
  };
  auto read_as = [&](Reading reading) {
    return mask([&](const Operand& o) { return o.extent == reading && !IsLagged(o); });
  };
  return Concat("constexpr unsigned kSmall = ", Mask(region.Reads(false)),
                ", kWhole = ", read_as(Reading::kWhole), ", kPooled = ", read_as(Reading::kPooled),
                ", kFolded = ", read_as(Reading::kFolded), ", kLagged = ", mask(IsLagged), ";\n");
}

jit::Recipe RecipeOf(const Task& t, const Schedule& s) {
  const Region& r = t.region;
  std::vector<jit::Argument> arguments = Arguments(r);
  arguments.insert(arguments.begin(), jit::Address{t.slot});
  arguments.push_back(jit::Splits{});
  const int64_t blocks = r.rows() * s.columns(), steps = CeilDiv(s.cells_in_a_row, s.step());
  // Without a prefetch, many short blocks hide the wait for memory best. Sums need few blocks.
  const bool loops = s.prefetches || !r.sums.empty();
  jit::Recipe recipe{
      .name = Concat("region/kernel_cells_", s.vector, "x", s.chunks, "x", s.lanes,
                     s.prefetches ? "_prefetch" : ""),
      .family = "region",
      .main_file = "region/cells/kernels/cells.cu",
      .specialisation =
          Concat(Declarations(r, t.dtype, {}), "#include \"region/cells/kernels/tile.cuh\"\n",
                 "namespace jcc::region::cells {\n", DefineSchedule("Schedule", s),
                 "constexpr int kTaps = ", Volume(t.geometry.taps()),
                 ", kOwn = ", s.vector * s.chunks, ";\n", Masks(r), Print(t), "}\n"),
      .architecture = {},
      .launches = {{"region_cells", {blocks, kThreads}, true, arguments}},
      .steps = loops ? steps : CeilDiv(steps, kStepsInAShortBlock),
      .loops = loops};
  if (!r.sums.empty()) {
    const auto moments = std::ranges::max(r.sums, {}, &Sum::columns);
    recipe.split_bytes = r.rows() * PartBytes(r, t.shape);
    AddTotal(recipe, r, t.ShapeOf(t.GridOf(moments.value)),
             r.rows() * std::clamp<int64_t>(kUsualBlocks / blocks, 1, steps));
  }
  return recipe;
}

}  // namespace

std::vector<jit::Recipe> Recipes(const Task& t) {
  return {RecipeOf(t, BestSchedule(t, true)), RecipeOf(t, BestSchedule(t, false))};
}

int64_t Workspace(const Task& t) {
  const Schedule s = BestSchedule(t, true);
  const int64_t rows = t.region.rows(), steps = CeilDiv(s.cells_in_a_row, s.step());
  const int64_t splits = std::clamp<int64_t>(kMaxBlocks / (rows * s.columns()), 1, steps);
  return rows * splits * PartBytes(t.region, t.shape);
}

}  // namespace jcc::region::cells
