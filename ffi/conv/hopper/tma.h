// The boxes that the copy engine can move: their possible shapes, and their tensor maps.
#pragma once

#include <functional>

#include "conv/hopper/window.h"
#include "jit/recipe.h"

namespace jcc::hopper {

constexpr int kMaxStep = 8;  // Between the pixels of a box.

// Visits the ways to cut `size` into tiles of up to `most_pixels`. A tile's pixels lie `tile_step`
// apart in their tensor.
void EachTiling(Point size, Point tile_step, const Window& window, int most_pixels,
                const std::function<void(const Tiling&)>& visit);

// For x, y or the residual. A box has so many channels of `count` pixels, which lie `step` apart.
jit::TensorMap PixelMap(const Problem& problem, Tensor tensor, int channels, Point count,
                        Point step);

// A box has so many channels of one tap, along w's innermost axis in memory and along its other.
jit::TensorMap WeightMap(const Problem& problem, int inner, int outer);

}  // namespace jcc::hopper
