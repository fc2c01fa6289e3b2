// A tensor that the program concatenates or splits along its channels may be passed as its two
// pieces, which saves that copy. The second has a slot of its own.
//
// The tuner times every engine on whole tensors, and staging.h copies pieces into whole ones for
// an engine that takes none. So an engine that takes pieces must take whole tensors too.
#pragma once

#include <algorithm>
#include <vector>

#include "runtime/operation.h"

namespace jcc {

// The tensor itself, if it is whole.
inline std::vector<TensorSpec> PiecesOf(const TensorSpec& tensor) {
  if (!tensor.first_channels) return {tensor};
  TensorSpec first = tensor, second = tensor;
  first.first_channels = second.first_channels = 0;
  first.shape.back() = tensor.first_channels;
  second.shape.back() -= tensor.first_channels;
  second.slot = SecondPiece(tensor.slot);
  return {first, second};
}

// A call's buffers, but for the workspace. Second pieces follow the other operands, or results.
inline std::vector<TensorSpec> BufferSpecs(const std::vector<TensorSpec>& tensors) {
  std::vector<TensorSpec> specs;
  for (const TensorSpec& tensor : tensors)
    std::ranges::copy(PiecesOf(tensor), std::back_inserter(specs));
  std::ranges::stable_sort(specs, {}, [](const TensorSpec& spec) {
    return std::pair(spec.is_result, spec.slot >= kSlots);
  });
  return specs;
}

}  // namespace jcc
