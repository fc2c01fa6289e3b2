// A spatial axis as the forward pass has it, for the host and the kernels alike.
#pragma once

namespace jcc {

// Tap r links position t of y with position t * stride + r * dilation - low of x.
struct Axis {
  int size, out, window, stride, dilation, low;

  constexpr bool overhangs() const {
    return low > 0 || (out - 1) * stride + (window - 1) * dilation - low >= size;
  }
};

}  // namespace jcc
