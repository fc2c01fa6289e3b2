// One thread's part of a cell: where it lies, and the operations that mix its elements.
#pragma once

#include "jit/kernels/vector.cuh"
#include "specialisation.h"  // Written by region/cells/recipes.cc.

namespace jcc::region::cells {

constexpr Schedule s = kSchedule;
constexpr Geometry g = s.geometry;
constexpr int kLags = Volume(g.lags());

// A position that may lie outside its tensor. If so, `at` is the nearest that lies inside, which is
// safe to read.
struct Clamped {
  Point at;
  bool is_inside;
};

class Cell {
 public:
  INLINE Cell() {}
  // Beyond the end of its row, a cell reads what the last one does and leaves no result.
  INLINE Cell(unsigned row, unsigned number, unsigned channel)
      : exists_(number < s.cells_in_a_row && threadIdx.x < s.slots() * s.lanes), channel_(channel) {
    const unsigned index = row * s.cells_in_a_row + (exists_ ? number : s.cells_in_a_row - 1);
    example_ = index / Volume(g.cells());
    corner_ = Unravel(index, g.cells());
  }

  INLINE bool exists() const { return exists_; }
  INLINE bool HasChunk(int chunk) const {
    return g.channels % s.width() == 0 || Channel(chunk) < g.channels;
  }
  INLINE unsigned Channel(int chunk) const { return channel_ + chunk * s.lanes * s.vector; }
  INLINE unsigned SafeChannel(int chunk) const { return HasChunk(chunk) ? Channel(chunk) : 0; }

  // The offset of a chunk at that position, in a tensor with those sizes.
  INLINE unsigned long long Offset(Point p, Point sizes, int chunk) const {
    return 1ull * Ravel(example_, p, sizes) * g.channels + SafeChannel(chunk);
  }

  INLINE Clamped Tap(int tap) const {
    return Clamp([&]<int i>() INLINE {
      constexpr Axis a = g.axes[i];
      const int own = Unravel(tap, g.taps()).at[i];
      return Within(a.Position(corner_.at[i], own), a.size, a.MayOverhang(own));
    });
  }

  // With a lag, it is an earlier window, which reaches into this cell.
  INLINE Clamped Window(int lag = 0) const {
    return Clamp([&]<int i>() INLINE {
      constexpr Axis a = g.axes[i];
      const int own = Unravel(lag, g.lags()).at[i];
      return Within(corner_.at[i] - own, a.pooled, own > 0 || a.cells > a.pooled);
    });
  }

  INLINE Point BetweenHalos() const {
    return {corner_.at[0] + g.axes[0].before.length, corner_.at[1] + g.axes[1].before.length,
            corner_.at[2] + g.axes[2].before.length};
  }

  // Calls `visit` with each position in a halo that is a copy of this cell.
  INLINE void ForEachCopy(auto visit) const {
    constexpr Axis a = g.axes[0], b = g.axes[1], c = g.axes[2];
    const auto [z, y, x] = corner_.at;
    if (a.Places(z) + b.Places(y) + c.Places(x) == kAxes) return;
#pragma unroll 1
    for (int i = 0; i < a.Places(z); ++i) {
#pragma unroll 1
      for (int j = 0; j < b.Places(y); ++j) {
#pragma unroll 1
        for (int k = i + j == 0; k < c.Places(x); ++k)
          visit(Point{a.Place(z, i), b.Place(y, j), c.Place(x, k)});
      }
    }
  }

