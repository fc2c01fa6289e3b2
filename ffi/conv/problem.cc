#include "conv/problem.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "cuda/driver.h"
#include "region/migration.h"

namespace jcc {
namespace {

constexpr std::array kPassNames = {"fprop", "dgrad", "wgrad"};
constexpr std::array kTensorNames = {"x", "w", "y"};

// cuDNN keeps each size in 32 bits. The bound also keeps the arithmetic below from overflowing.
constexpr int64_t kMaxSize = INT32_MAX;

void RequireSizes(const Sizes& sizes, size_t count, int64_t least, const char* name) {
  auto in_range = [&](int64_t size) { return size >= least && size <= kMaxSize; };
  if (sizes.size() != count || !std::ranges::all_of(sizes, in_range)) {
    throw InvalidArgument(
        Concat(name, " must be ", count, " numbers from ", least, " to ", kMaxSize));
  }
}

std::map<size_t, int64_t> ReadPieces(const Attributes& a) {
  std::map<size_t, int64_t> pieces;
  if (!a.Has("piece_slots")) return pieces;
  const Sizes slots = a.Integers("piece_slots"), channels = a.Integers("first_channels");
  RequireSizes(channels, slots.size(), 1, "the first pieces' channels");
  for (size_t i = 0; i < slots.size(); ++i) pieces[slots[i]] = channels[i];
  return pieces;
}

void ValidatePieces(const Problem& p) {
  const auto& operands = p.region.operands;
  for (const auto& [slot, channels] : p.pieces) {
    const size_t operand = slot - region::kFirstOperandSlot;
    Require(slot == kX || slot == kY ||
                (operand < operands.size() &&
                 operands[operand].extent == region::Operand::Extent::kWhole),
            "only x, y and a region's whole operands can be in pieces");
    Require(channels < p.shape(slot > kY ? p.result() : static_cast<Tensor>(slot)).back(),
            "a first piece must have fewer channels than its tensor");
  }
}

void Validate(const Problem& p) {
  const size_t rank = p.strides.size();
  Require(rank >= 1 && rank <= 3, "there must be 1 to 3 spatial axes");
  RequireSizes(p.x, rank + 2, 1, "x's shape");
  RequireSizes(p.w, rank + 2, 1, "w's shape");
  RequireSizes(p.y, rank + 2, 1, "y's shape");
  RequireSizes(p.strides, rank, 1, "strides");
  RequireSizes(p.dilation, rank, 1, "dilation");
  RequireSizes(p.pad_low, rank, 0, "low padding");
  RequireSizes(p.pad_high, rank, 0, "high padding");
  Require(p.x.front() == p.y.front(), "x and y must have the same batch size");
  Require(p.w.front() == p.y.back(), "w and y must have the same output channels");
  Require(p.x.back() % p.w.back() == 0 && p.y.back() % p.groups() == 0,
          "the channels must divide into groups");
  for (size_t i = 0; i < rank; ++i) {
    const int64_t slack =
        p.pad_low[i] + p.x[i + 1] + p.pad_high[i] - (p.w[i + 1] - 1) * p.dilation[i] - 1;
    Require(slack >= 0 && p.y[i + 1] == slack / p.strides[i] + 1,
            "y's size must follow from x, w and the geometry");
  }
  for (Tensor t : {kX, kW, kY}) Elements(p.shape(t));  // May throw.

  Require(p.dtype < DType::kBool, "the operands must be floating-point");
  Require(!p.widens() || (ByteWidth(p.dtype) == 2 && p.result_dtype == DType::kF32),
          "only 16-bit operands can have a result of another dtype, which is float32");
  Require(!p.widens() || p.pass != Pass::kWgrad || p.outputs_last,
          "a weight gradient with a wider result must have its outputs last");
  ValidatePieces(p);
  if (p.region.code.empty()) return;
  Require(p.pass != Pass::kWgrad, "a weight gradient takes no region");
  Require(p.region.stores[0] && p.region.reads_input(), "a pass's region must read it, and store");
  Require(!p.region.goes_by_cells(), "an epilogue must be pointwise");
  region::Validate(p.region, p.result_dtype, p.shape(p.result()));
}

}  // namespace

const char* Name(Tensor tensor) { return kTensorNames[tensor]; }
const char* Name(Pass pass) { return kPassNames[static_cast<int>(pass)]; }

DType Problem::dtype_of(Tensor tensor) const { return tensor == result() ? result_dtype : dtype; }

Axis Problem::axis(int i) const {
  i += rank() - 3;
  if (i < 0) return {1, 1, 1, 1, 1, 0};
  auto at = [](const Sizes& sizes, int index) { return static_cast<int>(sizes[index]); };
  return {at(x, i + 1),   at(y, i + 1),    at(w, i + 1),
          at(strides, i), at(dilation, i), at(pad_low, i)};
}

Sizes Problem::shape(Tensor tensor) const { return tensor == kX ? x : tensor == kW ? w : y; }

// jax_cudnn_conv/_conv/rewrites/parts.py has the same lengths, and their reasons.
bool Problem::is_long_sum() const {
  return pass == Pass::kWgrad && dtype != DType::kF64 && positions() > (exact ? 1 << 24 : 1 << 19);
}

Problem Problem::With(region::Region other) const {
  Problem changed = *this;
  changed.region = std::move(other);
  const size_t end = region::kFirstOperandSlot + changed.region.operands.size();
  changed.pieces.erase(changed.pieces.lower_bound(end), changed.pieces.end());
  return changed;
}

region::Separate Problem::Then(region::Region rest) const {
  return {std::move(rest), result_dtype, shape(result()), result()};
}

Sizes Problem::stored_shape(Tensor tensor) const {
  Sizes sizes = shape(tensor);
  if (tensor == kW && outputs_last) std::ranges::rotate(sizes, sizes.begin() + 1);
  return sizes;
}

Problem ReadProblem(const Attributes& a) {
  const int64_t version = a.Integer("version");
  if (version < kOldestVersion || version > kAttributesVersion) {
    throw InvalidArgument(Concat("the call has version ", version, ", but this library reads ",
                                 kOldestVersion, " to ", kAttributesVersion,
                                 ". Upgrade jax_cudnn_conv."));
  }
  const DType dtype = ParseDType(a.String("dtype"));
  const DType result = ParseDType(a.String(version < 5 ? "dtype" : "result_dtype"));
  const Problem p{
      .pass = Parse<Pass>(kPassNames, a.String("pass"), "pass"),
      .dtype = dtype,
      .result_dtype = result,
      .x = a.Integers("x"),
      .w = a.Integers("w"),
      .y = a.Integers("y"),
      .strides = a.Integers("strides"),
      .dilation = a.Integers("dilation"),
      .pad_low = a.Integers("pad_low"),
      .pad_high = a.Integers("pad_high"),
      .exact = a.Integer("exact") != 0 || (dtype == DType::kF32 && cuda::IsTf32SwitchedOff()),
      .outputs_last = a.Integer("outputs_last") != 0,
      .region = version < 7 ? region::MigrateEpilogue(a, result) : region::ReadRegion(a),
      .pieces = ReadPieces(a)};
  try {
    Validate(p);
  } catch (const InvalidArgument& error) {
    throw InvalidArgument(Concat(Describe(p), ": ", error.what()));
  }
  return p;
}

std::string Describe(const Problem& p) {
  // The binding stops compiling when a field is added, which must then show here or in Details.
  const auto& [pass, dtype, result_dtype, x, w, y, strides, dilation, pad_low, pad_high, exact,
               outputs_last, region, pieces] = p;
  return Concat(Name(pass), " of ", Name(dtype), " x", Format(x), " w", Format(w), " y", Format(y),
                ", strides ", Format(strides), ", dilation ", Format(dilation), ", padding ",
                Format(pad_low), " low and ", Format(pad_high), " high", region::Describe(region),
                p.widens() ? Concat(", into ", Name(result_dtype)) : "");
}

std::string Details(const Problem& p) {
  std::string text = Concat("exact ", p.exact, ", outputs last ", p.outputs_last);
  for (const auto& [slot, channels] : p.pieces)
    text += Concat(", tensor ", slot, " cut at ", channels);
  return text;
}

}  // namespace jcc
