// The few GPU instructions that the kernels name themselves. The 16-bit types are handled as bits,
// so that no CUDA header is needed.
#pragma once

#define INLINE __attribute__((always_inline))

namespace jcc {

struct float16 {
  unsigned short bits;
};
struct bfloat16 {
  unsigned short bits;
};
using int8 = signed char;

// The element in the low or the high half of a word.
INLINE inline float Widen(bfloat16, unsigned word, bool high) {
  return __uint_as_float(high ? word & 0xffff0000u : word << 16);
}
INLINE inline float Widen(float16, unsigned word, bool high) {
  float value;
  asm("cvt.f32.f16 %0, %1;"
      : "=f"(value)
      : "h"(static_cast<unsigned short>(high ? word >> 16 : word)));
  return value;
}

// Two elements as a word, rounded to nearest even.
INLINE inline unsigned Narrow(bfloat16, float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
#else
  auto round = [](float value) INLINE {
    const unsigned bits = __float_as_uint(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  };
  return round(high) << 16 | round(low);
#endif
}
INLINE inline unsigned Narrow(float16, float low, float high) {
  unsigned word;
  asm("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
      : "=r"(word)
      : "f"(low), "f"(high));
  return word;
}

INLINE inline float Sigmoid(float z) { return __fdividef(1, 1 + __expf(-z)); }

// Divides as XLA does: within two units in the last place, and with no slow path.
INLINE inline float Divide(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

// Unlike fmaxf, it lets a NaN through.
INLINE inline float Maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
  float larger;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

// A whole warp must call this. Each lane gets the value of the one whose number differs in those
// bits.
INLINE inline float ShuffleXor(float value, int bits) { return __shfl_xor_sync(~0u, value, bits); }

// Hides where a value came from, so that the compiler can neither work it out again nor reason
// about it.
INLINE inline void Pin(float& value) { asm volatile("" : "+f"(value)); }
INLINE inline void Pin(unsigned& value) { asm volatile("" : "+r"(value)); }

// One store. The compiler sometimes splits a plain assignment into a store for each word.
template <int N>
INLINE inline void StoreWords(void* address, const unsigned (&w)[N]) {
  if constexpr (N == 1) {
    *static_cast<unsigned*>(address) = w[0];
  } else if constexpr (N == 2) {
    asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(address)),
                 "r"(w[0]), "r"(w[1]));
  } else {
    asm volatile(
        "st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
        "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3]));
  }
}

}  // namespace jcc
