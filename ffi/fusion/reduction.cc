#include "fusion/reduction.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "base/arithmetic.h"
#include "base/error.h"
#include "fusion/host_math.h"

namespace jcc {
namespace {

constexpr std::array kKindNames = {"none", "moments", "gradient"};
// A block takes over a nanosecond for each part, so beyond this a further launch pays.
constexpr int64_t kMostPartsForOneBlock = 2048, kRunLength = 128;

}  // namespace

Reduction ReadReduction(const Attributes& a) {
  Reduction reduction;
  // Exported programs store these attribute names, so they stay: "tally" is the reduction's kind,
  // and "gate" the activation whose derivative it applies.
  if (!a.Has("tally")) return reduction;
  reduction.kind = Parse<Reduction::Kind>(kKindNames, a.String("tally"), "tally");
  reduction.rows = a.Integer("tally_rows");
  if (!reduction.is_gradient()) {
    reduction.keeps_remainders = a.Has("remainders") && a.Integer("remainders");
    return reduction;
  }
  reduction.input = ParseDType(a.String("input_dtype"));
  reduction.activation = Parse<Activation>(kActivationNames, a.String("gate"), "gate");
  reduction.slope = a.Real("gate_slope");
  reduction.reads_output = a.Integer("reads_output");
  Require(std::isfinite(reduction.slope), "the activation's slope must be finite");
  return reduction;
}

void Validate(const Reduction& reduction, DType dtype, const Sizes& shape) {
  Require(dtype != DType::kF64 && reduction.input != DType::kF64, "float64 takes no reduction");
  Require(!reduction.keeps_remainders || dtype == DType::kF32,
          "only float32 moments have remainders");
  Require(reduction.rows >= 1 && shape.front() % reduction.rows == 0,
          "a reduction's rows must divide the first axis");
  Require(reduction.rows * shape.back() <= 1 << 30, "a reduction must have at most 2^30 sums");
}

std::string Describe(const Reduction& reduction) {
  // The binding stops compiling when a field is added, so that none is left out of a key.
  const auto& [kind, rows, input, activation, slope, reads_output, keeps_remainders] = reduction;
  if (!reduction.is_gradient())
    return reduction ? Concat(", with moments", keeps_remainders ? " and remainders" : "", " in ",
                              rows, " rows")
                     : "";
  return Concat(", with a norm's gradient sums in ", rows, " rows, of ", Name(input), " through ",
                Describe(activation, slope), reads_output ? " at its output" : "");
}

std::string Specialisation(const Reduction& t) {
  return Concat("#define JCC_REDUCES ", bool{t}, "\n#define JCC_KEEPS_REMAINDERS ",
                t.keeps_remainders, "\nusing Input = ", jit::TypeName(t.input),
                ";\nconstexpr bool kTakesMoments = ", t.kind == Reduction::Kind::kMoments,
                ", kTakesGradientSums = ", t.is_gradient(), ", kReadsOutput = ", t.reads_output,
                ";\nconstexpr Activation kDerivative{", static_cast<int>(t.activation),
                "};\nconstexpr float kDerivativeSlope = ", std::hexfloat, t.slope, "f;\n");
}

std::vector<TensorSpec> ReductionOperands(const Reduction& t, DType dtype, const Sizes& shape) {
  const Sizes small = {t.rows, shape.back()};
  std::vector<TensorSpec> operands = {{kInputSlot, "the norm's input", t.input, shape, false},
                                      {kCentreSlot, "the centre", DType::kF32, small, false},
                                      {kScaleSlot, "the scale", DType::kF32, small, false},
                                      {kShiftSlot, "the shift", DType::kF32, small, false},
                                      {kOutputSlot, "the norm's output", dtype, shape, false}};
  operands.resize(3 * t.is_gradient() + t.reads());
  return operands;
}

std::vector<TensorSpec> ReductionResults(const Reduction& reduction, const Sizes& shape) {
  const Sizes small = {reduction.rows, shape.back()};
  std::vector<TensorSpec> results = {{kFirstSumSlot, "the first sum", DType::kF32, small, true},
                                     {kSecondSumSlot, "the second sum", DType::kF32, small, true}};
  if (reduction.keeps_remainders)
    results.push_back({kRemainderSlot, "the remainder", DType::kF32, small, true});
  return results;
}

std::vector<jit::Argument> ReductionArguments() {
  using jit::Address;
  return {Address{kInputSlot}, Address{kOutputSlot}, Address{kCentreSlot},
          Address{kScaleSlot}, Address{kShiftSlot},  jit::Workspace{}};
}

int64_t PartBytes(const Reduction& reduction, const Sizes& shape) {
  return (shape.back() + 1) * (2 + reduction.keeps_remainders) * sizeof(float);
}

void AddTotal(jit::Recipe& recipe, const Reduction& reduction, const Sizes& shape, int64_t parts) {
  const uint32_t channels = shape.back();
  const jit::Argument count =
      recipe.split_bytes ? jit::Argument{jit::Splits{}} : static_cast<uint32_t>(parts);
  const bool is_count_known = !(recipe.split_bytes && recipe.loops);
  const uint32_t length = is_count_known && parts > kMostPartsForOneBlock ? kRunLength : 1;
  auto add = [&](const char* function, std::vector<jit::Argument> arguments, int64_t sums,
                 int64_t terms, uint32_t least_width) {
    const uint32_t slots = std::min<uint64_t>(std::bit_ceil<uint64_t>(CeilDiv(terms, 8)), 256);
    const uint32_t width = std::max(128 / slots, least_width);
    arguments.insert(arguments.end(), {count, length, channels, width, slots});
    const cuda::Grid grid{sums * CeilDiv(channels, width), static_cast<int>(slots * width)};
    recipe.launches.push_back({function, grid, false, arguments});
  };
  const int64_t runs = CeilDiv(parts, length);
  if (length > 1) add("reduction_runs", {jit::Workspace{}}, reduction.rows * runs, length, 16);
  add("reduction_total",
      {jit::Workspace{}, jit::Address{kFirstSumSlot}, jit::Address{kSecondSumSlot},
       jit::Address{kRemainderSlot}},
      reduction.rows, runs, 4);
  if (!recipe.split_bytes)
    recipe.fixed_bytes = reduction.rows * parts * PartBytes(reduction, shape);
}

CheckTerm ReductionOnHost(const Reduction& t, const Sizes& shape, int64_t index, double value) {
  if (!t.is_gradient()) return {value, value};
  const int64_t channels = shape.back(), row = index / (Elements(shape) / t.rows);
  auto small = [&](size_t slot) { return CheckValue(slot, row * channels + index % channels); };
  const double deviation = CheckValue(kInputSlot, index) - small(kCentreSlot);
  const double z = t.reads_output ? CheckValue(kOutputSlot, index)
                                  : deviation * small(kScaleSlot) + small(kShiftSlot);
  return {Tangent<HostMath, double>(t.activation, z, t.slope, value), deviation};
}

}  // namespace jcc
