// A region that goes by cells, with its geometry and the extent of each of its values.
#pragma once

#include <vector>

#include "region/cells/kernels/schedule.h"
#include "region/separate.h"
#include "runtime/attributes.h"

namespace jcc::region::cells {

// A value differs by tap, by channel, by both or by neither.
struct Extent {
  bool has_taps = false, has_channels = false;
};

// The positions of an operand, a store, or the terms of a sum.
enum class Grid { kWhole, kPooled, kPadded };

struct Task : Separate {
  // Throws InvalidArgument.
  Task(const Separate& separate, const Attributes& attributes);

  Geometry geometry;
  std::vector<Extent> extents;  // By instruction.

  bool Is(int value, std::string_view name) const;  // Whether that cell operator makes it.
  bool reduces_channels() const;
  bool packs() const;
  Grid GridOf(int value) const;
  static Grid GridOf(const Operand& operand);
  DType DTypeOf(int stored) const;
  Point SizesOf(Grid grid) const;
  Sizes ShapeOf(Grid grid) const;
};

}  // namespace jcc::region::cells
