#include "region/migration.h"

#include <cmath>

#include "base/error.h"

namespace jcc::region {
namespace {

using Extent = Operand::Extent;

// A value of a region or a number, so that a formula can be written as one.
struct Value {
  Value(Region& owner, int at) : region(&owner), number(at) {}
  Value(double value) : constant(value) {}

  Region* region = nullptr;
  int number = 0;
  float constant = 0;
};

Value Call(std::string_view name, std::vector<Value> values) {
  Region& region = *std::ranges::find_if(values, &Value::region)->region;
  std::vector<int> arguments;
  for (const Value& v : values)
    arguments.push_back(v.region ? v.number : region.Constant(v.constant));
  return {region, region.Apply(name, arguments)};
}
Value operator+(Value a, Value b) { return Call("add", {a, b}); }
Value operator-(Value a, Value b) { return Call("sub", {a, b}); }
Value operator*(Value a, Value b) { return Call("mul", {a, b}); }
Value operator<(Value a, Value b) { return Call("lt", {a, b}); }
Value Where(Value condition, Value a, Value b) { return Call("select_n", {condition, b, a}); }
Value Clip(Value z, double high) { return Call("min", {Call("max", {z, 0}), high}); }
Value Within(double low, Value z, double high, Value a) {
  return Where(Call("and", {low < z, z < high}), a, 0);
}
Value Logistic(Value z) { return Call("logistic", {z}); }
Value Ramp(Value z) { return Clip(z + 3, 6) * (1.0 / 6); }
Value GeluGate(Value z) { return Logistic(z * (1.5957691216 + 0.0713548163 * z * z)); }
Value NormalShare(Value z) { return 0.5 * (1 + Call("erf", {0.7071067812 * z})); }

// The activation of z or, with a `dz`, its tangent, which at a kink is `jax.nn`'s.
Value Activate(std::string_view name, float slope, Value z, std::optional<Value> dz = {}) {
  Require(std::isfinite(slope), "the activation's slope must be finite");
  if (name == "none") return dz.value_or(z);
  if (name == "relu") return dz ? Where(0 < z, *dz, 0) : Call("max", {z, 0});
  if (name == "relu6") return dz ? Within(0, z, 6, *dz) : Clip(z, 6);
  if (name == "leaky_relu") return Where(z < 0, slope * dz.value_or(z), dz.value_or(z));
  if (name == "elu" && dz) return Where(0 < z, *dz, *dz * slope * Call("exp", {z}));
  if (name == "elu") return Where(z < 0, slope * Call("expm1", {z}), z);
  if (name == "hard_sigmoid") return dz ? Within(-3, z, 3, *dz * (1.0 / 6)) : Ramp(z);
  if (name == "hard_swish")
    return dz ? *dz * (Ramp(z) + Within(-3, z, 3, z * (1.0 / 6))) : z * Ramp(z);
  if (name == "gelu_exact" && dz)
    return *dz * (NormalShare(z) + 0.3989422804 * z * Call("exp", {-0.5 * z * z}));
  if (name == "gelu_exact") return z * NormalShare(z);
  if (name == "tanh") {
    const Value y = Call("tanh", {z});
    return dz ? *dz * (1 - y * y) : y;
  }
  const Value s = name == "gelu" ? GeluGate(z) : Logistic(z);
  if (name == "sigmoid") return dz ? *dz * s * (1 - s) : s;
  if (name == "silu") return dz ? *dz * s * (1 + z * (1 - s)) : z * s;
  if (name == "gelu")
    return dz ? *dz * s * (1 + z * (1 - s) * (1.5957691216 + 0.2140644489 * z * z)) : z * s;
  throw InvalidArgument(Concat("unknown activation '", name, "'"));
}

Value Load(Region& region, DType dtype, Extent extent) {
  return {region, region.Load({dtype, extent})};
}

// "tally" is the kind of the sums, and "gate" the activation whose tangent they take first.
// Returns what is to be stored.
Value AddNormSums(const Attributes& a, Value values, DType dtype) {
  Region& region = *values.region;
  const std::string kind = a.Has("tally") ? a.String("tally") : "none";
  if (kind == "none") return values;
  region.sum_rows = a.Integer("tally_rows");
  if (kind == "moments") {
    const bool has_remainder = a.Has("remainders") && a.Integer("remainders");
    region.sums = {
        {values.number, has_remainder ? Sum::Kind::kMomentsAndRemainder : Sum::Kind::kMoments}};
    return values;
  }
  Require(kind == "gradient", "unknown tally");
  region.operand_rows = region.sum_rows;
  const Extent extent = region.sum_rows > 1 ? Extent::kByRow : Extent::kByChannel;
  const Value input = Load(region, ParseDType(a.String("input_dtype")), Extent::kWhole);
  const Value deviation = input - Load(region, DType::kF32, extent);
  const Value scaled = deviation * Load(region, DType::kF32, extent);
  Value z = scaled + Load(region, DType::kF32, extent);
  if (a.Integer("reads_output")) z = Load(region, dtype, Extent::kWhole);
  const Value g = Activate(a.String("gate"), a.Real("gate_slope"), z, values);
  region.sums = {{g.number, Sum::Kind::kPlain}, {(g * deviation).number, Sum::Kind::kPlain}};
  return g;
}

}  // namespace

Region MigrateEpilogue(const Attributes& a, DType result) {
  Region region;
  Value z(region, region.Input());
  auto dtype = [&](const char* name) { return a.Has(name) ? ParseDType(a.String(name)) : result; };
  if (a.Integer("bias")) {
    region.operand_rows = a.Has("bias_rows") ? a.Integer("bias_rows") : 1;
    z = z + Load(region, dtype("bias_dtype"),
                 region.operand_rows > 1 ? Extent::kByRow : Extent::kByChannel);
  }
  if (a.Integer("residual")) z = z + Load(region, dtype("residual_dtype"), Extent::kWhole);
  z = AddNormSums(a, Activate(a.String("activation"), a.Real("slope"), z), result);
  region.stores[0] = z.number;
  return region.empty() ? Region{} : region;
}

Region MigrateNormSums(const Attributes& a, DType dtype) {
  Region region;
  Value values = Load(region, dtype, Extent::kWhole);
  if (a.Integer("other")) values = values + Load(region, dtype, Extent::kWhole);
  values = AddNormSums(a, values, dtype);
  if (a.Integer("stores")) region.stores[0] = values.number;
  return region;
}

}  // namespace jcc::region
