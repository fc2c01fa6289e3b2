#include "norm/operation.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "fusion/separate_reduction.h"

namespace jcc {
namespace {

using fusion::ReductionSpec;

// Exported programs store the attributes, so their meaning may change only with this number.
// Version 2 added the remainders.
constexpr int64_t kVersion = 2;
constexpr int64_t kTermBudget = 1 << 19;
enum Slot : size_t { kValues, kOther, kStored };

ReductionSpec ReadSpec(const Attributes& a) {
  if (const int64_t version = a.Integer("version"); version < 1 || version > kVersion) {
    throw InvalidArgument(Concat("the call has version ", version, ", but this library reads 1 to ",
                                 kVersion, ". Upgrade jax_cudnn_conv."));
  }
  ReductionSpec t{
      ReadReduction(a), ParseDType(a.String("dtype")), a.Integers("shape"), kValues, {}, {}};
  if (a.Integer("other")) t.other = kOther;
  if (a.Integer("stores")) t.stored = kStored;
  Require(t.reduction && (t.reduction.is_gradient() || !(t.other || t.stored)),
          "it must take moments, or the gradient's sums, which alone can add and store");
  Require(t.shape.size() == 3 && std::ranges::min(t.shape) >= 1 && t.shape[0] == t.reduction.rows &&
              std::max(t.shape[0], t.shape[2]) <= INT32_MAX && Elements(t.shape),
          "the shape must be rows, positions and channels, none of them 0");
  Validate(t.reduction, t.dtype, t.shape);
  return t;
}

class NormSums : public Operation {
 public:
  explicit NormSums(const Attributes& attributes) : spec_(ReadSpec(attributes)) {}

  std::string Describe() const override {
    return Concat("sums of ", Name(spec_.dtype), " ", Format(spec_.shape),
                  jcc::Describe(spec_.reduction));
  }
  std::string Details() const override {
    return Concat("other ", spec_.other.has_value(), ", stores ", spec_.stored.has_value());
  }

  std::vector<TensorSpec> Tensors() const override {
    const auto& [reduction, dtype, shape, values, other, stored] = spec_;
    std::vector<TensorSpec> specs = {{values, "the values", dtype, shape, false}};
    if (other) specs.push_back({*other, "the other values", dtype, shape, false});
    std::ranges::copy(ReductionOperands(reduction, dtype, shape), std::back_inserter(specs));
    if (stored) specs.push_back({*stored, "the activation's cotangent", dtype, shape, true});
    std::ranges::copy(ReductionResults(reduction, shape), std::back_inserter(specs));
    return specs;
  }

  // Its one kernel serves many shapes, and so is compiled once for them all.
  std::vector<jit::Recipe> Recipes(const Target&, const Policy&) const override { return {}; }
  Candidates FindCandidates(const Policy& policy, const Binaries&, const Code& stored,
                            Device& device) const override {
    return fusion::FindReduction(spec_, policy, stored, device);
  }

  // The sums of the last row's last channel, and then those of the very first if there is time.
  ReferenceCheck Check() const override {
    ReferenceCheck check;
    for (const TensorSpec& tensor : Tensors()) {
      if (!tensor.is_result)
        check.operands[tensor.slot].pattern = CheckPattern(tensor.slot, tensor.dtype);
    }
    AddSamples(check, spec_.reduction.rows - 1, spec_.channels() - 1);
    if (spec_.positions() < kTermBudget) AddSamples(check, 0, 0);
    return check;
  }

 private:
  void AddSamples(ReferenceCheck& check, int64_t row, int64_t channel) const {
    const int64_t channels = spec_.channels(), positions = spec_.positions();
    double first = 0, second = 0;
    for (int64_t position = 0; position < positions; ++position) {
      const int64_t index = (row * positions + position) * channels + channel;
      const double given =
          CheckValue(kValues, index) + (spec_.other ? CheckValue(kOther, index) : 0);
      const auto [value, deviation] = ReductionOnHost(spec_.reduction, spec_.shape, index, given);
      first += value, second += value * deviation;
      if (spec_.stored && (position == 0 || position == positions - 1)) {
        check.samples.push_back({kStored, index, value, 1.0 / 32});
      }
    }
    double tolerance = std::sqrt(positions) / 32 + positions / 1024.0;
    if (!spec_.reduction.is_gradient()) {
      first /= positions, second = second / positions - first * first, tolerance = 1e-3;
    }
    check.samples.push_back({kFirstSumSlot, row * channels + channel, first, tolerance});
    check.samples.push_back({kSecondSumSlot, row * channels + channel, second, tolerance});
    if (spec_.reduction.keeps_remainders)
      check.samples.push_back({kRemainderSlot, row * channels + channel, 0, 1e-6});
  }

  const ReductionSpec spec_;
};

}  // namespace

std::shared_ptr<const Operation> ReadNormSums(const Attributes& attributes) {
  return std::make_shared<NormSums>(attributes);
}

int64_t NormSumsWorkspace(const Attributes& attributes) {
  return fusion::ReductionWorkspace(ReadSpec(attributes));
}

jit::Recipe NormSumsRecipe(const Attributes& attributes, int multiprocessors) {
  return fusion::ReductionRecipe(ReadSpec(attributes), multiprocessors);
}

}  // namespace jcc
