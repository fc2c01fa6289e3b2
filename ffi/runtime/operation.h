// What the handler, the plan cache, the tuner and the disk need to know of an operation.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "jit/recipe.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/kernel_engines.h"
#include "runtime/reference_check.h"

namespace jcc {

struct TensorSpec {
  size_t slot;  // Its place in `Buffers`.
  const char* name;
  DType dtype;
  Sizes shape;
  bool is_result;
  unsigned may_overwrite = 0;  // A bit for the slot of each operand whose very memory it may have.
  int64_t first_channels = 0;  // Those of the first piece, if the call has it in two.

  int64_t bytes() const { return Elements(shape) * ByteWidth(dtype); }
};

class Operation {
 public:
  virtual ~Operation() = default;

  // Names the operation in messages. It has no semicolon.
  virtual std::string Describe() const = 0;
  // Whatever else tells two operations apart. The two together are the key.
  virtual std::string Details() const = 0;
  // The versions of NVIDIA's libraries that its engines come from, beside the driver.
  virtual std::string Libraries() const { return ""; }

  // The call's operands and then its results, in order. The workspace is one more result.
  virtual std::vector<TensorSpec> Tensors() const = 0;
  // How many workspaces of the policy's size it uses at once.
  virtual int64_t lanes() const { return 1; }

  // Our own kernels that are worth racing under that policy, the most promising first.
  virtual std::vector<jit::Recipe> Recipes(const Target& target, const Policy& policy) const = 0;
  // `ours` are those of the recipes that are wanted, on their way through the compiler. What is
  // `stored` need not be compiled again.
  virtual Candidates FindCandidates(const Policy& policy, const Binaries& ours,
                                    const Code& /*stored*/, Device& device) const {
    return LoadKernels(policy, ours, device);
  }

  // The name of a slow engine that is only tried if no candidate passes the checks.
  virtual std::optional<std::string> Fallback() const { return std::nullopt; }

  // What an engine must pass before it may run.
  virtual ReferenceCheck Check() const = 0;
  // A check for sums that the host can work out only on simpler operands.
  virtual std::optional<ReferenceCheck> SumsCheck() const { return std::nullopt; }
  // A check for an operation with long sums. It has operands of one sign, and one sample that shows
  // what the sums lose.
  virtual std::optional<ReferenceCheck> DriftCheck() const { return std::nullopt; }
};

}  // namespace jcc
