// The forward pass and the input gradient.
#include "conv/direct/kernels/tile.cuh"
#include "region/kernels/output.cuh"

namespace jcc::direct {

constexpr bool kDgrad = kS.dgrad;
constexpr int kTaps = kS.taps(), kPositions = kS.positions();
constexpr Index kSourcePixel = kGroups * kSourceChannels, kResultPixel = kGroups * kColumnChannels;

// A phase of the result. Along each axis, it has the first tap that reaches it, and where that tap
// reads for the first position.
struct Phase {
  int remainder[3] = {}, first_tap[3] = {}, shift[3];

  INLINE explicit Phase(unsigned number) {
    ForEachAxis([&]<typename A>(A) INLINE {
      constexpr Axis a = A::axis;
      shift[A::i] = -a.low;
      if constexpr (kDgrad) {
        const int reach = a.low + (remainder[A::i] = TakeDigit<kS.phases(A::i)>(number));
        int tap = 0;
        while (tap < a.window && (reach - tap * a.dilation) % a.stride) ++tap;
        first_tap[A::i] = tap;
        shift[A::i] = (reach - tap * a.dilation) / a.stride;
      }
    });
  }
};

// Where a position's first tap reads, or any other place in the source.
struct Point {
  int at[3];
  Index offset = 0;
};

template <typename A>
constexpr int kSourceSize = kDgrad ? A::axis.out : A::axis.size;

INLINE inline Point Corner(unsigned position, const Phase& phase) {
  Point point;
  Index pitch = kSourcePixel;
  ForEachAxis([&]<typename A>(A) INLINE {
    constexpr int kStep = kDgrad ? 1 : A::axis.stride;
    point.at[A::i] = TakeDigit<kS.side(A::i)>(position) * kStep + phase.shift[A::i];
    point.offset += point.at[A::i] * pitch;
    pitch *= kSourceSize<A>;
  });
  point.offset += static_cast<Index>(position) * pitch;
  return point;
}

struct Tap {
  Point move;
  int number = 0;  // In the window.
  bool exists;

  INLINE Tap(unsigned count, const Phase& phase) {
    exists = kTaps % kKLanes == 0 || count < kTaps;
    Index pitch = kSourcePixel;
    int taps = 1;
    ForEachAxis([&]<typename A>(A) INLINE {
      constexpr Axis a = A::axis;
      constexpr int kStep = kDgrad ? a.tap_step() : 1;
      constexpr bool kIsAlwaysThere = !kDgrad || (kStep == a.stride && a.window % kStep == 0);
      const int j = TakeDigit<kS.taps(A::i)>(count), tap = phase.first_tap[A::i] + j * kStep;
      exists &= kIsAlwaysThere || tap < a.window;
      move.at[A::i] = j * (kDgrad ? -kStep * a.dilation / a.stride : a.dilation);
      move.offset += move.at[A::i] * pitch;
      number += tap * taps;
      pitch *= kSourceSize<A>;
      taps *= a.window;
    });
  }

  INLINE bool Meets(const Point& corner) const {
    bool inside = exists;
    ForEachAxis([&]<typename A>(A) INLINE {
      constexpr Axis a = A::axis;
      constexpr bool kMayMiss = a.overhangs() || (kDgrad && (a.window > 1 || a.size > a.out));
      const unsigned at = corner.at[A::i] + move.at[A::i];
      if (kMayMiss) inside &= at < kSourceSize<A>;
    });
    return inside;
  }
};

// Loads a tap's weights for the source's channels from `channel` on.
INLINE inline void LoadWeights(const Element* weights, const Place& place, int tap, int channel,
                               bool valid, Vector<kAccess> (&loaded)[kDepth][kAccesses]) {
  auto address = [&](int term, int j) INLINE {
    const int column = place.column + j;
    return weights + (kDgrad ? WeightOffset(tap, column, place.group * kSourceChannels + term)
                             : WeightOffset(tap, term, place.group * kColumnChannels + column));
  };
  if constexpr (kS.weights_lie_across()) {
#pragma unroll
    for (int n = 0; n < kDepth * kAccesses; ++n) {
      const int d = n / kAccesses, j = n % kAccesses * kAccess;
      loaded[d][j / kAccess] = Load<kAccess>(address(channel + d, j), valid && place.HasColumn(j));
    }
  } else {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      const auto elements = Load<kDepth>(address(channel, j), valid && place.HasColumn(j));
#pragma unroll
      for (int d = 0; d < kDepth; ++d) loaded[d][j / kAccess].at[j % kAccess] = elements.at[d];
    }
  }
}

