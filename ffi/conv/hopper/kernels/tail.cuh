// Runs a region's tail on a slice, between its writing and its store. The slice is read back with
// two channels to a thread, whichever way the MMAs lay, and a warp takes 16 channels of every
// pixel.
#pragma once

#include "conv/hopper/kernels/pipeline.cuh"
#include "region/kernels/output.cuh"
#include "specialisation.h"

namespace jcc::hopper {

class SliceTail {
  static constexpr FpropDgrad g = kSchedule;
  static constexpr unsigned kPixels = g.tiling.tile.volume(), kStrips = g.slice() / 16;
  static constexpr int kUnrolled = kTailCost > 64 ? 1 : kTailCost > 2 ? 2 : 4;
  // The distance from a thread's first channel to its second. ldmatrix deals 16-bit ones out eight
  // apart, and 32-bit ones are loaded in pairs.
  static constexpr unsigned kApart = sizeof(Result) == 2 ? 8 : 1;

 public:
  // Where the slices are narrow, the warps take turns.
  INLINE SliceTail(const Job& job, int slice, const RegionTensors& tensors)
      : job_(job),
        strip_((threadIdx.x / 32 - slice * kStrips) % kWarps),
        channel_(job.channel + slice * g.slice() + OwnChannel()) {
    ForEachBit<Tail::kSmall>([&]<int j>() INLINE {
      const unsigned row = kByRow >> j & 1 ? job.part / g.parts_in_a_row() : 0;
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const unsigned channel = channel_ + kApart * h;
        small_.at[j].at[h] =
            Load<1>(tensors.operand<j>() + row * g.outputs + channel, channel < g.outputs).at[0];
      }
    });
  }

  // A warpgroup calls this once each of its warps has written its share of `data`.
  template <typename T = Result>
  INLINE void Take(unsigned data, Part* parts) {
    g.pixels_are_m ? SyncWarpgroup() : SyncWarp();
    if (strip_ >= kStrips) return;
    const unsigned lane = threadIdx.x % 32;
    if constexpr (kMoments != 0) {
      const Values<8> first = Run<T>(data, 0, 0);
      sums_[0].Centre(first, 0), sums_[1].Centre(first, 2);
      SyncWarp();
    }
    const Point start = Place(job_.corner, g.result_step, kPhases[job_.phase].origin);
    const bool is_whole = !g.is_ragged() || g.HasPixel(start, kPixels - 1);
    unsigned count = 0;
    auto take = [&](unsigned pixel, unsigned inside) INLINE {
      const Values<8> values = Run<T>(data, pixel);
      if constexpr (Tail::kStoresFirst) Write<T>(data, pixel, values.stored[0]);
      if constexpr (Tail::kStoresSecond) Write<T>(data + kSecondRoom, pixel, values.stored[1]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const bool counts = inside == ~0u || inside >> lane % 4 * 2 >> (i / 4 * 8 + i % 2) & 1;
        sums_[i / 2 % 2].Add(values, i, counts);
      }
    };
    if (is_whole) {
      count = kPixels / 16 * 16;
#pragma unroll kUnrolled
      for (unsigned pixel = 0; pixel < kPixels / 16 * 16; pixel += 16) take(pixel, ~0u);
    }
#pragma unroll 1
    for (unsigned pixel = count; pixel < kPixels; pixel += 16) {
      const unsigned inside =
          Ballot(lane < 16 && pixel + lane < kPixels && g.HasPixel(start, pixel + lane));
      take(pixel, inside & 0xffff);
      count += CountBits(inside);
    }
    if constexpr (kSums > 0) StoreParts(parts + 1ull * job_.part * g.outputs, count);
  }

 private:
  // The first of the thread's two channels, counted within the slice.
  INLINE unsigned OwnChannel() const {
    return 16 * strip_ + threadIdx.x % 32 / 4 * (kApart > 1 ? 1 : 2);
  }

