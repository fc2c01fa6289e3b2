// What the function that region/cells/recipes.cc prints computes on.
#pragma once

#include "region/cells/kernels/schedule.h"

namespace jcc::region::cells {

// A thread's part of a value, by tap and by channel. A size of 1 stands for all of them.
template <int T, int N>
struct Tile {
  float at[T][N];

  INLINE float operator()(int tap, int i) const { return at[tap % T][i % N]; }
};

}  // namespace jcc::region::cells
