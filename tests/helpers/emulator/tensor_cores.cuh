// Stands in for the kernels' tensor_cores.cuh. A copy lands as late as it may, on garbage.
#pragma once

#include <string.h>

#include "jit/kernels/instructions.cuh"

namespace jcc {

alignas(16) inline char shared[SHARED_BYTES];
inline const void* garbage = memset(shared, 0xff, sizeof(shared));
inline unsigned SharedMemory() { return 0; }

template <typename T>
T& Shared(unsigned address) {
  if (address % alignof(T) || address + sizeof(T) > sizeof(shared)) __builtin_trap();
  return *reinterpret_cast<T*>(shared + address);
}

inline char* Chunk(unsigned address) {
  if (address % 16 || address + 16 > sizeof(shared)) __builtin_trap();
  return shared + address;
}

inline struct Copies {
  struct {
    unsigned to, batch, bytes;
    const void* from;
  } ring[1024];
  unsigned started, landed, batches;
} copies[THREADS];

template <int kBytes = 16, bool kPrefetches = false>
void CpAsync(unsigned to, const void* from, bool valid) {
  if (reinterpret_cast<unsigned long>(from) % kBytes || to % kBytes) __builtin_trap();
  Copies& own = copies[threadIdx.x];
  own.ring[own.started++ % 1024] = {to, own.batches, kBytes, valid ? from : nullptr};
  memset(&Shared<char[kBytes]>(to), 0xff, kBytes);
}

inline void CpAsyncCommit() { ++copies[threadIdx.x].batches; }

template <int kPending>
void CpAsyncWait() {
  for (Copies& own = copies[threadIdx.x]; own.landed < own.started; ++own.landed) {
    const auto& copy = own.ring[own.landed % 1024];
    if (copy.batch + kPending >= own.batches) return;
    char* to = shared + copy.to;
    copy.from ? memcpy(to, copy.from, copy.bytes) : memset(to, 0, copy.bytes);
  }
}

template <bool kTransposed>
void Ldmatrix(unsigned (&m)[4], unsigned row) {
  const unsigned *rows = Exchange(row), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    auto at = [&](unsigned k) -> unsigned {
      const char* chunk = Chunk(rows[8 * i + (kTransposed ? k : g)]);
      return reinterpret_cast<const unsigned short*>(chunk)[kTransposed ? g : k];
    };
    m[i] = at(2 * t) | at(2 * t + 1) << 16;
  }
}

struct Operands {
  unsigned a[4], b[2];
};

inline void MmaSync(bfloat16, float (&c)[4], const unsigned (&a)[4], unsigned b0,
                             unsigned b1) {
  const Operands* lanes = Exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      c[i] += Widen({}, lanes[row % 8 * 4 + k % 8 / 2].a[row / 8 + k / 8 * 2], k % 2) *
              Widen({}, lanes[column * 4 + k % 8 / 2].b[k / 8], k % 2);
    }
  }
}

// In float32 rather than TF32, so that the tests can be as strict as for any float32 kernel.
inline void MmaSync(float, float (&c)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  const Operands* lanes = Exchange(Operands{{a[0], a[1], a[2], a[3]}, {b0, b1}});
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 8; ++k) {
      c[i] += __uint_as_float(lanes[row % 8 * 4 + k % 4].a[row / 8 + k / 4 * 2]) *
              __uint_as_float(lanes[column * 4 + k % 4].b[k / 4]);
    }
  }
}

inline unsigned AsOperand(auto, unsigned word) { return word; }

inline unsigned Interleave(unsigned first, unsigned second, bool high) {
  return high ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
}

}  // namespace jcc
