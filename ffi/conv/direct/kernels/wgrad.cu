// The weight gradient. Without splits it writes the result itself, and so needs no second kernel.
#include "conv/direct/kernels/tile.cuh"
#include "conv/tiling/kernels/split_k.cuh"

namespace jcc::direct {

constexpr int kAllRows = kS.all_rows(), kPositions = kS.positions();
constexpr Index kSourcePixel = kGroups * kSourceChannels, kColumnPixel = kGroups * kColumnChannels;

// A place in x, or the way from one to another.
struct Point {
  int at[3];
  Index offset = 0;
};

// The step from a window's corner to the row's tap and channel.
INLINE inline Point Move(unsigned row) {
  Point move;
  move.offset = TakeDigit<kVectors>(row) * kDepth;
  Index pitch = kSourcePixel;
  ForEachAxis([&]<typename A>(A) INLINE {
    constexpr Axis a = A::axis;
    move.at[A::i] = TakeDigit<a.window>(row) * a.dilation;
    move.offset += move.at[A::i] * pitch;
    pitch *= a.size;
  });
  return move;
}

INLINE inline Point Corner(unsigned position) {
  Point corner;
  Index pitch = kSourcePixel;
  ForEachAxis([&]<typename A>(A) INLINE {
    constexpr Axis a = A::axis;
    corner.at[A::i] = TakeDigit<a.out>(position) * a.stride - a.low;
    corner.offset += corner.at[A::i] * pitch;
    pitch *= a.size;
  });
  corner.offset += static_cast<Index>(position) * pitch;
  return corner;
}

INLINE inline bool IsInside(const Point& corner, const Point& move) {
  bool inside = true;
  ForEachAxis([&]<typename A>(A) INLINE {
    constexpr Axis a = A::axis;
    const unsigned at = corner.at[A::i] + move.at[A::i];
    if constexpr (a.overhangs()) inside &= at < a.size;
  });
  return inside;
}

template <typename T>
INLINE inline void Write(T* weights, const Place& place, const Accumulators& accumulators) {
  AddUp(place, accumulators, [&](int line, int column, const Vector<kAccess>& sum) INLINE {
    const int row = place.first_row + line / kDepth * kRowLanes;
    if (row >= kAllRows) return;
    const int tap = row / kVectors, input = row % kVectors * kDepth + line % kDepth;
    const int output = place.group * kColumnChannels + column;
    if constexpr (kS.outputs_last) {
      Store(weights + WeightOffset(tap, input, output), sum);
    } else {
#pragma unroll
      for (int j = 0; j < kAccess; ++j) {
        Store(weights + WeightOffset(tap, input, output + j), Vector<1>{sum.at[j]});
      }
    }
  });
}

extern "C" __global__ void __launch_bounds__(kThreads)
    direct_wgrad(const Element* __restrict__ x, const Element* __restrict__ y,
                 void* __restrict__ result, unsigned splits) {
  const Place place;
  x += place.group * kSourceChannels;
  y += place.group * kColumnChannels + place.column;
  Point moves[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int row = place.first_row + i * kRowLanes;
    moves[i] = Move(row < kAllRows ? row : 0);
  }

  Accumulators accumulators = {};
  constexpr unsigned kRun = kUnrolled * kKLanes;
#pragma unroll 1
  for (unsigned first = place.split * kRun; first < kPositions; first += splits * kRun) {
#pragma unroll
    for (int step = 0; step < kUnrolled; ++step) {
      const unsigned position = first + step * kKLanes + place.k_lane;
      const bool exists = kPositions % kRun == 0 || position < kPositions;
      const Point corner = Corner(exists ? position : 0);
      Vector<kAccess> factors[kAccesses];
#pragma unroll
      for (int j = 0; j < kColumns; j += kAccess) {
        factors[j / kAccess] = Load<kAccess>(y + static_cast<Index>(position) * kColumnPixel + j,
                                             exists && place.HasColumn(j));
      }
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto elements = Load<kDepth>(x + (corner.offset + moves[i].offset),
                                           exists && IsInside(corner, moves[i]));
#pragma unroll
        for (int n = 0; n < kDepth * kAccesses; ++n) {
          const int d = n / kAccesses, j = n % kAccesses;
          MultiplyAdd(accumulators[i * kDepth + d][j], Vector<1>{elements.at[d]}, factors[j]);
        }
      }
    }
  }

  if constexpr (kS.splits == 1) {
    Write(static_cast<Result*>(result), place, accumulators);
  } else {
    Write(static_cast<float*>(result) + place.split * kWeights, place, accumulators);
  }
}

}  // namespace jcc::direct
