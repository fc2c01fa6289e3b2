#include "conv/operation.h"

#include <algorithm>

#include "base/error.h"
#include "conv/candidates.h"
#include "conv/cudnn/library.h"
#include "conv/direct/recipes.h"
#include "conv/families.h"
#include "conv/problem.h"
#include "conv/reference.h"
#include "conv/stack.h"

namespace jcc {
namespace {

class Convolution : public Operation {
 public:
  explicit Convolution(const Attributes& attributes)
      : problem_(ReadProblem(attributes)), stack_(ReadStack(attributes, problem_)) {}

  std::string Describe() const override { return jcc::Describe(problem_); }
  std::string Details() const override {
    const auto& [members, lanes] = stack_;
    return Concat(jcc::Details(problem_), ", members ", members, ", lanes ", lanes);
  }
  std::string Libraries() const override {
    return Concat(", cuDNN ", cudnn::Api().GetVersion(), " for ", cudnn::Api().GetCudartVersion());
  }

  std::vector<TensorSpec> Tensors() const override {
    auto spec = [&](Tensor t) {
      Sizes shape = problem_.stored_shape(t);
      if (stack_.members > 1) shape.insert(shape.begin(), stack_.members);
      return TensorSpec{t, Name(t), problem_.dtype_of(t), shape, t == problem_.result()};
    };
    const TensorSpec result = spec(problem_.result());
    std::vector<TensorSpec> specs = {spec(problem_.operands()[0]), spec(problem_.operands()[1])};
    std::ranges::copy(OperandSpecs(problem_.region, result.shape), std::back_inserter(specs));
    specs.push_back(result);
    std::ranges::copy(FurtherResultSpecs(problem_.region, result.dtype, result.shape),
                      std::back_inserter(specs));
    for (TensorSpec& each : specs) each.first_channels = problem_.first_channels(each.slot);
    return specs;
  }
  int64_t lanes() const override { return stack_.lanes; }

  std::vector<jit::Recipe> Recipes(const Target& target, const Policy& policy) const override {
    return ProposeRecipes(problem_, target, policy.engine);
  }
  Candidates FindCandidates(const Policy& policy, const Binaries& ours, const Code& stored,
                            Device& device) const override {
    return Stacked(jcc::FindCandidates({problem_, policy, stored, device}, ours), problem_, stack_,
                   device.ordinal);
  }

  std::optional<std::string> Fallback() const override { return direct::FallbackName(problem_); }

  // Of a stack, the first member is checked.
  ReferenceCheck Check() const override { return RandomCheck(problem_); }
  std::optional<ReferenceCheck> SumsCheck() const override { return jcc::SumsCheck(problem_); }
  std::optional<ReferenceCheck> DriftCheck() const override {
    return problem_.is_long_sum() ? UniformCheck(problem_) : std::nullopt;
  }

 private:
  const Problem problem_;
  const Stack stack_;
};

}  // namespace

std::shared_ptr<const Operation> ReadConvolution(const Attributes& attributes) {
  return std::make_shared<Convolution>(attributes);
}

}  // namespace jcc
