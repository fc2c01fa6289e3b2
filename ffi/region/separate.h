// A region in a kernel of its own: alone, or after an engine that cannot run it.
#pragma once

#include "jit/recipe.h"
#include "region/region.h"
#include "runtime/device.h"
#include "runtime/engine.h"

namespace jcc::region {

struct Separate {
  Region region;
  DType dtype;  // Of its input and its stores.
  Sizes shape;
  size_t slot;  // Of its input and its first store.

  int64_t channels() const { return shape.back(); }
  int64_t positions() const { return Elements(shape) / channels() / region.rows(); }
};

// The workspace in bytes, which is enough on any GPU.
int64_t Workspace(const Separate& separate);

// Sizes are arguments, so that a model's layers share a few of these kernels.
jit::Recipe RecipeOf(const Separate& separate, int multiprocessors, int64_t workspace_bytes);

// Returns the one engine that runs it. `stored` may have its code.
Candidates FindEngine(const Separate& separate, const Policy& policy, const Code& stored,
                      Device& device);

// The engines keep their names. An empty region leaves them as they are.
Candidates FollowedBy(Candidates first, const Separate& separate, const Policy& policy,
                      const Code& stored, Device& device);

}  // namespace jcc::region
