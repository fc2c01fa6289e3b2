#include "fusion/stand_by.h"

#include <bit>
#include <iomanip>

#include "base/error.h"
#include "cuda/ptx.h"
#include "fusion/host_math.h"

namespace jcc::fusion {
namespace {

constexpr int kRegisters = 96;

struct Listing {
  std::string text;
  int used = 0;
};

// A constant or a register. Arithmetic on it adds instructions to its listing.
struct Number {
  Number(float value)
      : name(Concat("0f", std::hex, std::setw(8), std::setfill('0'),
                    std::bit_cast<uint32_t>(value))) {}
  Number(Listing* owner, std::string text) : listing(owner), name(std::move(text)) {}

  Listing* listing = nullptr;
  std::string name;
};

// `bank` is that of the result: "%f" for floats, or "%p" for predicates.
Number Emit(const char* instruction, std::initializer_list<Number> operands,
            const char* bank = "%f") {
  Listing* listing = nullptr;
  std::string names;
  for (const Number& operand : operands) {
    if (operand.listing) listing = operand.listing;
    names += ", " + operand.name;
  }
  const Number result(listing, Concat(bank, listing->used++));
  listing->text += Concat(instruction, " ", result.name, names, ";\n");
  return result;
}

Number operator+(const Number& a, const Number& b) { return Emit("add.f32", {a, b}); }
Number operator*(const Number& a, const Number& b) { return Emit("mul.f32", {a, b}); }
Number operator<(const Number& a, const Number& b) { return Emit("setp.lt.f32", {a, b}, "%p"); }

struct PtxMath {
  static Number Exp(const Number& z) { return Emit("ex2.approx.f32", {z * 1.44269504f}); }
  static Number Reciprocal(const Number& z) { return Emit("rcp.rn.f32", {z}); }

  static Number Select(const Number& condition, const Number& a, const Number& b) {
    return Emit("selp.f32", {a, b, condition});
  }
  static Number Sigmoid(const Number& z) { return Reciprocal(1.f + Exp(-1.f * z)); }
  static Number Expm1(const Number& z) { return Exp(z) + -1.f; }
  static Number Tanh(const Number& z) { return 2.f * Sigmoid(2.f * z) + -1.f; }
  // Abramowitz and Stegun's formula 7.1.26.
  static Number Erf(const Number& z) {
    const Number t = Reciprocal(1.f + 0.3275911f * Emit("abs.f32", {z}));
    Number tail = 1.061405429f * t;
    for (float c : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
      tail = (tail + c) * t;
    const Number negated = tail * Exp(-1.f * z * z) + -1.f;
    return Select(z < 0.f, negated, -1.f * negated);
  }
};

const char* Store(DType dtype) {
  if (dtype == DType::kF32) return "st.f32 [%result], %z;\n";
  if (dtype == DType::kF16) return "cvt.rn.f16.f32 %half, %z; st.b16 [%result], %half;\n";
  return "cvt.rn.bf16.f32 %half, %z; st.b16 [%result], %half;\n";
}

}  // namespace

std::string StandByPtx(const Epilogue& epilogue, DType dtype) {
  auto add = [](const char* tensor, DType type, const char* index) {
    return Concat("ld.param.u64 %at, [", tensor, "]; mad.lo.u64 %at, ", index, ", ",
                  ByteWidth(type), ", %at;\n", cuda::LoadAsFloat(type), "add.f32 %z, %z, %t;\n");
  };
  Listing listing;
  const Number activated =
      Activate<PtxMath, Number>(epilogue.activation, Number(&listing, "%z"), epilogue.slope);
  return Concat(".version 7.0\n.target sm_", dtype == DType::kBF16 ? 80 : 50, R"(
.address_size 64
.visible .entry epilogue_separate(.param .u64 result, .param .u64 bias, .param .u64 residual,
                                  .param .u64 positions, .param .u32 channels) {
  .reg .u64 %result, %at, %i, %channel, %count, %channels;
  .reg .u32 %block, %size;
  .reg .b16 %half;
  .reg .f32 %z, %t;
  .reg .pred %done;
  .reg .f32 %f<)",
                kRegisters, ">; .reg .pred %p<", kRegisters, R"(>;
  mov.u32 %block, %tid.x; cvt.u64.u32 %i, %block;
  mov.u32 %block, %ctaid.x; mov.u32 %size, %ntid.x; mad.wide.u32 %i, %block, %size, %i;
  ld.param.u32 %size, [channels]; cvt.u64.u32 %channels, %size; rem.u64 %channel, %i, %channels;
  ld.param.u64 %count, [positions]; mul.lo.u64 %count, %count, %channels;
  setp.ge.u64 %done, %i, %count; @%done ret;
  mov.f32 %z, 0.0;
  div.u64 %count, %count, )",
                epilogue.bias_rows, R"(; div.u64 %count, %i, %count;
  mad.lo.u64 %channel, %count, %channels, %channel;
)",
                add("result", dtype, "%i"), "mov.u64 %result, %at;\n",
                add("bias", *epilogue.bias, "%channel"),
                epilogue.residual ? add("residual", *epilogue.residual, "%i") : "", listing.text,
                "mov.f32 %z, ", activated.name, ";\n", Store(dtype), "}\n");
}

