// Sorts a window's taps into the patches that they read.
#pragma once

#include <vector>

#include "conv/hopper/kernels/tiling.h"
#include "conv/problem.h"

namespace jcc::hopper {

// These put sizes into the kernels' order of axes, from one value for each spatial axis or from a
// tensor's shape.
Point Along(const Sizes& values, int otherwise);
Point SizeOf(const Sizes& shape);
Point WindowOf(const Problem& problem);

struct Window {
  struct Tap {
    int index;
    Point shift;
  };
  struct Patch {
    Point offset;
    std::vector<Tap> taps;
  };
  // A phase of the result, or for a weight gradient a set of taps.
  struct Part {
    Point origin;
    std::vector<Patch> patches;
    int taps;
  };

  std::vector<Part> parts;
  Point halo;  // The longest shift.
  Point step;  // Between the source pixels of a patch.
};

// Taps share a patch only along the first `halo_axes` of width, height and depth. A part has at
// most `piece` taps along each axis, which is the whole window for all but the weight gradient.
Window MakeWindow(const Problem& problem, int halo_axes, Point piece);

// The windows that differ from each other, from the widest halo to none.
std::vector<Window> MakeWindows(const Problem& problem, Point piece);

}  // namespace jcc::hopper
