#include "runtime/staging.h"

#include <numeric>

#include "base/error.h"
#include "runtime/pieces.h"

namespace jcc {

Staging::Staging(std::vector<TensorSpec> tensors, const Engine& engine, const Buffers& first,
                 CUstream stream)
    : tensors_(std::move(tensors)) {
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (tensors_[t].first_channels && !engine.takes_pieces()) reserved_ |= 1 << t;
    for (const TensorSpec& piece : PiecesOf(tensors_[t])) {
      const int64_t pixel = piece.shape.back() * ByteWidth(piece.dtype);
      pieces_.push_back(
          {t, piece.slot, piece.bytes(), pixel,
           engine.starts_at_any_pixel() ? std::gcd(pixel, kTensorAlignment) : kTensorAlignment});
    }
  }
  if (!(reserved_ |= Misplaced(first))) return;
  const cuda::ScopedContext context(stream);
  allocation_stream_ = cuda::MakeStream();
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (!(reserved_ >> t & 1)) continue;
    if (!(copies_[t] = cuda::Allocate(tensors_[t].bytes(), allocation_stream_.get()))) {
      throw Failure(Concat("XLA passes ", tensors_[t].name,
                           " as a slice or in pieces that have to be copied, and the GPU lacks ",
                           tensors_[t].bytes(),
                           " bytes outside of XLA's pool. Lower XLA_PYTHON_CLIENT_MEM_FRACTION, or "
                           "put jax.lax.optimization_barrier between the slice and the layer."));
    }
  }
  JCC_CUDA(StreamSynchronize, allocation_stream_.get());
}

Staging::Tensors Staging::Misplaced(const Buffers& buffers) const {
  auto start = [&](const Piece& piece) {
    return reinterpret_cast<intptr_t>(buffers.tensors[piece.slot]);
  };
  Tensors misplaced = 0;
  for (const Piece& piece : pieces_) {
    const TensorSpec& tensor = tensors_[piece.tensor];
    if (start(piece) % piece.alignment != 0) misplaced |= 1 << piece.tensor;
    for (const Piece& other : pieces_) {
      if (&other == &piece || !tensor.is_result) break;
      const bool is_allowed = uint64_t{tensor.may_overwrite} >> other.slot & 1 &&
                              !tensors_[other.tensor].first_channels;
      if (is_allowed && start(other) == start(piece)) continue;
      if (start(other) < start(piece) + piece.bytes && start(piece) < start(other) + other.bytes) {
        misplaced |= 1 << piece.tensor;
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
  if (void* memory = from_xla(tensors_[t].bytes())) return memory;
  throw Failure(Concat("XLA passes ", tensors_[t].name,
                       " as a slice that has to be copied, and its pool lacks ",
                       tensors_[t].bytes(), " bytes for that."));
}

void Staging::LaunchOnCopies(Tensors tensors, const Buffers& buffers, CUstream stream,
                             const Allocate& from_xla,
                             const std::function<void(const Buffers&)>& launch) {
  const std::lock_guard lock(mutex_);
  Buffers staged = buffers;
  auto copy = [&](size_t t) {
    const TensorSpec& tensor = tensors_[t];
    const size_t pitch = tensor.shape.back() * ByteWidth(tensor.dtype);
    cuda::Rows whole{static_cast<char*>(staged.tensors[tensor.slot]), pitch};
    for (const Piece& piece : pieces_) {
      if (piece.tensor != t) continue;
      const size_t width = piece.pixel_bytes;
      const cuda::Rows own{static_cast<char*>(buffers.tensors[piece.slot]), width};
      cuda::CopyRows(tensor.is_result ? own : whole, tensor.is_result ? whole : own, width,
                     piece.bytes / width, stream);
      whole.start += width;
    }
  };
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (!(tensors >> t & 1)) continue;
    staged.tensors[tensors_[t].slot] = RoomFor(t, stream, from_xla);
    staged.tensors[SecondPiece(tensors_[t].slot)] = nullptr;
    if (!tensors_[t].is_result) copy(t);
  }
  launch(staged);
  for (size_t t = 0; t < tensors_.size(); ++t) {
    if (tensors >> t & 1 && tensors_[t].is_result) copy(t);
  }
}

}  // namespace jcc
