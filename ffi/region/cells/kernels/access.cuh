// How a region's operands get into a cell, and its stores and sums out of it.
#pragma once

#include "region/cells/kernels/cell.cuh"
#include "region/kernels/sums.cuh"

namespace jcc::region::cells {

struct Tensors {
  const void* operands[kMaxOperands];
  Result* results[2];

  template <int j>
  INLINE const typename OperandType<j>::Type* operand() const {
    return static_cast<const typename OperandType<j>::Type*>(operands[j]);
  }
};

// A cell with the operands that differ by position, still packed, and on their way from memory.
class Fetched : public Cell {
 public:
  INLINE Fetched() {}
  INLINE Fetched(const Tensors& tensors, const Cell& cell) : Cell(cell) {
    ForEachBit<kWhole | kPooled | kLagged | kFolded>([&]<int j>() INLINE {
      constexpr bool kIsWhole = kWhole >> j & 1, kIsFolded = kFolded >> j & 1;
      constexpr int kLoads = kIsWhole ? kTaps : kLagged >> j & 1 ? kLags : 1;
#pragma unroll
      for (int i = 0; i < kLoads * s.chunks; ++i) {
        const int number = i / s.chunks, chunk = i % s.chunks;
        const auto offset = kIsWhole    ? Offset(Tap(number).at, g.whole(), chunk)
                            : kIsFolded ? Offset(BetweenHalos(), g.padded(), chunk)
                                        : Offset(Window(number).at, g.pooled(), chunk);
        const auto packed = Fetch<s.vector>(tensors.operand<j>() + offset, true);
#pragma unroll
        for (unsigned w = 0; w < sizeof(packed) / 4; ++w)
          words_[j][number][chunk][w] = packed.at[w];
      }
    });
  }

 protected:
  template <int j>
  INLINE void UnpackInto(float (&own)[kOwn], int number) const {
#pragma unroll
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      Words<typename OperandType<j>::Type, s.vector> packed;
#pragma unroll
      for (unsigned w = 0; w < sizeof(packed) / 4; ++w) packed.at[w] = words_[j][number][chunk][w];
      const Vector<s.vector> values = Unpack(packed);
#pragma unroll
      for (int i = 0; i < s.vector; ++i) own[chunk * s.vector + i] = values.at[i];
    }
  }

  // Whether the byte of operand j for the thread's channel i is `value`.
  template <int j>
  INLINE bool IsByte(int number, int i, unsigned value) const {
    const int byte = i % s.vector, shift = byte % 4 * 8;
    return ((words_[j][number][i / s.vector][byte / 4] ^ value << shift) & 0xffu << shift) == 0;
  }

 private:
  // What no operand uses costs no registers.
  unsigned words_[kMaxOperands][kTaps < kLags ? kLags : kTaps][s.chunks][s.vector];
};

// What a thread keeps from one cell to the next.
struct Kept {
  Tile<1, kOwn> small[kMaxOperands];
  ThreadSums<s.vector> sums[s.chunks];
};

// The methods that a printed region calls.
class Access : public Fetched {
 public:
  INLINE Access(const Fetched& cell, const Tensors& tensors, Kept& kept)
      : Fetched(cell), tensors_(tensors), kept_(kept) {}

  template <int j>
  INLINE Tile<1, kOwn> Small() const {
    return kept_.small[j];
  }

