#include "conv/hopper/tma.h"

#include <algorithm>
#include <set>

#include "base/arithmetic.h"

namespace jcc::hopper {
namespace {

constexpr int kMaxBox = 256;  // Along one axis, with the pixels that it steps over.
constexpr int kMaxLongStep = 64, kLongestRowBytes = 128;

// The tile lengths that cut an axis evenly, and those that fill whole groups.
std::vector<int> TileLengths(int length, int most) {
  std::set<int> lengths;
  for (int limit = 1; limit <= most; ++limit) {
    const int even = CeilDiv(length, CeilDiv(length, limit));
    for (int multiple : {1, 2, 4, 8, 16}) {
      if (RoundUp(even, multiple) <= most) lengths.insert(RoundUp(even, multiple));
    }
  }
  return {lengths.begin(), lengths.end()};
}

jit::TensorMap Map(const Problem& p, Tensor tensor, DType dtype, cuda::TensorLayout layout) {
  layout.dtype = dtype;
  const int64_t width = ByteWidth(layout.dtype), row = layout.box.front() * width;
  for (int64_t& stride : layout.byte_strides) stride *= width;
  layout.swizzle = row == 128                           ? CU_TENSOR_MAP_SWIZZLE_128B
                   : row == 64                          ? CU_TENSOR_MAP_SWIZZLE_64B
                   : row == 16 && dtype == DType::kBool ? CU_TENSOR_MAP_SWIZZLE_NONE
                                                        : CU_TENSOR_MAP_SWIZZLE_32B;
  layout.rounds_to_tf32 = layout.dtype == DType::kF32 && tensor != p.result();
  return {tensor, std::move(layout)};
}

}  // namespace

bool CanMapStrides(const Problem& p) {
  int spare_axes = p.rank() < 3;
  for (int i = 0; i < p.rank(); ++i) {
    if (p.strides[i] <= kMaxTmaStep) continue;
    if (p.strides[i] > kMaxLongStep || p.x[i + 1] % p.strides[i] || !spare_axes--) return false;
  }
  return true;
}

void EachTiling(Point size, Point tile_step, const Window& window, int most_pixels, bool pads_batch,
                const std::function<void(const Tiling&)>& visit) {
  std::vector<int> lengths[kAxes];
  for (int i = 0; i < kAxes; ++i) {
    const int most = std::min(kMaxBox / TmaStep(window.step.at[i]) - window.halo.at[i],
                              kMaxBox / TmaStep(tile_step.at[i]));
    // Padding an axis that has nothing to cut only wastes work, but some tiling must always fit.
    const bool is_fixed = size.at[i] == 1 && (i > 1 || (i == 0 && !pads_batch));
    lengths[i] = TileLengths(size.at[i], is_fixed ? std::min(most, 1) : most);
  }
  Tiling tiling;
  auto fill = [&](auto& self, int axis, int pixels) {
    if (axis == kAxes) return visit(tiling);
    for (int length : lengths[axis]) {
      if (pixels * length > most_pixels) break;
      tiling.tile.at[axis] = length;
      tiling.patch.at[axis] = length + window.halo.at[axis];
      tiling.counts.at[axis] = DivUp(size.at[axis], length);
      self(self, axis + 1, pixels * length);
    }
  };
  fill(fill, 0, 1);
}

jit::TensorMap PixelMap(const Problem& p, Tensor tensor, int channels, Point count, Point step,
                        std::optional<DType> dtype) {
  const int64_t pixel = p.shape(tensor).back();
  const auto [images, width, height, depth] = SizeOf(p.shape(tensor)).at;
  cuda::TensorLayout layout{.sizes = {pixel, images, width, height, depth},
                            .byte_strides = {pixel * width * height * depth, pixel, pixel * width,
                                             pixel * width * height},
                            .box = {channels},
                            .steps = {1}};
  for (int i = 0; i < kAxes; ++i) {
    layout.box.push_back(count.at[i] * TmaStep(step.at[i]));
    layout.steps.push_back(TmaStep(step.at[i]));
    if (step.at[i] <= kMaxTmaStep) continue;
    // InMap has the coordinates that go with this.
    layout.sizes.back() = step.at[i];
    layout.byte_strides.back() = layout.byte_strides[i];
    layout.sizes[i + 1] /= step.at[i];
    layout.byte_strides[i] *= step.at[i];
  }
  return Map(p, tensor, dtype.value_or(p.dtype_of(tensor)), std::move(layout));
}

jit::TensorMap AsBits(jit::TensorMap mask) {
  cuda::TensorLayout& layout = mask.layout;
  layout.sizes.front() /= 8;
  for (int64_t& stride : layout.byte_strides) stride /= 8;
  layout.box.front() = kBitRowBytes;
  layout.swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  return mask;
}

bool CanMapPieces(const Problem& p) {
  int operands = 0;
  for (const auto& [slot, channels] : p.pieces) {
    const DType dtype = slot > kY ? p.region.operands[slot - region::kFirstOperandSlot].dtype
                                  : p.dtype_of(static_cast<Tensor>(slot));
    operands += slot > kY;
    if (channels * ByteWidth(dtype) % kLongestRowBytes || (p.pass == Pass::kWgrad && slot == kY))
      return false;
  }
  return !p.pieces.empty() && operands <= 1;
}

int FirstChannels(const Problem& p, size_t slot) {
  return CanMapPieces(p) ? p.first_channels(slot) : 0;
}

std::array<jit::Argument, 2> PieceMaps(const Problem& p, const jit::TensorMap& whole) {
  const int64_t first = FirstChannels(p, whole.slot), all = whole.layout.sizes.front();
  if (!first) return {whole, whole};
  auto piece = [&](size_t slot, int64_t start, int64_t channels) {
    jit::PieceMap map{whole, whole, SecondPiece(whole.slot)};
    map.apart.layout.sizes.front() = map.in_whole.layout.sizes.front() = channels;
    map.apart.slot = slot;
    for (int64_t& stride : map.apart.layout.byte_strides) stride = stride / all * channels;
    map.in_whole.offset = start * ByteWidth(whole.layout.dtype);
    return map;
  };
  return {piece(whole.slot, 0, first), piece(SecondPiece(whole.slot), first, all - first)};
}

jit::TensorMap WeightMap(const Problem& p, int inner, int outer) {
  const int64_t inputs = p.w.back(), outputs = p.w.front(), taps = WindowOf(p).volume();
  const int64_t all = Elements(p.w);
  cuda::TensorLayout layout{.box = {inner, outer, 1, 1, 1}};
  if (p.outputs_last) {
    layout.sizes = {outputs, inputs, taps, 1, 1};
    layout.byte_strides = {outputs, outputs * inputs, all, all};
  } else {
    layout.sizes = {inputs, outputs, taps, 1, 1};
    layout.byte_strides = {taps * inputs, inputs, all, all};
  }
  return Map(p, kW, p.dtype, std::move(layout));
}

}  // namespace jcc::hopper
