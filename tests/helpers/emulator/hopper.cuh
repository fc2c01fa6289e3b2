// Stands in for the kernels' hopper.cuh, after the PTX manual. Copies and MMAs happen as late
// as they may, and a box is garbage until it lands.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "jit/kernels/tensor_cores.cuh"
#include "specialisation.h"

namespace jcc {

inline void Expect(bool condition) {
  if (!condition) __builtin_trap();
}

inline int Uniform(int value) { return value; }
inline unsigned CountBits(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned Ballot(bool condition) {
  const bool* lanes = Exchange(condition);
  unsigned bits = 0;
  for (unsigned i = 0; i < 32; ++i) bits |= unsigned{lanes[i]} << i;
  return bits;
}
inline float SumOfFour(float value) {
  const float* four = Exchange(value) + threadIdx.x % 32 / 4 * 4;
  return (four[0] + four[1]) + (four[2] + four[3]);
}
inline void FenceProxyAsync() {}
template <int>
void SetmaxnregInc() {}
template <int>
void SetmaxnregDec() {}

inline char* Byte(unsigned address) { return Chunk(address / 16 * 16) + address % 16; }

inline char* SwizzledByte(unsigned address, unsigned swizzle) {
  return Byte(address ^ (address / 128 % (swizzle / 16) * 16));
}

using Work = std::vector<std::function<void()>>;

inline void Do(Work& work) {
  for (const auto& step : work) step();
  work.clear();
}

struct SharedBarrier {
  int arrivals, missing, bytes;
  unsigned phase;
  Work loads;

  void Settle() {
    Expect(missing >= 0);
    if (missing == 0 && bytes == 0) missing = arrivals, ++phase;
  }
};
inline std::map<unsigned, SharedBarrier> shared_barriers;

inline void InitBarrier(unsigned barrier, int arrivals) {
  Expect(barrier % 8 == 0 && barrier + 8 <= sizeof(shared));
  shared_barriers[barrier] = {arrivals, arrivals};
}

inline void ArriveAndExpectTx(unsigned barrier, unsigned bytes) {
  SharedBarrier& b = shared_barriers.at(barrier);
  b.bytes += bytes;
  --b.missing;
  b.Settle();
}

inline void Arrive(unsigned barrier, bool condition = true) {
  if (condition) ArriveAndExpectTx(barrier, 0);
}

inline void Await(unsigned barrier, unsigned parity) {
  SharedBarrier& b = shared_barriers.at(barrier);
  for (int tries = 0; Do(b.loads), b.phase % 2 == parity; ++tries) {
    Expect(tries < 200'000);
    Yield();
  }
}

struct TensorMap {
  char* address;
  long long sizes[5], strides[5], box[5], steps[5], swizzle;

  // Calls `copy(in shared memory, in the tensor or null)` for each element.
  void Each(unsigned at, int first, const int (&rest)[4], auto copy) const {
    const long long row = box[0] * strides[0];
    Expect(at % (8 * swizzle) == 0 && (swizzle == 16 ? row % 16 == 0 : row == swizzle));
    const int corner[] = {first, rest[0], rest[1], rest[2], rest[3]};
    auto walk = [&](auto& self, int axis, char* element) -> void {
      if (axis < 0) return copy(SwizzledByte(at, swizzle), element), void(at += strides[0]);
      Expect(box[axis] <= 256 && steps[axis] <= 8 && (axis == 0 || strides[axis] % 16 == 0));
      for (long long i = corner[axis]; i < corner[axis] + box[axis]; i += steps[axis]) {
        self(self, axis - 1,
             element && i >= 0 && i < sizes[axis] ? element + i * strides[axis] : 0);
      }
    };
    walk(walk, 4, address);
  }
};

inline const TensorMap& Opaque(const TensorMap& map) { return map; }
inline void PrefetchTensorMap(const TensorMap&) {}

inline void TmaLoad(unsigned to, const TensorMap& map, unsigned barrier, int first,
                    const int (&rest)[4]) {
  const int width = map.strides[0];
  map.Each(to, first, rest, [&](char* byte, char*) { memset(byte, 0xff, width); });
  SharedBarrier& b = shared_barriers.at(barrier);
  b.loads.push_back([=, &b] {
    map.Each(to, first, rest, [&](char* byte, char* element) {
      element ? memcpy(byte, element, width) : memset(byte, 0, width);
      b.bytes -= width;
    });
    b.Settle();
  });
}

inline Work stores;

inline void TmaStore(unsigned from, const TensorMap& map, int first, const int (&rest)[4]) {
  for (int coordinate : rest) Expect(coordinate >= 0);
  stores.push_back([=] {
    map.Each(from, first, rest, [&](char* byte, char* element) {
      if (element) memcpy(element, byte, map.strides[0]);
    });
  });
}

inline void AwaitTmaStores() {
  Yield();
  Do(stores);
}

template <bool kTransposed>
void Stmatrix(unsigned row, const unsigned (&m)[4]) {
  const unsigned *rows = Exchange(row), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 8; ++i) {
    const unsigned k = 2 * t + i % 2;
    char* chunk = Chunk(rows[i / 2 * 8 + (kTransposed ? k : g)]);
    reinterpret_cast<unsigned short*>(chunk)[kTransposed ? g : k] = m[i / 2] >> i % 2 * 16;
  }
}

inline float LoadShared(unsigned address) { return *reinterpret_cast<float*>(Byte(address)); }
inline void LoadShared(unsigned address, unsigned& first, unsigned& second) {
  Expect(address % 8 == 0);
  first = Shared<unsigned>(address), second = Shared<unsigned>(address + 4);
}
inline unsigned LoadSharedByte(unsigned address) { return Shared<unsigned char>(address); }
inline void StoreShared(unsigned address, float value) {
  *reinterpret_cast<float*>(Byte(address)) = value;
}
inline void StoreShared(unsigned address, float first, float second) {
  Expect(address % 8 == 0);
  StoreShared(address, first), StoreShared(address + 4, second);
}

inline struct {
  Work open;
  std::deque<Work> batches;
} mmas_of[THREADS];

inline void WgmmaFence() {}
inline void WgmmaCommit() {
  auto& [open, batches] = mmas_of[threadIdx.x];
  batches.emplace_back().swap(open);
}
template <int kPending>
void WgmmaWait() {
  for (auto& own = mmas_of[threadIdx.x].batches; own.size() > kPending; own.pop_front()) {
    Do(own.front());
  }
  SyncWarp();
}

// Term k of a row of a, or of a column of b.
inline float ElementOf(unsigned long long descriptor, bool across, unsigned line, unsigned k) {
  auto field = [&](int bit) -> unsigned { return (descriptor >> bit & 0x3fff) << 4; };
  const unsigned swizzle = descriptor >> 62 ? 256 >> (descriptor >> 62) : 16;
  const unsigned width = sizeof(Element);
  const unsigned offset = across ? line * width / swizzle * field(16) + line * width % swizzle +
                                       k / 8 * field(32) + k % 8 * swizzle
                                 : line / 8 * field(32) + line % 8 * swizzle +
                                       k * width / swizzle * field(16) + k * width % swizzle;
  unsigned bits = 0;
  memcpy(&bits, SwizzledByte(field(0) + offset, swizzle), width);
  return __uint_as_float(bits << (32 - 8 * width));
}

// `a(h, k)` is term k of the thread's row h of two.
template <bool kTransB, int kHalfN>
void StartMma(float (&accumulators)[kHalfN], auto a, unsigned long long b) {
  static_assert(kHalfN % 4 == 0 && kHalfN <= 128);
  mmas_of[threadIdx.x].open.push_back([=, &accumulators] {
    for (int k = 0; k < 32 / sizeof(Element); ++k) {
      const float rows[] = {a(0, k), a(1, k)};
      for (int i = 0; i < kHalfN; i += i % 2 ? 3 : 1) {
        const float column = ElementOf(b, kTransB, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, k);
        accumulators[i] += rows[0] * column, accumulators[i + 2] += rows[1] * column;
      }
    }
  });
}

template <bool kTransA, bool kTransB, int kHalfN>
void Wgmma(float (&accumulators)[kHalfN], unsigned long long a, unsigned long long b) {
  static_assert(sizeof(Element) == 2 || !(kTransA || kTransB));
  const unsigned row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
  StartMma<kTransB>(
      accumulators, [=](int h, int k) { return ElementOf(a, kTransA, row + 8 * h, k); }, b);
}

template <int kHalfN>
void Wgmma(float (&accumulators)[kHalfN], const unsigned (&a)[4], unsigned long long b) {
  const Operands* lanes = Exchange(Operands{{a[0], a[1], a[2], a[3]}}) + threadIdx.x % 32 / 4 * 4;
  const Operands own[] = {lanes[0], lanes[1], lanes[2], lanes[3]};
  StartMma<false>(
      accumulators, [=](int h, int k) { return __uint_as_float(own[k % 4].a[h + k / 4 * 2]); }, b);
}

}  // namespace jcc
