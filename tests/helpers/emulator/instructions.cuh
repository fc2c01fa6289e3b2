// Stands in for the kernels' instructions.cuh, and for as much of CUDA as they use.
#pragma once

#include <math.h>

#define INLINE
#define __global__
#define __constant__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

inline struct {
  unsigned x;
} blockIdx, threadIdx;

void Yield();  // To the block's other threads.
void __syncthreads();
bool __syncthreads_or(bool condition);
void SyncWarp();
void SyncWarpgroup();
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }

namespace jcc {

struct bfloat16 {
  unsigned short bits;
};
using int8 = signed char;

// Every lane's value, once the whole warp has given one.
template <typename T>
const T* Exchange(const T& value) {
  static T values[THREADS];
  SyncWarp();
  values[threadIdx.x] = value;
  SyncWarp();
  return values + threadIdx.x / 32 * 32;
}
inline float ShuffleXor(float value, int bits) { return Exchange(value)[threadIdx.x % 32 ^ bits]; }

inline float Widen(bfloat16, unsigned word, bool high) {
  return __uint_as_float((high ? word >> 16 : word) << 16);
}

inline unsigned Narrow(bfloat16, float low, float high) {
  if (low != low) low = NAN;
  if (high != high) high = NAN;
  auto round = [](unsigned bits) { return (bits + 0x7fff + (bits >> 16 & 1)) >> 16; };
  return round(__float_as_uint(high)) << 16 | round(__float_as_uint(low));
}

inline float Sigmoid(float z) { return 1 / (1 + expf(-z)); }

inline float Divide(float a, float b) { return a / b; }
inline float Maximum(float a, float b) { return a != a || b != b ? a + b : fmaxf(a, b); }
inline float rsqrtf(float a) { return 1 / sqrtf(a); }

inline void Pin(float&) {}
inline void Pin(unsigned&) {}

template <int N>
void StoreWords(void* address, const unsigned (&words)[N]) {
  if (reinterpret_cast<unsigned long>(address) % sizeof(words)) __builtin_trap();
  __builtin_memcpy(address, words, sizeof(words));
}

}  // namespace jcc