std::pair<jit::Recipe, std::string> StandByReduction(const ReductionTarget& t) {
  auto load = [](const char* tensor, DType type, const std::string& index, const char* to) {
    return Concat("ld.param.u64 %at, [", tensor, "]; mad.lo.u64 %at, ", index, ", ",
                  ByteWidth(type), ", %at;\n", cuda::LoadAsFloat(type), "mov.f32 ", to, ", %t;\n");
  };
  auto store = [](const char* sum) {
    return Concat("ld.param.u64 %at, [", sum, "]; mad.lo.u64 %at, %small, 4, %at;\n",
                  "cvt.rn.f32.f64 %z, %", sum, "; st.f32 [%at], %z;\n");
  };
  const Reduction& reduction = t.reduction;
  std::string term = load("values", t.dtype, "%i", "%z"), total;
  if (t.other) term += load("other", t.dtype, "%i", "%d") + "add.f32 %z, %z, %d;\n";
  if (reduction.is_gradient()) {
    term += load("input", reduction.input, "%i", "%d");
    term += load("centre", DType::kF32, "%small", "%centre") +
            load("scale", DType::kF32, "%small", "%scale") +
            load("shift", DType::kF32, "%small", "%gate");
    term += "sub.f32 %d, %d, %centre; fma.rn.f32 %gate, %d, %scale, %gate;\n";
    if (reduction.reads_output) term += load("output", t.dtype, "%i", "%gate");
    Listing listing;
    const Number cotangent = Tangent<PtxMath, Number>(reduction.activation, {&listing, "%gate"},
                                                      reduction.slope, {&listing, "%z"});
    term += Concat(listing.text, "mov.f32 %z, ", cotangent.name, ";\n");
  } else {
    term += "mov.f32 %d, %z;\n";
    total = Concat("mov.u64 %j, ", t.positions(), R"(; cvt.rn.f64.u64 %a, %j;
  div.rn.f64 %first, %first, %a; div.rn.f64 %second, %second, %a;
  neg.f64 %a, %first; fma.rn.f64 %second, %a, %first, %second; abs.f64 %second, %second;
)");
    if (reduction.keeps_remainders) {
      static_assert(kRemainderSlot == kCentreSlot);
      total += R"(cvt.rn.f32.f64 %z, %first; cvt.f64.f32 %a, %z; sub.f64 %a, %first, %a;
  ld.param.u64 %at, [centre]; mad.lo.u64 %at, %small, 4, %at;
  cvt.rn.f32.f64 %z, %a; st.f32 [%at], %z;
)";
    }
  }
  if (t.stored) {
    term += Concat("ld.param.u64 %result, [stored]; mad.lo.u64 %result, %i, ", ByteWidth(t.dtype),
                   ", %result;\n", Store(t.dtype), load("stored", t.dtype, "%i", "%z"));
  }
  const std::string ptx =
      Concat(".version 7.0\n.target sm_", t.stored && t.dtype == DType::kBF16 ? 80 : 50, R"(
.address_size 64
.visible .entry reduction_stand_by(.param .u64 values, .param .u64 other, .param .u64 stored,
    .param .u64 input, .param .u64 output, .param .u64 centre, .param .u64 scale,
    .param .u64 shift, .param .u64 first, .param .u64 second) {
  .reg .u64 %result, %at, %i, %j, %end, %small, %row, %channel;
  .reg .u32 %block;
  .reg .b16 %half;
  .reg .f32 %z, %t, %d, %centre, %scale, %gate;
  .reg .f64 %first, %second, %a, %b;
  .reg .pred %more;
  .reg .f32 %f<)",
             kRegisters, ">; .reg .pred %p<", kRegisters, R"(>;
  mov.u32 %block, %ctaid.x; cvt.u64.u32 %small, %block;
  mov.f64 %first, 0.0; mov.f64 %second, 0.0;
  div.u64 %row, %small, )",
             t.channels(), "; rem.u64 %channel, %small, ", t.channels(), ";\nmad.lo.u64 %i, %row, ",
             t.positions() * t.channels(), ", %channel; add.u64 %end, %i, ",
             t.positions() * t.channels(), ";\nnext:\n", term, R"(
  cvt.f64.f32 %a, %z; cvt.f64.f32 %b, %d; add.f64 %first, %first, %a;
  fma.rn.f64 %second, %a, %b, %second;
  add.u64 %i, %i, )",
             t.channels(), "; setp.lt.u64 %more, %i, %end; @%more bra next;\n", total,
             store("first"), store("second"), "}\n");

  jit::Recipe recipe;
  recipe.name = "sums/kernel_stand_by";
  recipe.launches = {{"reduction_stand_by", {reduction.rows * t.channels(), 1}, false, {}}};
  for (size_t slot :
       {t.values, t.other.value_or(t.values), t.stored.value_or(t.values), kInputSlot, kOutputSlot,
        kCentreSlot, kScaleSlot, kShiftSlot, kFirstSumSlot, kSecondSumSlot}) {
    recipe.launches.front().arguments.push_back(jit::Address{slot});
  }
  return {recipe, ptx};
}

}  // namespace jcc::fusion
