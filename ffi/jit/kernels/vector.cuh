// Adjacent channels: floats in registers, and aligned accesses of up to 16 bytes in memory.
#pragma once

#include "jit/kernels/instructions.cuh"

namespace jcc {

INLINE inline bool IsFinite(float value) { return fabsf(value) <= 0x1.fffffep127f; }

template <int N>
struct Vector {
  float at[N];
};

// N elements as they lie in memory. Fewer than four bytes are the low ones of their word.
template <typename T, int N>
struct alignas(sizeof(T) * N < 4    ? 4
               : sizeof(T) * N > 16 ? 16
                                    : sizeof(T) * N) Words {
  unsigned at[(sizeof(T) * N + 3) / 4];
};

// Reads `address` if `valid`, and otherwise returns zeros.
template <int N, typename T>
INLINE inline Words<T, N> Fetch(const T* address, bool valid) {
  Words<T, N> words{};
  if constexpr (sizeof(T) * N == 1) {
    if (valid) words.at[0] = *reinterpret_cast<const unsigned char*>(address);
  } else if constexpr (sizeof(T) * N == 2) {
    if (valid) words.at[0] = *reinterpret_cast<const unsigned short*>(address);
  } else {
    if (valid) words = *reinterpret_cast<const Words<T, N>*>(address);
  }
  return words;
}

template <typename T, int N>
INLINE inline Vector<N> Unpack(const Words<T, N>& words) {
  Vector<N> vector;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == 4) {
      vector.at[i] = __uint_as_float(words.at[i]);
    } else if constexpr (sizeof(T) == 1) {
      vector.at[i] = (words.at[i / 4] & 0xffu << i % 4 * 8) != 0;
    } else {
      vector.at[i] = Widen(T{}, words.at[i / 2], i % 2);
    }
  }
  return vector;
}

template <int N>
INLINE inline void Pin(Vector<N>& vector) {
#pragma unroll
  for (int i = 0; i < N; ++i) Pin(vector.at[i]);
}

template <int N, typename T>
INLINE inline Vector<N> Load(const T* address, bool valid) {
  return Unpack(Fetch<N>(address, valid));
}

template <int N, typename T>
INLINE inline void Store(T* address, const Vector<N>& vector) {
  if constexpr (sizeof(T) * N == 2) {
    address->bits = Narrow(T{}, vector.at[0], 0);
  } else if constexpr (sizeof(T) * N > 16) {
#pragma unroll
    for (int start = 0; start < N; start += N / 2) {
      Vector<N / 2> half;
#pragma unroll
      for (int i = 0; i < N / 2; ++i) half.at[i] = vector.at[start + i];
      Store(address + start, half);
    }
  } else {
    Words<T, N> words;
#pragma unroll
    for (unsigned i = 0; i < sizeof(words) / 4; ++i) {
      if constexpr (sizeof(T) == 4) {
        words.at[i] = __float_as_uint(vector.at[i]);
      } else {
        words.at[i] = Narrow(T{}, vector.at[2 * i], vector.at[2 * i + 1]);
      }
    }
    StoreWords(address, words.at);
  }
}

// Rounds the values as a store of type T would.
template <typename T, int N>
INLINE inline Vector<N> Rounded(Vector<N> vector) {
  if constexpr (sizeof(T) == 2) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      const unsigned word = Narrow(T{}, vector.at[i], vector.at[(i + 1) % N]);
      vector.at[i] = Widen(T{}, word, false);
      if (N > 1) vector.at[(i + 1) % N] = Widen(T{}, word, true);
    }
  }
  return vector;
}

// `source` may be a single channel that all of the others share.
template <int N, int M>
INLINE inline void MultiplyAdd(Vector<N>& sum, const Vector<M>& source, const Vector<N>& factor) {
#pragma unroll
  for (int i = 0; i < N; ++i) sum.at[i] = fmaf(source.at[i % M], factor.at[i], sum.at[i]);
}

}  // namespace jcc
