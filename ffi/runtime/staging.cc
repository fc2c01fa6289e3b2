#include "runtime/staging.h"

#include <numeric>

#include "base/error.h"

namespace jcc {

Staging::Staging(std::vector<TensorSpec> tensors, const Engine& engine, const Buffers& first,
                 CUstream stream)
    : tensors_(std::move(tensors)) {
  for (const TensorSpec& tensor : tensors_) {
    bytes_.push_back(tensor.bytes());
    const int64_t pixel = tensor.shape.back() * ByteWidth(tensor.dtype);
    alignment_.push_back(engine.starts_at_any_pixel() ? std::gcd(pixel, kTensorAlignment)
                                                      : kTensorAlignment);
  }
  if (!(reserved_ = Misplaced(first))) return;
  const cuda::ScopedContext context(stream);
  allocation_stream_ = cuda::MakeStream();
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (!(reserved_ >> t & 1)) continue;
    if (!(copies_[t] = cuda::Allocate(bytes_[t], allocation_stream_.get()))) {
      throw Failure(Concat("XLA passes ", tensors_[t].name,
                           " as a slice that has to be copied, and the GPU lacks ", bytes_[t],
                           " bytes outside of XLA's pool. Lower XLA_PYTHON_CLIENT_MEM_FRACTION, or "
                           "put jax.lax.optimization_barrier between the slice and the layer."));
    }
  }
  JCC_CUDA(StreamSynchronize, allocation_stream_.get());
}

Staging::Tensors Staging::Misplaced(const Buffers& buffers) const {
  auto start = [&](size_t t) {
    return reinterpret_cast<intptr_t>(buffers.tensors[tensors_[t].slot]);
  };
  Tensors misplaced = 0;
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (start(t) % alignment_[t] != 0) misplaced |= 1 << t;
    for (size_t other = 0; other < t && tensors_[t].is_result; ++other) {
      const bool is_allowed = tensors_[t].may_overwrite >> tensors_[other].slot & 1;
      if (is_allowed && start(other) == start(t)) continue;
      if (start(other) < start(t) + bytes_[t] && start(t) < start(other) + bytes_[other]) {
        misplaced |= 1 << t;
      }
    }
  }
  return misplaced;
}

void* Staging::RoomFor(size_t t, CUstream stream, const Allocate& from_xla) const {
  if (copies_[t]) return copies_[t].get();
  if (cuda::IsCapturing(stream)) {
    throw Failure(
        "XLA has recorded a loop's body as a CUDA graph, and now passes a slice that has to be "
        "copied, for which that graph has no step. Put jax.lax.optimization_barrier between the "
        "layer and the dynamic slice or update beside it.");
  }
  if (void* memory = from_xla(bytes_[t])) return memory;
  throw Failure(Concat("XLA passes ", tensors_[t].name,
                       " as a slice that has to be copied, and its pool lacks ", bytes_[t],
                       " bytes for that."));
}

void Staging::LaunchOnCopies(Tensors tensors, const Buffers& buffers, CUstream stream,
                             const Allocate& from_xla,
                             const std::function<void(const Buffers&)>& launch) {
  const std::lock_guard lock(mutex_);
  auto copy = [&](const Buffers& to, const Buffers& from, size_t t) {
    const size_t slot = tensors_[t].slot;
    JCC_CUDA(MemcpyDtoDAsync, cuda::Address(to.tensors[slot]), cuda::Address(from.tensors[slot]),
             bytes_[t], stream);
  };
  Buffers staged = buffers;
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (!(tensors >> t & 1)) continue;
    staged.tensors[tensors_[t].slot] = RoomFor(t, stream, from_xla);
    if (!tensors_[t].is_result) copy(staged, buffers, t);
  }
  launch(staged);
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (tensors >> t & 1 && tensors_[t].is_result) copy(buffers, staged, t);
  }
}

}  // namespace jcc
