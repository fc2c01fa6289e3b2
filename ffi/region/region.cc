#include "region/region.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "base/error.h"

namespace jcc::region {
namespace {

using Kind = Instruction::Kind;

constexpr std::array kExtentNames = {"whole",  "channel", "row",   "bits",
                                     "pooled", "spread",  "folded"};
constexpr std::array kSumNames = {"sum", "mean_and_variance", "moments"};

int Append(Region& region, Instruction instruction) {
  Require(region.code.size() < kMaxInstructions, "a region has too many instructions");
  region.code.push_back(std::move(instruction));
  return region.code.size() - 1;
}

void ReadInstruction(Region& region, const std::string& line) {
  std::istringstream words(line);
  std::string name, word;
  words >> name;
  auto value = [&] {
    size_t number;
    Require(words >> number && number < region.code.size(), "a region names a value that it lacks");
    return static_cast<int>(number);
  };
  if (name == "input") {
    region.Input();
  } else if (name == "constant") {
    words >> word;
    char* end;
    region.Constant(std::strtod(word.c_str(), &end));
    Require(!word.empty() && !*end, "a region's constant must be a number");
  } else if (std::ranges::count(kExtentNames, name)) {
    words >> word;
    region.Load({ParseDType(word), Parse<Operand::Extent>(kExtentNames, name, "extent")});
  } else if (name == "store") {
    Require(!region.stores[1], "a region has at most two stores");
    region.stores[region.stores[0].has_value()] = value();
  } else if (std::ranges::count(kSumNames, name)) {
    region.sums.push_back({value(), Parse<Sum::Kind>(kSumNames, name, "sum")});
  } else {
    std::vector<int> arguments;
    while (!(words >> std::ws).eof()) arguments.push_back(value());
    region.Apply(name, arguments);
  }
  Require(!(words >> word), "a region's instruction has too many words");
}

}  // namespace

bool Region::empty() const {
  return sums.empty() && !stores[1] && (!stores[0] || code[*stores[0]].kind == Kind::kInput);
}

std::vector<bool> Region::Live() const {
  std::vector<bool> live(code.size());
  for (const auto& store : stores) {
    if (store) live[*store] = true;
  }
  for (const Sum& sum : sums) live[sum.value] = true;
  for (int i = code.size() - 1; i >= 0; --i) {
    for (int argument : code[i].arguments) live[argument] = live[argument] || live[i];
  }
  return live;
}

std::vector<int> Region::Reads(bool whole) const {
  std::vector<int> read;
  for (int i = 0; bool is_live : Live()) {
    const Instruction& at = code[i++];
    if (is_live && at.kind == Kind::kOperand && operands[at.operand].is_whole() == whole)
      read.push_back(at.operand);
  }
  return read;
}

int64_t Region::rows() const {
  for (int operand : Reads(false)) {
    if (operands[operand].extent == Operand::Extent::kByRow) return operand_rows;
  }
  return sums.empty() ? 1 : sum_rows;
}

int Region::columns() const {
  int count = 0;
  for (const Sum& sum : sums) count += sum.columns();
  return count;
}

int Region::cost() const {
  int total = 0;
  for (int i = 0; bool is_live : Live()) {
    if (const Operator* op = code[i++].op; op && is_live) total += op->cost;
  }
  return total;
}

bool Region::has_moments() const { return columns() > std::ssize(sums); }

bool Region::reads_input() const {
  for (int i = 0; bool is_live : Live()) {
    if (code[i++].kind == Kind::kInput && is_live) return true;
  }
  return false;
}

bool Region::reads_bits() const {
  return std::ranges::any_of(Reads(true),
                             [&](int i) { return operands[i].extent == Operand::Extent::kBits; });
}

bool Region::goes_by_cells() const {
  return std::ranges::count(code, Kind::kCellOperator, &Instruction::kind) ||
         std::ranges::any_of(operands, [](const Operand& operand) {
           return operand.extent >= Operand::Extent::kPooled;
         });
}

int Region::Input() { return Append(*this, {Kind::kInput}); }

int Region::Load(Operand operand) {
  operands.push_back(operand);
  return Append(*this, {.kind = Kind::kOperand, .operand = static_cast<int>(operands.size()) - 1});
}

int Region::Constant(float value) {
  return Append(*this, {.kind = Kind::kConstant, .constant = value});
}

int Region::Apply(std::string_view name, std::vector<int> arguments) {
  auto is_it = [&](const Operator& op) {
    return op.name == name && op.arity == std::ssize(arguments);
  };
  if (const Operator* op = std::ranges::find_if(kOperators, is_it); op != std::end(kOperators))
    return Append(*this, {Kind::kOperator, op, std::move(arguments)});
  const Operator* op = std::ranges::find_if(kCellOperators, is_it);
  if (op == std::end(kCellOperators))
    throw InvalidArgument(Concat("a region has no '", name, "' of ", arguments.size(), " values"));
  return Append(*this, {Kind::kCellOperator, op, std::move(arguments)});
}

std::optional<Halves> SplitAtStore(const Region& region) {
  if (!region.stores[0]) return std::nullopt;
  Halves halves{region, region};
  halves.head.stores[1] = halves.tail.stores[0] = std::nullopt;
  halves.head.sums.clear();
  halves.tail.code[*region.stores[0]] = {Kind::kConstant};
  if (halves.tail.reads_input()) return std::nullopt;
  halves.tail.code[*region.stores[0]] = {Kind::kInput};
  return halves;
}

Halves SplitAtInput(const Region& region) {
  if (const auto halves = SplitAtStore(region); halves && halves->head.empty()) return *halves;
  Halves halves{region, region};
  halves.head.stores = {};
  halves.head.sums.clear();
  return halves;
}

Region ReadRegion(const Attributes& a) {
  Region region;
  if (!a.Has("region")) return region;
  std::istringstream text(a.String("region"));
  for (std::string line; std::getline(text, line, ';');) ReadInstruction(region, line);
  region.operand_rows = a.Integer("operand_rows");
  region.sum_rows = a.Integer("sum_rows");
  return region;
}

void Validate(const Region& r, DType stored, const Sizes& shape) {
  Require(r.operands.size() <= kMaxOperands, "a region has too many operands");
  Require(r.columns() <= static_cast<int>(kMaxColumns), "a region has too many sums");
  Require(stored < DType::kF64 && !std::ranges::count(r.operands, DType::kF64, &Operand::dtype),
          "a region takes no float64, and stores no predicate");
  for (const auto [dtype, extent] : r.operands) {
    const bool is_bits = extent == Operand::Extent::kBits;
    Require(is_bits ? dtype == DType::kInt8 && shape.back() % 8 == 0
                    : dtype != DType::kInt8 || extent == Operand::Extent::kPooled,
            "a region's bits must fill whole bytes of int8, which is otherwise only for winners");
  }
  Require(r.operand_rows >= 1 && r.sum_rows >= 1 && shape.front() % r.operand_rows == 0 &&
              shape.front() % r.sum_rows == 0 && (r.sums.empty() || r.rows() % r.sum_rows == 0),
          "a region's rows must divide the first axis, and its sums' rows its operands'");
  Require(r.rows() * shape.back() <= 1 << 30, "a region's rows must have at most 2^30 channels");
}

std::string Describe(const Region& region) {
  if (region.empty()) return "";
  // The binding stops compiling when a field is added, so that none is left out of a key.
  const auto& [code, operands, stores, sums, operand_rows, sum_rows] = region;
  std::string text;
  for (const auto& [kind, op, arguments, operand, constant] : code) {
    if (kind == Kind::kInput) text += "input";
    if (kind == Kind::kConstant) text += Concat(std::hexfloat, constant);
    if (kind == Kind::kOperand) {
      const auto [dtype, extent] = operands[operand];
      text += Concat(kExtentNames[static_cast<int>(extent)], " ", Name(dtype));
    }
    if (op) text += op->name;
    for (int argument : arguments) text += Concat(" ", argument);
    text += ", ";
  }
  for (const auto& store : stores) text += store ? Concat("store ", *store, ", ") : "";
  for (const auto [value, kind] : sums)
    text += Concat(kSumNames[static_cast<int>(kind)], " ", value, ", ");
  return Concat(", with [", text, "rows ", operand_rows, " ", sum_rows, "]");
}

std::vector<TensorSpec> OperandSpecs(const Region& region, const Sizes& shape) {
  std::vector<TensorSpec> specs;
  for (const Operand& operand : region.operands) {
    const int64_t rows = operand.extent == Operand::Extent::kByRow ? region.operand_rows : 1;
    specs.push_back({kFirstOperandSlot + specs.size(), "an operand of the region", operand.dtype,
                     operand.is_whole() ? shape : Sizes{rows, shape.back()}, false});
    if (operand.extent == Operand::Extent::kBits) specs.back().shape.back() /= 8;
  }
  return specs;
}

unsigned MayOverwrite(Region region, int store, DType stored) {
  // Every kernel has read an element of these by the time that it stores what follows from it.
  region.stores[1 - store].reset(), region.sums.clear();
  unsigned slots = 0;
  for (int i : region.Reads(true)) {
    const auto [dtype, extent] = region.operands[i];
    slots |= (dtype == stored && extent == Operand::Extent::kWhole) << (kFirstOperandSlot + i);
  }
  return slots;
}

std::vector<TensorSpec> FurtherResultSpecs(const Region& region, DType stored, const Sizes& shape) {
  std::vector<TensorSpec> specs;
  if (region.stores[1]) {
    specs.push_back({kSecondStoreSlot, "the second result", stored, shape, true,
                     MayOverwrite(region, 1, stored)});
  }
  for (size_t slot = kFirstSumSlot; const Sum& sum : region.sums) {
    for (int i = 0; i < sum.results(); ++i)
      specs.push_back({slot++, "a sum", DType::kF32, {region.sum_rows, shape.back()}, true});
  }
  return specs;
}

int64_t FurtherBytes(const Region& region, DType stored, const Sizes& shape) {
  int64_t width = region.stores[1] ? ByteWidth(stored) : 0;
  for (int operand : region.Reads(true)) width += ByteWidth(region.operands[operand].dtype);
  return width * Elements(shape);
}

}  // namespace jcc::region
