// Gives an engine that has no epilogue one, in a second kernel.
#pragma once

#include "fusion/epilogue.h"
#include "jit/recipe.h"
#include "runtime/device.h"
#include "runtime/engine.h"

namespace jcc::fusion {

// The result that an epilogue finishes, and the slots of the tensors that it uses.
struct EpilogueSpec {
  Epilogue epilogue;
  DType dtype;
  Sizes shape;
  size_t result, bias, residual;
};

// It has no launches: sizes are arguments, so that a model's layers share a few of these kernels.
jit::Recipe SeparateSource(const EpilogueSpec& spec);

// The engines keep their names.
Candidates WithSeparateEpilogue(const EpilogueSpec& spec, Candidates plain, const Code& stored,
                                Device& device);

}  // namespace jcc::fusion