// The offset of a position's first channel, or -1 if the position lies beyond the result.
INLINE inline Index ResultOffset(unsigned position, const Phase& phase) {
  bool exists = position < kPositions;
  Index offset = 0, pitch = kResultPixel;
  if (!kDgrad) return exists ? static_cast<Index>(position) * pitch : -1;
  ForEachAxis([&]<typename A>(A) INLINE {
    constexpr Axis a = A::axis;
    const int at = TakeDigit<kS.side(A::i)>(position) * a.stride + phase.remainder[A::i];
    exists &= a.size % a.stride == 0 || at < a.size;
    offset += at * pitch;
    pitch *= a.size;
  });
  return exists ? offset + static_cast<Index>(position) * pitch : -1;
}

extern "C" __global__ void __launch_bounds__(kThreads)
    direct_fprop_dgrad(const Element* __restrict__ source, const Element* __restrict__ weights,
                       Result* __restrict__ result, JCC_REGION_PARAMETERS, unsigned /*splits*/) {
  constexpr int kTapSteps = DivUp(kTaps, kKLanes), kSteps = DivUp(kVectors, kChannelLanes);
  constexpr int kUnrolledTaps = kSteps < kUnrolled ? kUnrolled / kSteps : 1;
  const Place place;
  const Phase phase(place.phase);
  source += place.group * kSourceChannels;
  Point corners[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const int position = place.first_row + i * kRowLanes;
    corners[i] = Corner(position < kPositions ? position : 0, phase);
  }

  Accumulators accumulators = {};
#pragma unroll kUnrolledTaps
  for (int tap_step = 0; tap_step < kTapSteps; ++tap_step) {
    const Tap tap(tap_step * kKLanes + place.k_lane, phase);
    // A branch would keep the next taps' loads from starting early.
    if (kUnrolledTaps == 1 && !tap.exists) continue;
#pragma unroll kUnrolled
    for (int step = 0; step < kSteps; ++step) {
      const int vector = step * kChannelLanes + place.channel_lane, channel = vector * kDepth;
      const bool has_channel = kVectors % kChannelLanes == 0 || vector < kVectors;
      Vector<kAccess> factors[kDepth][kAccesses];
      LoadWeights(weights, place, tap.number, channel, has_channel && tap.exists, factors);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const auto elements = Load<kDepth>(source + corners[i].offset + (tap.move.offset + channel),
                                           has_channel && tap.Meets(corners[i]));
#pragma unroll
        for (int n = 0; n < kDepth * kAccesses; ++n) {
          const int d = n / kAccesses, j = n % kAccesses;
          MultiplyAdd(accumulators[i][j], Vector<1>{elements.at[d]}, factors[d][j]);
        }
      }
    }
  }

  AddUp(place, accumulators, [&](int line, int column, const Vector<kAccess>& sum) INLINE {
    const Index offset = ResultOffset(place.first_row + line * kRowLanes, phase);
    if (offset < 0) return;
    const Output output =
        Output{result, JCC_REGION_TENSORS}.From(place.group * kColumnChannels + column);
    Store(output.result + offset, output.Value(output.result + offset, sum));
  });
}

}  // namespace jcc::direct
