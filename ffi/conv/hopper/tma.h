// The tiles that TMA can move: their possible shapes, and their tensor maps.
#pragma once

#include <functional>

#include "conv/hopper/window.h"
#include "jit/recipe.h"

namespace jcc::hopper {

// Whether a tensor map can step through x by the problem's strides.
bool CanMapStrides(const Problem& problem);

// Visits the ways to cut `size` into tiles of up to `most_pixels`. A tile's pixels lie `tile_step`
// apart in their tensor. With `pads_batch`, a tile may have several images even if the batch has
// one.
void EachTiling(Point size, Point tile_step, const Window& window, int most_pixels, bool pads_batch,
                const std::function<void(const Tiling&)>& visit);

// The tensor map of x, y or a region's whole operand. A tile has `channels` channels of `count`
// pixels, which lie `step` apart.
jit::TensorMap PixelMap(const Problem& problem, Tensor tensor, int channels, Point count,
                        Point step, std::optional<DType> dtype = {});

// Makes the map of a mask with a bit for each element, from that of one with a byte.
jit::TensorMap AsBits(jit::TensorMap mask);

// Whether the kernels can use the problem's pieces where they lie. No tile may straddle two.
bool CanMapPieces(const Problem& problem);

// The channels of that tensor's first piece, or 0 if the kernels get it whole.
int FirstChannels(const Problem& problem, size_t slot);

// Makes the maps of a tensor's two pieces from that of the whole. If it has none, both are that
// map.
std::array<jit::Argument, 2> PieceMaps(const Problem& problem, const jit::TensorMap& whole);

// A tile is `inner` x `outer` channels of one tap. `inner` counts along w's innermost axis.
jit::TensorMap WeightMap(const Problem& problem, int inner, int outer);

}  // namespace jcc::hopper
