#include "conv/hopper/window.h"

#include <algorithm>

namespace jcc::hopper {
namespace {

// Parts that differ along this axis alone.
std::vector<Window::Part> PartsAlong(const Problem& p, int axis, bool shares, int piece) {
  const int window = WindowOf(p).at[axis], stride = Along(p.strides, 1).at[axis];
  const int dilation = Along(p.dilation, 1).at[axis], low = Along(p.pad_low, 0).at[axis];
  const bool backward = p.pass == Pass::kDgrad;
  const int step = backward ? 1 : stride;
  int index_step = 1;
  for (int inner = 1; inner < axis; ++inner) index_step *= WindowOf(p).at[inner];

  // A patch spans at most 256 pixels, so a long window is read in pieces, with a patch for each.
  constexpr int kLongReach = 224, kPieceReach = 128;
  const bool is_long =
      p.pass != Pass::kWgrad && (window - 1) * dilation / (backward ? stride : 1) > kLongReach;

  std::vector<Window::Part> parts(backward ? stride : DivUp(window, piece));
  for (int number = 0; Window::Part& part : parts) {
    part.origin.at[axis] = backward * number;
    const int first = backward ? 0 : number * piece, end = std::min(first + piece, window);
    for (int i = first; i < end; ++i) {
      // The taps are visited in the order of their offsets.
      const int tap = backward ? window - 1 - i : i;
      const int reach = backward ? number + low - tap * dilation : tap * dilation - low;
      if (backward && reach % stride) continue;
      const int offset = backward ? reach / stride : reach;
      auto patch = std::ranges::find_if(part.patches, [&](const Window::Patch& other) {
        const int distance = offset - other.offset.at[axis];
        return shares && distance % step == 0 && (!is_long || distance < kPieceReach);
      });
      if (patch == part.patches.end()) {
        patch = part.patches.emplace(patch);
        patch->offset.at[axis] = offset;
      }
      Point shift{};
      shift.at[axis] = (offset - patch->offset.at[axis]) / step;
      patch->taps.push_back({tap * index_step, shift});
      ++part.taps;
    }
    ++number;
  }
  return parts;
}

Point Sum(Point a, Point b) { return Place(a, {1, 1, 1, 1}, b); }

template <typename T>
std::vector<T> Cross(const std::vector<T>& inner, const std::vector<T>& outer);

Window::Tap Join(const Window::Tap& a, const Window::Tap& b) {
  return {a.index + b.index, Sum(a.shift, b.shift)};
}
Window::Patch Join(const Window::Patch& a, const Window::Patch& b) {
  return {Sum(a.offset, b.offset), Cross(a.taps, b.taps)};
}
Window::Part Join(const Window::Part& a, const Window::Part& b) {
  return {Sum(a.origin, b.origin), Cross(a.patches, b.patches), a.taps * b.taps};
}

template <typename T>
std::vector<T> Cross(const std::vector<T>& inner, const std::vector<T>& outer) {
  std::vector<T> all;
  for (const T& b : outer) {
    for (const T& a : inner) all.push_back(Join(a, b));
  }
  return all;
}

}  // namespace

Point Along(const Sizes& values, int otherwise) {
  Point point{otherwise, otherwise, otherwise, otherwise};
  std::ranges::reverse_copy(values, point.at + 1);
  return point;
}

Point SizeOf(const Sizes& shape) {
  Point size = Along({shape.begin() + 1, shape.end() - 1}, 1);
  size.at[0] = shape.front();
  return size;
}

Point WindowOf(const Problem& p) { return Along({p.w.begin() + 1, p.w.end() - 1}, 1); }

Window MakeWindow(const Problem& p, int halo_axes, Point piece) {
  Window window{PartsAlong(p, 1, halo_axes >= 1, piece.at[1]),
                {},
                Along(p.pass == Pass::kDgrad ? Sizes{} : p.strides, 1)};
  for (int axis = 2; axis < kAxes; ++axis) {
    window.parts = Cross(window.parts, PartsAlong(p, axis, halo_axes >= axis, piece.at[axis]));
  }
  for (const Window::Part& part : window.parts) {
    for (const Window::Patch& patch : part.patches) {
      for (int i = 0; i < kAxes; ++i) {
        window.halo.at[i] = std::max(window.halo.at[i], patch.taps.back().shift.at[i]);
      }
    }
  }
  return window;
}

std::vector<Window> MakeWindows(const Problem& p, Point piece) {
  std::vector<Window> windows;
  for (int halo_axes = p.rank(); halo_axes >= 0; --halo_axes) {
    Window window = MakeWindow(p, halo_axes, piece);
    if (halo_axes == 0 || window.halo.at[halo_axes] > 0) windows.push_back(std::move(window));
  }
  return windows;
}

}  // namespace jcc::hopper
