// The two sums that a norm needs of a tensor, for each of its rows and channels. A row is an equal
// part of the tensor: all of it for batch norm, and an example for group norm.
//
// Moments are the mean and the variance, and if asked for, the remainder that rounding has taken
// off the mean. The gradient's sums are for a tensor dy, the cotangent of activation(scale * (input
// - centre) + shift + a residual). With g as dy times the activation's derivative, they are the
// sums of g and of g * (input - centre). Where the tensor is written, g is stored.
#pragma once

#include <string>
#include <vector>

#include "base/tensor.h"
#include "fusion/kernels/activations.h"
#include "jit/recipe.h"
#include "runtime/attributes.h"
#include "runtime/operation.h"

namespace jcc {

// In every operation that has a reduction. Were the small arrays stacked, XLA would launch a kernel
// to put them together, and another to take them apart.
constexpr size_t kInputSlot = 5, kCentreSlot = 6, kScaleSlot = 7, kShiftSlot = 8, kOutputSlot = 9;
constexpr size_t kFirstSumSlot = 10, kSecondSumSlot = 11;
constexpr size_t kRemainderSlot = kCentreSlot;  // Moments have no centre.

struct Reduction {
  enum class Kind { kNone, kMoments, kGradient };

  Kind kind = Kind::kNone;
  int64_t rows = 1;
  DType input = DType::kF32;
  Activation activation = Activation::kNone;
  float slope = 0;
  // With a residual, the derivative is taken at the activation's output, which lies on the same
  // piece.
  bool reads_output = false;
  bool keeps_remainders = false;

  explicit operator bool() const { return kind != Kind::kNone; }
  bool is_gradient() const { return kind == Kind::kGradient; }
  // How many tensors of the values' shape it reads beside them.
  int reads() const { return is_gradient() + reads_output; }
};

// These throw InvalidArgument.
Reduction ReadReduction(const Attributes& attributes);
void Validate(const Reduction& reduction, DType dtype, const Sizes& shape);

// Empty if there is none. It tells any two apart.
std::string Describe(const Reduction& reduction);
std::string Specialisation(const Reduction& reduction);

// For values of that dtype and shape: what it reads, in the order of a call, and the sums.
std::vector<TensorSpec> ReductionOperands(const Reduction& reduction, DType dtype,
                                          const Sizes& shape);
std::vector<TensorSpec> ReductionResults(const Reduction& reduction, const Sizes& shape);

// For JCC_REDUCTION_PARAMETERS in kernels/reduction.cuh.
std::vector<jit::Argument> ReductionArguments();
int64_t PartBytes(const Reduction& reduction, const Sizes& shape);

// Ends a recipe whose kernel leaves so many parts for each row in the workspace.
void AddTotal(jit::Recipe& recipe, const Reduction& reduction, const Sizes& shape, int64_t parts);

// From a value of the tuner's reference check at that flat index to what is summed, and its
// distance from the centre.
struct CheckTerm {
  double value, deviation;
};
CheckTerm ReductionOnHost(const Reduction& reduction, const Sizes& shape, int64_t index,
                          double value);

}  // namespace jcc
