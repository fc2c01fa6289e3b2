// Copies of the tensors that engines cannot use where they lie.
//
// XLA passes a slice in place, at any offset, and may have the result written straight into a
// larger array, even the one that an operand is a slice of. It plans no memory for a way out.
// And only some engines take a tensor in pieces. The others get a copy in one.
#pragma once

#include <functional>
#include <memory>
#include <mutex>

#include "cuda/driver.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/operation.h"

namespace jcc {

// Each call site has one of these on each device.
class Staging {
 public:
  // The initialize stage makes it. It takes the memory for the copies that those buffers need.
  Staging(std::vector<TensorSpec> tensors, const Engine& engine, const Buffers& first,
          CUstream stream);

  // Calls `launch` with copies of the tensors that need one now, or did at first: a CUDA graph must
  // keep its nodes when XLA updates it for a loop's next slice. If only a loop's later slices need
  // one, it lies in the scratch memory that XLA lends to this call.
  void Launch(const Buffers& buffers, CUstream stream, auto from_xla, auto launch) {
    const Tensors tensors = Misplaced(buffers) | reserved_;
    tensors ? LaunchOnCopies(tensors, buffers, stream, from_xla, launch) : launch(buffers);
  }

 private:
  using Tensors = unsigned;  // A bit for each of `tensors_`.

  Tensors Misplaced(const Buffers& buffers) const;
  void* RoomFor(size_t tensor, CUstream stream, const Allocate& from_xla) const;
  void LaunchOnCopies(Tensors tensors, const Buffers& buffers, CUstream stream,
                      const Allocate& from_xla, const std::function<void(const Buffers&)>& launch);

  const std::vector<TensorSpec> tensors_;
  // A whole tensor is its own only piece.
  struct Piece {
    size_t tensor, slot;
    int64_t bytes, pixel_bytes, alignment;
  };
  std::vector<Piece> pieces_;  // In the order of the tensors.
  Tensors reserved_ = 0;

  std::mutex mutex_;  // Keeps two threads' launches from taking turns on the copies.
  cuda::Stream allocation_stream_;
  std::array<std::shared_ptr<void>, kSlots> copies_;
};

}  // namespace jcc
