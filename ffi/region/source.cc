#include "region/source.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "base/error.h"

namespace jcc::region {
namespace {

using Kind = Instruction::Kind;

// A block takes over a nanosecond for each part, so beyond this a further launch pays.
constexpr int64_t kMostPartsForOneBlock = 2048, kRunLength = 128;

std::string Statement(const Instruction& at, int number) {
  const std::string value = Concat("v", number);
  if (at.kind == Kind::kInput) return Concat("auto ", value, " = input;\n");
  if (at.kind == Kind::kOperand) return Concat("auto ", value, " = o.at[", at.operand, "];\n");
  auto element = [](int other) { return Concat("v", other, ".at[e]"); };
  return Concat("Vector<N> ", value, ";\n", Loop(at, number, "N", element));
}

}  // namespace

std::string Loop(const Instruction& at, int number, std::string_view count,
                 const std::function<std::string(int)>& element) {
  std::string head = Concat("#pragma unroll\nfor (int e = 0; e < ", count, "; ++e) { ");
  for (char name = 'a'; int argument : at.arguments)
    head += Concat("const float ", name++, " = ", element(argument), "; ");
  const std::string own = element(number);
  if (!at.op)
    return Concat(head, own, " = __uint_as_float(", std::bit_cast<uint32_t>(at.constant),
                  "u); }\n");
  if (at.op->for_large.empty()) return Concat(head, own, " = ", at.op->source, "; }\n");
  return Concat("{ bool has_large = false;\n", head, own, " = ", at.op->source,
                "; has_large |= IsLarge(a); }\nif (has_large) {\n", head, "if (IsLarge(a)) ", own,
                " = ", at.op->for_large, "; } } }\n");
}

unsigned Mask(const std::vector<int>& bits) {
  unsigned mask = 0;
  for (int bit : bits) mask |= 1u << bit;
  return mask;
}

std::string Functor(std::string_view name, const Region& region) {
  std::string body = "values.stored[0] = input;\n";
  for (int i = 0; bool is_live : region.Live()) {
    if (is_live) body += Statement(region.code[i], i);
    for (int store = 0; store < 2; ++store) {
      if (region.stores[store] != i) continue;
      body +=
          Concat("values.stored[", store, "] = v", i, ";\nv", i, " = Rounded<Result>(v", i, ");\n");
    }
    ++i;
  }
  for (int i = 0; const Sum& sum : region.sums)
    body += Concat("values.terms[", i++, "] = v", sum.value, ";\n");
  return Concat("struct ", name,
                " {\nstatic constexpr unsigned kWhole = ", Mask(region.Reads(true)),
                ", kSmall = ", Mask(region.Reads(false)),
                ";\nstatic constexpr bool kReadsInput = ", region.reads_input(),
                ", kStoresFirst = ", region.stores[0].has_value(),
                ", kStoresSecond = ", region.stores[1].has_value(),
                ";\ntemplate <int N>\nINLINE static Values<N> Run(const Vector<N>& input, "
                "const OperandValues<N>& o) {\nValues<N> values;\n",
                body, "return values;\n}\n};\n");
}

std::string Declarations(const Region& region, DType stored, const Sizes& shape) {
  std::string types, parameters, pointers;
  std::vector<int> by_row, bits, moments, remainders;
  for (int i = 0; const auto [dtype, extent] : region.operands) {
    types += Concat("template <> struct OperandType<", i, "> { using Type = ", jit::TypeName(dtype),
                    "; };\n");
    parameters += Concat("const ", jit::TypeName(dtype), "* __restrict__ operand", i, ", ");
    pointers += Concat("operand", i, ", ");
    if (extent == Operand::Extent::kByRow) by_row.push_back(i);
    if (extent == Operand::Extent::kBits) bits.push_back(i);
    ++i;
  }
  for (int i = 0; const Sum& sum : region.sums) {
    if (sum.kind != Sum::Kind::kPlain) moments.push_back(i);
    if (sum.kind == Sum::Kind::kMomentsAndRemainder) remainders.push_back(i);
    ++i;
  }
  const int64_t rows = by_row.empty() || shape.empty() ? 1 : region.operand_rows;
  return Concat(
      "#include \"region/kernels/values.cuh\"\n#define JCC_REGION_PARAMETERS ", parameters,
      "Result* __restrict__ second_result, Part* __restrict__ parts\n",
      "#define JCC_REGION_OPERANDS {", pointers, "}\n",
      "#define JCC_REGION_TENSORS RegionTensors{JCC_REGION_OPERANDS, second_result}\n",
      "#define JCC_HAS_SUMS ", !region.sums.empty(), "\nnamespace jcc {\n",
      "using Result = ", jit::TypeName(stored), ";\n", types,
      "constexpr unsigned kByRow = ", Mask(by_row), ", kBits = ", Mask(bits),
      ", kMoments = ", Mask(moments), ", kRemainders = ", Mask(remainders),
      ";\nconstexpr int kSums = ", region.sums.size(), ", kSumColumnCount = ", region.columns(),
      ";\nusing PartialSum = ", region.has_moments() ? "double" : "float",
      ";\nconstexpr long long kOperandRows = ", rows,
      ", kRowChannels = ", rows > 1 ? shape.back() : 1,
      ", kRowPositions = ", rows > 1 ? Elements(shape) / shape.back() / rows : 1, ";\n}\n");
}

std::string Specialisation(const Region& region, DType stored, const Sizes& shape) {
  return Concat(Declarations(region, stored, shape), "namespace jcc {\n",
                Functor("Epilogue", region), "}\n");
}

std::vector<jit::Argument> Arguments(const Region& region) {
  std::vector<jit::Argument> arguments;
  for (size_t i = 0; i < region.operands.size(); ++i)
    arguments.push_back(jit::Address{kFirstOperandSlot + i});
  arguments.insert(arguments.end(), {jit::Address{kSecondStoreSlot}, jit::Workspace{}});
  return arguments;
}

int64_t PartBytes(const Region& region, const Sizes& shape) {
  return shape.back() * region.columns() * (region.has_moments() ? sizeof(double) : sizeof(float));
}

void AddTotal(jit::Recipe& recipe, const Region& region, const Sizes& shape, int64_t all_parts) {
  const uint32_t channels = shape.back();
  const int64_t rows = region.sum_rows, parts = all_parts / rows;
  const uint32_t for_each_split = recipe.split_bytes / PartBytes(region, shape) / rows;
  const jit::Argument count =
      for_each_split ? jit::Argument{jit::Splits{for_each_split}} : static_cast<uint32_t>(parts);
  const bool is_count_known = !(recipe.split_bytes && recipe.loops);
  const uint32_t length = is_count_known && parts > kMostPartsForOneBlock ? kRunLength : 1;
  auto add = [&](const char* function, std::vector<jit::Argument> arguments, int64_t totals,
                 int64_t terms, uint32_t least_width) {
    const uint32_t slots = std::min<uint64_t>(std::bit_ceil<uint64_t>(CeilDiv(terms, 8)), 256);
    const uint32_t width = std::max(128 / slots, least_width);
    arguments.insert(arguments.end(), {count, length, channels, width, slots});
    const cuda::Grid grid{totals * CeilDiv(channels, width), static_cast<int>(slots * width)};
    recipe.launches.push_back({function, grid, false, arguments});
  };
  const int64_t runs = CeilDiv(parts, length);
  if (length > 1) add("region_runs", {jit::Workspace{}}, rows * runs, length, 16);
  std::vector<jit::Argument> arguments = {jit::Workspace{}};
  for (size_t i = 0; i < kMaxSumResults; ++i) arguments.push_back(jit::Address{kFirstSumSlot + i});
  arguments.push_back(Elements(shape) / channels / rows);
  add("region_total", arguments, rows, runs, 4);
  if (!recipe.split_bytes) recipe.fixed_bytes = all_parts * PartBytes(region, shape);
}

}  // namespace jcc::region