  template <int T, int N>
  INLINE Tile<T, 1> ChannelSum(const Tile<T, N>& terms) const {
    return OverChannels(terms, 0, [](float a, float b) INLINE { return a + b; });
  }
  template <int T, int N>
  INLINE Tile<T, 1> ChannelMax(const Tile<T, N>& terms) const {
    return OverChannels(terms, Lowest(), [](float a, float b) INLINE { return Maximum(a, b); });
  }
  template <int T, int N>
  INLINE Tile<1, N> WindowSum(const Tile<T, N>& terms) const {
    Tile<1, N> total;
#pragma unroll
    for (int i = 0; i < kTaps * N; ++i) {
      const float term = Tap(i / N).is_inside ? terms(i / N, i % N) : 0;
      total.at[0][i % N] = i < N ? term : total.at[0][i % N] + term;
    }
    return total;
  }
  template <int T, int N>
  INLINE Tile<1, N> WindowMax(const Tile<T, N>& terms) const {
    // A tap outside the tensor has read another of its window's, which changes no maximum.
    Tile<1, N> largest;
#pragma unroll
    for (int i = 0; i < kTaps * N; ++i) {
      const float term = terms(i / N, i % N);
      largest.at[0][i % N] = i < N ? term : Maximum(largest.at[0][i % N], term);
    }
    return largest;
  }

  // As in XLA's select-and-scatter, the leader stays for as long as it is at least the next tap.
  template <int T, int N>
  INLINE Tile<1, N> WindowWinner(const Tile<T, N>& terms) const {
    Tile<1, N> leader, winner = {};
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
#pragma unroll
      for (int i = 0; i < N; ++i) {
        const float value = Tap(tap).is_inside ? terms(tap, i) : Lowest();
        if (tap == 0 || !(leader.at[0][i] >= value)) leader.at[0][i] = value, winner.at[0][i] = tap;
      }
    }
    return winner;
  }

  template <int T, int N>
  INLINE Tile<kTaps, N> Repeat(const Tile<T, N>& value) const {
    Tile<kTaps, N> repeated;
#pragma unroll
    for (int i = 0; i < kTaps * N; ++i) repeated.at[i / N][i % N] = value(i / N, i % N);
    return repeated;
  }

 private:
  struct Coordinate {
    int at;
    bool is_inside;
  };
  // The flag is a constant once the loops are unrolled, and then spares the test.
  INLINE static Coordinate Within(int at, int size, bool may_be_outside) {
    if (!may_be_outside) return {at, true};
    return {at < 0 ? 0 : at < size ? at : size - 1, at >= 0 && at < size};
  }
  INLINE static Clamped Clamp(auto along) {
    const Coordinate z = along.template operator()<0>(), y = along.template operator()<1>(),
                     x = along.template operator()<2>();
    return {{z.at, y.at, x.at}, z.is_inside && y.is_inside && x.is_inside};
  }

  INLINE static float Lowest() { return __uint_as_float(0xff800000); }

  // Reduces over a cell's channels. The whole block must call it. All of a cell's lanes get the
  // same bits.
  template <int T, int N>
  INLINE Tile<T, 1> OverChannels(const Tile<T, N>& terms, float identity, auto combine) const {
    static_assert(s.columns() == 1 && (s.lanes & (s.lanes - 1)) == 0);
    Tile<T, 1> total;
#pragma unroll
    for (int tap = 0; tap < T; ++tap) {
      float& own = total.at[tap][0];
#pragma unroll
      for (int chunk = 0; chunk < s.chunks; ++chunk) {
        float part = terms(tap, chunk * s.vector);
#pragma unroll
        for (int i = 1; i < s.vector; ++i) part = combine(part, terms(tap, chunk * s.vector + i));
        part = HasChunk(chunk) ? part : identity;
        own = chunk == 0 ? part : combine(own, part);
      }
#pragma unroll
      for (int bit = 1; bit < s.lanes && bit < 32; bit *= 2)
        own = combine(own, ShuffleXor(own, bit));
    }
    if constexpr (s.lanes > 32) {
      __shared__ Tile<T, 1> of_warps[kThreads / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = total;
      __syncthreads();
      const Tile<T, 1>* parts = of_warps + threadIdx.x / s.lanes * (s.lanes / 32);
      total = parts[0];
#pragma unroll
      for (int i = T; i < s.lanes / 32 * T; ++i)
        total.at[i % T][0] = combine(total.at[i % T][0], parts[i / T].at[i % T][0]);
    }
    return total;
  }

  bool exists_;
  unsigned channel_, example_;
  Point corner_;
};

}  // namespace jcc::region::cells
