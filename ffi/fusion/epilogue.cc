#include "fusion/epilogue.h"

#include <cmath>

#include "base/error.h"
#include "fusion/host_math.h"
#include "jit/recipe.h"

namespace jcc {
namespace {

// A single row leaves the sizes out, so that layers can share the kernel of an epilogue.
std::string BiasRows(int64_t rows, const Sizes& shape) {
  return Concat("constexpr long long kBiasRows = ", rows, ", kBiasChannels = ", shape.back(),
                ", kPositionsPerBiasRow = ", Elements(shape) / shape.back() / rows, ";\n");
}

}  // namespace

Epilogue ReadEpilogue(const Attributes& a, DType usual) {
  auto term = [&](const char* name, const char* dtype) -> std::optional<DType> {
    if (!a.Integer(name)) return std::nullopt;
    return a.Has(dtype) ? ParseDType(a.String(dtype)) : usual;
  };
  const Epilogue e{term("bias", "bias_dtype"),
                   term("residual", "residual_dtype"),
                   Parse<Activation>(kActivationNames, a.String("activation"), "activation"),
                   a.Real("slope"),
                   a.Has("bias_rows") ? a.Integer("bias_rows") : 1,
                   ReadReduction(a)};
  Require(std::isfinite(e.slope), "the activation's slope must be finite");
  Require(e.bias || ((!e.residual || e.reduction.is_gradient()) &&
                     e.activation == Activation::kNone && e.slope == 0),
          "an epilogue must have a bias");
  Require(!e.bias || !e.reduction.is_gradient(), "a gradient's reduction takes no bias");
  return e;
}

std::string Describe(const Epilogue& epilogue) {
  // The binding stops compiling when a field is added, so that none is left out of a key.
  const auto& [bias, residual, activation, slope, bias_rows, reduction] = epilogue;
  const std::string added = residual ? Concat(" and ", Name(*residual), " residual") : "";
  if (!bias) return Describe(reduction) + added;
  return Concat(", with ", Name(*bias), " bias", bias_rows > 1 ? " for each example" : "", added,
                ", activation ", Describe(activation, slope), Describe(reduction));
}

std::string Specialisation(const Epilogue& e, DType result, const Sizes& shape) {
  return Concat("#include \"fusion/kernels/activations.h\"\nnamespace jcc {\n",
                "using Result = ", jit::TypeName(result),
                ";\nusing Bias = ", jit::TypeName(e.bias.value_or(result)),
                ";\nusing Residual = ", jit::TypeName(e.residual.value_or(result)),
                ";\nconstexpr bool kHasBias = ", e.bias.has_value(),
                ", kHasResidual = ", e.residual.has_value(), ";\nconstexpr Activation kActivation{",
                static_cast<int>(e.activation), "};\nconstexpr float kSlope = ", std::hexfloat,
                e.slope, "f;\n", e.bias_rows > 1 ? BiasRows(e.bias_rows, shape) : BiasRows(1, {1}),
                Specialisation(e.reduction), "}\n");
}

}  // namespace jcc
