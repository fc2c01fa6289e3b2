// A reduction in kernels of its own: alone, or after an engine that takes none.
#pragma once

#include "fusion/reduction.h"
#include "runtime/device.h"
#include "runtime/engine.h"

namespace jcc::fusion {

struct ReductionSpec {
  Reduction reduction;
  DType dtype;
  Sizes shape;
  // Slots: of the values, of a tensor that is added to them first, and of where g is stored.
  size_t values;
  std::optional<size_t> other, stored;

  int64_t channels() const { return shape.back(); }
  int64_t positions() const { return Elements(shape) / channels() / reduction.rows; }
};

// The workspace in bytes, which is enough on any GPU.
int64_t ReductionWorkspace(const ReductionSpec& spec);

// Sizes are arguments, so that a model's layers share a few of these kernels.
jit::Recipe ReductionRecipe(const ReductionSpec& spec, int multiprocessors);

// The one engine. `stored` may have its code.
Candidates FindReduction(const ReductionSpec& spec, const Policy& policy, const Code& stored,
                         Device& device);

// The engines keep their names.
Candidates WithSeparateReduction(const ReductionSpec& spec, Candidates plain, const Policy& policy,
                                 const Code& stored, Device& device);

}  // namespace jcc::fusion
