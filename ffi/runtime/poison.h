// Fills with NaNs what an engine must write before it reads: the results and the workspace.
#pragma once

#include <algorithm>
#include <span>

#include "cuda/driver.h"
#include "runtime/pieces.h"

namespace jcc {

inline void Poison(std::span<const TensorSpec> tensors, const Buffers& buffers,
                   size_t workspace_bytes, CUstream stream) {
  auto fill = [&](void* buffer, size_t bytes) {
    if (bytes > 0) JCC_CUDA(MemsetAsync, cuda::Address(buffer), 0xff, bytes, stream);
  };
  for (const TensorSpec& tensor : tensors) {
    const bool is_operand = std::ranges::count(buffers.tensors, buffers.tensors[tensor.slot]) > 1;
    if (!tensor.is_result || is_operand) continue;
    const bool is_apart = buffers.tensors[SecondPiece(tensor.slot)];
    for (const TensorSpec& piece : is_apart ? PiecesOf(tensor) : std::vector{tensor})
      fill(buffers.tensors[piece.slot], piece.bytes());
  }
  fill(buffers.workspace, workspace_bytes);
}

}  // namespace jcc
