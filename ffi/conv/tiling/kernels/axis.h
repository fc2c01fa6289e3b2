// The geometry of a spatial axis, for the host and the kernels alike.
#pragma once

namespace jcc {

constexpr int DivUp(int length, int piece) { return (length + piece - 1) / piece; }
constexpr int Gcd(int a, int b) { return b ? Gcd(b, a % b) : a; }
constexpr int Min(int a, int b) { return a < b ? a : b; }
constexpr int Max(int a, int b) { return a > b ? a : b; }

// Tap r links position t of y with position t * stride + r * dilation - low of x.
struct Axis {
  int size, out, window, stride, dilation, low;

  constexpr bool overhangs() const {
    return low > 0 || (out - 1) * stride + (window - 1) * dilation - low >= size;
  }

  // The input gradient takes x's positions by their remainder over the stride, or phase. The taps
  // that reach one phase lie this far apart.
  constexpr int tap_step() const { return stride / Gcd(stride, dilation); }
};

}  // namespace jcc
