// What follows an operation's sums before they are stored: activation(sum + bias + residual).
#pragma once

#include <optional>
#include <string>

#include "base/tensor.h"
#include "fusion/kernels/activations.h"
#include "fusion/reduction.h"
#include "runtime/attributes.h"

namespace jcc {

struct Epilogue {
  // Each term has a dtype of its own. Without a bias there is only a reduction, or nothing, but a
  // gradient's reduction may have a residual.
  std::optional<DType> bias, residual;
  Activation activation = Activation::kNone;
  float slope = 0;  // What leaky_relu and elu multiply their negative side by.
  // The bias has a row for each of so many equal parts of the result: its examples, or just one.
  int64_t bias_rows = 1;
  Reduction reduction = {};  // Of what is stored.
};

// A term whose dtype the call does not name has `usual`. Throws InvalidArgument.
Epilogue ReadEpilogue(const Attributes& attributes, DType usual);

// Empty if there is none. It tells any two apart.
std::string Describe(const Epilogue& epilogue);

// What kernels/finish.cuh needs in specialisation.h.
std::string Specialisation(const Epilogue& epilogue, DType result, const Sizes& shape);

}  // namespace jcc
