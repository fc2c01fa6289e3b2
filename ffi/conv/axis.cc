#include "conv/axis.h"

#include "base/error.h"

namespace jcc {

Axis AxisOf(const Problem& p, int i) {
  i += p.rank() - 3;
  if (i < 0) return {1, 1, 1, 1, 1, 0};
  auto at = [&](const Sizes& sizes, int axis) { return static_cast<int>(sizes[axis]); };
  return {at(p.x, i + 1),   at(p.y, i + 1),    at(p.w, i + 1),
          at(p.strides, i), at(p.dilation, i), at(p.pad_low, i)};
}

std::string Initializer(const Axis& a) {
  return Concat("{.size = ", a.size, ", .out = ", a.out, ", .window = ", a.window,
                ", .stride = ", a.stride, ", .dilation = ", a.dilation, ", .low = ", a.low, "}");
}

}  // namespace jcc