  // Of 16 pixels, the thread's value `i` is of channel `i / 2 % 2` of its two, and of this pixel.
  // With a `step` of 0, all are of the first pixel instead.
  INLINE static unsigned PixelOf(unsigned pixel, int i, unsigned step = 1) {
    return pixel + step * (i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2);
  }
  INLINE unsigned MatrixRow(unsigned pixel, unsigned step = 1) const {
    const unsigned lane = threadIdx.x % 32;
    return g.InSlice(pixel + step * (lane / 16 * 8 + lane % 8), 16 * strip_ + lane / 8 % 2 * 8);
  }

  template <typename T>
  INLINE Values<8> Run(unsigned data, unsigned pixel, unsigned step = 1) const {
    OperandValues<8> operands;
    ForEachBit<Tail::kSmall>([&]<int j>() INLINE {
#pragma unroll
      for (int i = 0; i < 8; ++i) operands.at[j].at[i] = small_.at[j].at[i / 2 % 2];
    });
    ForEachBit<Tail::kWhole>([&]<int j>() INLINE {
      constexpr unsigned kRoom = kRooms[j];
      if constexpr (kBits >> j & 1) {
        operands.at[j] = ReadBits(data + kRoom, pixel, step);
      } else {
        operands.at[j] = Read<typename OperandType<j>::Type>(data + kRoom, pixel, step);
      }
    });
    return Tail::Run(Read<T>(data, pixel, step), operands);
  }

  INLINE Vector<8> ReadBits(unsigned data, unsigned pixel, unsigned step) const {
    const unsigned words = data + channel_ % kBitRowChannels / 32 * 4;
    Vector<8> mask;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const int i = j / 2 * 4 + j % 2;
      const unsigned word =
          __float_as_uint(LoadShared(words + PixelOf(pixel, i, step) * kBitRowBytes));
      mask.at[i] = (word & 1u << channel_ % 32) != 0;
      mask.at[i + 2] = (word & 1u << (channel_ % 32 + kApart)) != 0;
    }
    return mask;
  }

  template <typename T>
  INLINE Vector<8> Read(unsigned data, unsigned pixel, unsigned step) const {
    if constexpr (sizeof(T) == 1) {
      Vector<8> mask;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const unsigned channel = OwnChannel() + i / 2 % 2 * kApart;
        mask.at[i] = LoadSharedByte(data + g.InSlice(PixelOf(pixel, i, step), channel, 1)) != 0;
      }
      return mask;
    } else {
      Words<T, 8> words;
      if constexpr (sizeof(T) == 2) {
        Ldmatrix<true>(words.at, data + MatrixRow(pixel, step));
      } else {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int i = j / 2 * 4 + j % 2;
          LoadShared(data + g.InSlice(PixelOf(pixel, i, step), OwnChannel()), words.at[i],
                     words.at[i + 2]);
        }
      }
      return Unpack(words);
    }
  }

  template <typename T>
  INLINE void Write(unsigned data, unsigned pixel, const Vector<8>& values) const {
    if constexpr (sizeof(T) == 2) {
      Words<T, 8> words;
#pragma unroll
      for (int i = 0; i < 8; i += 2) words.at[i / 2] = Narrow(T{}, values.at[i], values.at[i + 1]);
      Stmatrix<true>(data + MatrixRow(pixel), words.at);
    } else {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = j / 2 * 4 + j % 2;
        StoreShared(data + g.InSlice(PixelOf(pixel, i), OwnChannel()), values.at[i],
                    values.at[i + 2]);
      }
    }
  }

  INLINE void StoreParts(Part* parts, unsigned count) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      ForEachBit<kEachSum>([&]<int j>() INLINE {
        sums_[h].first[j] = SumOfFour(sums_[h].first[j]);
        if constexpr (IsMoments(j)) sums_[h].second[j] = SumOfFour(sums_[h].second[j]);
      });
      if (threadIdx.x % 4 == 0 && channel_ + kApart * h < g.outputs)
        parts[channel_ + kApart * h] = sums_[h].Close(count);
    }
  }

  const Job& job_;
  const unsigned strip_, channel_;
  OperandValues<2> small_;
  RunningSums sums_[2];
};

}  // namespace jcc::hopper