  template <int j>
  INLINE Tile<kTaps, kOwn> Whole() const {
    Tile<kTaps, kOwn> value;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) UnpackInto<j>(value.at[tap], tap);
    return value;
  }

  template <int j>
  INLINE Tile<1, kOwn> Pooled() const {
    Tile<1, kOwn> value;
    UnpackInto<j>(value.at[0], 0);
    return value;
  }

  template <int j>
  INLINE Tile<kTaps, kOwn> Spread() const {
    Tile<kTaps, kOwn> value = {};
#pragma unroll
    for (int lag = 0; lag < kLags; ++lag) {
      float given[kOwn];
      UnpackInto<j>(given, lag);
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        const int number = g.NumberInWindow(Unravel(tap, g.taps()), Unravel(lag, g.lags()));
        const unsigned winner = Window(lag).is_inside ? number : 0xff;
#pragma unroll
        for (int i = 0; i < kOwn; ++i) {
          if (number >= 0 && IsByte<j - 1>(lag, i, winner)) value.at[tap][i] += given[i];
        }
      }
    }
    return value;
  }

  template <int j>
  INLINE Tile<1, kOwn> Folded() const {
    Tile<1, kOwn> value = Pooled<j>();
    ForEachCopy([&](Point copy) INLINE {
#pragma unroll
      for (int chunk = 0; chunk < s.chunks; ++chunk) {
        const auto term =
            Load<s.vector>(tensors_.operand<j>() + Offset(copy, g.padded(), chunk), true);
#pragma unroll
        for (int i = 0; i < s.vector; ++i) value.at[0][chunk * s.vector + i] += term.at[i];
      }
    });
    return value;
  }

  // These three round the value as they store it.
  template <int k, int T, int N>
  INLINE void StoreWhole(Tile<T, N>& value) const {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      if (Tap(tap).is_inside) StoreAt<k>(value, tap, Tap(tap).at, g.whole());
    }
    Round(value);
  }
  template <int k, int N>
  INLINE void StorePooled(Tile<1, N>& value) const {
    StoreAt<k>(value, 0, Window().at, g.pooled());
    Round(value);
  }
  template <int k, int N>
  INLINE void StorePadded(Tile<1, N>& value) const {
    StoreAt<k>(value, 0, BetweenHalos(), g.padded());
    ForEachCopy([&](Point copy) INLINE { StoreAt<k>(value, 0, copy, g.padded()); });
    Round(value);
  }

  template <int k, int N>
  INLINE void StoreWinners(const Tile<1, N>& value) const {
#pragma unroll
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      Words<int8, s.vector> packed = {};
#pragma unroll
      for (int i = 0; i < s.vector; ++i) {
        // So small a whole number lies in the low bits of its sum with 2^23.
        const unsigned number = __float_as_uint(value(0, chunk * s.vector + i) + 0x1p23f) & 0xff;
        packed.at[i / 4] |= number << i % 4 * 8;
      }
      if (!exists() || !HasChunk(chunk)) continue;
      int8* to =
          reinterpret_cast<int8*>(tensors_.results[k]) + Offset(Window().at, g.pooled(), chunk);
      if constexpr (s.vector == 1) *to = packed.at[0];
      if constexpr (s.vector == 2) *reinterpret_cast<unsigned short*>(to) = packed.at[0];
      if constexpr (s.vector > 2) StoreWords(to, packed.at);
    }
  }

  template <int k, int N>
  INLINE void StoreBits(const Tile<kTaps, N>& mask) const {
    static_assert(s.vector == 8);
#pragma unroll
    for (int j = 0; j < kTaps * s.chunks; ++j) {
      const int tap = j / s.chunks, chunk = j % s.chunks;
      unsigned bits = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) bits |= mask(tap, chunk * 8 + i) != 0 ? 1u << i : 0;
      if (exists() && HasChunk(chunk) && Tap(tap).is_inside)
        reinterpret_cast<int8*>(tensors_.results[k])[Offset(Tap(tap).at, g.whole(), chunk) / 8] =
            bits;
    }
  }

  // Adds the terms to sum j, which runs over the taps or else over the windows.
  template <int j, bool kOverTaps, int T, int N>
  INLINE void Add(const Tile<T, N>& terms, bool is_first) const {
#pragma unroll
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      ThreadSums<s.vector>& sums = kept_.sums[chunk];
#pragma unroll
      for (int tap = 0; tap < (kOverTaps ? kTaps : 1); ++tap) {
        const bool counts = exists() && (!kOverTaps || Tap(tap).is_inside);
#pragma unroll
        for (int i = 0; i < s.vector; ++i) {
          const float term = terms(tap, chunk * s.vector + i);
          if (IsMoments(j) && is_first && tap == 0) sums.at[i].template CentreOne<j>(term);
          if (counts) sums.at[i].template AddOne<j>(term);
        }
        if (kMoments >> j == 1) sums.count += counts;  // All moments have as many terms.
      }
    }
  }

 private:
  template <int k, int T, int N>
  INLINE void StoreAt(const Tile<T, N>& value, int tap, Point p, Point sizes) const {
#pragma unroll
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      Vector<s.vector> own;
#pragma unroll
      for (int i = 0; i < s.vector; ++i) own.at[i] = value(tap, chunk * s.vector + i);
      if (exists() && HasChunk(chunk)) Store(tensors_.results[k] + Offset(p, sizes, chunk), own);
    }
  }

  template <int T, int N>
  INLINE static void Round(Tile<T, N>& value) {
#pragma unroll
    for (int tap = 0; tap < T; ++tap) {
      Vector<N> own;
#pragma unroll
      for (int i = 0; i < N; ++i) own.at[i] = value.at[tap][i];
      own = Rounded<Result>(own);
#pragma unroll
      for (int i = 0; i < N; ++i) value.at[tap][i] = own.at[i];
    }
  }

  const Tensors& tensors_;
  Kept& kept_;
};

}  // namespace jcc::region::cells
