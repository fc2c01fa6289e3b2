// How a job's accumulators get their epilogue and leave. A warpgroup writes them to shared memory a
// slice at a time, and one thread has TMA store them. conv/hopper/epilogue.h defines the terms.
#pragma once

#include "conv/hopper/kernels/pipeline.cuh"
#include "conv/hopper/kernels/tail.cuh"
#include "specialisation.h"

namespace jcc::hopper {

using Accumulators = float[kSchedule.mmas()][kSchedule.n() / 2];

struct SliceMaps {
  PieceMaps<kSchedule.result_cut> result;
  const TensorMap& second;
  const TensorMap* whole[4];
  const TensorMap& operand_rest;  // The second piece of the operand that has two.
};

class Slices {
  static constexpr FpropDgrad g = kSchedule;
  static constexpr unsigned kStages = g.slice_stages, kSlices = g.slices();
  static constexpr unsigned kBlock = g.result_block(), kBoxes = g.slice() / kBlock;

 public:
  INLINE Slices(unsigned memory, unsigned barriers) : memory_(memory), barriers_(barriers) {}

  INLINE void Init() const {
    if (threadIdx.x < 3 * kStages) {
      InitBarrier(barriers_ + threadIdx.x * kBarrierBytes, threadIdx.x < kStages ? kWarps : 1);
    }
  }

  // One thread calls this, and drives TMA for the slices of all the block's jobs.
  INLINE void Serve(const SliceMaps& maps, unsigned blocks) const {
    const unsigned count = g.Jobs(blockIdx.x, blocks) * kSlices;
    auto each_box = [&](unsigned number, auto copy) {
      const Job job = g.JobOf(blockIdx.x, blocks, number / kSlices);
      const Point at =
          InMap(Place(job.corner, g.result_step, kPhases[job.phase].origin), g.result_step);
      const int channel = job.channel + number % kSlices * g.slice();
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) copy(i, channel + i * kBlock, at);
    };
#pragma unroll 1
    for (unsigned next = 0; next < count + kStages; ++next) {
      if (next >= kStages) {
        const unsigned number = next - kStages;
        Await(Written(number), number / kStages % 2);
        each_box(number, [&](int i, int c, Point p) {
          const unsigned box = Data(number) + i * g.box_room(g.result_bytes);
          maps.result.Store(box, c, p);
          if (Epilogue::kStoresSecond) TmaStore(box + kSecondRoom, maps.second, c, p.at);
        });
        AwaitTmaStores();
      }
      if (next >= count) continue;
      const unsigned ready = Ready(next);
      if constexpr (Epilogue::kWhole != 0) {
        constexpr int kPacked = BitsOf(Epilogue::kWhole & kBits);
        constexpr int kBytes =
            (BitsOf(Epilogue::kWhole) - g.masks) * g.result_bytes + g.masks - kPacked;
        ArriveAndExpectTx(ready,
                          (kBytes * g.slice() + kPacked * kBitRowBytes) * g.tiling.tile.volume());
        each_box(next, [&](int i, int c, Point p) {
          ForEachBit<Epilogue::kWhole>([&]<int j>() INLINE {
            constexpr unsigned kRoom = kRooms[j], kMap = BitsOf(Epilogue::kWhole % (1u << j));
            const unsigned box = i * g.box_room(sizeof(typename OperandType<j>::Type));
            constexpr int kCut = j == g.cut_operand ? g.operand_cut : 0;
            const PieceMaps<kCut> own{*maps.whole[kMap], maps.operand_rest};
            if constexpr (kBits >> j & 1) {
              if (i == 0)
                own.Load(Data(next) + kRoom, ready, c / kBitRowChannels * kBitRowBytes, p);
            } else {
              own.Load(Data(next) + kRoom + box, ready, c, p);
            }
          });
        });
      } else {
        Arrive(ready);
      }
    }
  }

  // A warpgroup calls this with the accumulators of the block's job number `count`.
  INLINE void Write(const Accumulators& accumulators, unsigned count, const Job& job,
                    const RegionTensors& tensors, Part* parts) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const unsigned number = count * kSlices + slice;
      const int channel = job.channel + slice * g.slice();
      OperandValues<kOwnChannels> small;
      if constexpr (kPreloads) Preload(small, tensors, RowStart(job, 0), channel);
      SliceTail tail(job, slice, tensors);
      Await(Ready(number), OwnNumber(number) / kStages % 2);
      // A warp's accumulators are written in fragments of 16 x 16.
#pragma unroll
      for (int r = 0; r < (g.pixels_are_m ? g.mmas() : 1); ++r) {
        constexpr int kFragments = (g.pixels_are_m ? g.slice() : g.n()) / 16;
#pragma unroll
        for (int j = 0; j < kFragments; ++j) {
          const float* fragment = g.pixels_are_m ? accumulators[r] + 8 * (slice * kFragments + j)
                                                 : accumulators[slice] + 8 * j;
          const unsigned m = kM * r + threadIdx.x / 32 % kWarps * 16, n = 16 * j;
          OperandValues<8> operands;
          ForEachBit<Head::kSmall>([&]<int k>() INLINE {
#pragma unroll
            for (int i = 0; i < 8; ++i) {
              const Cell at = CellOf(m, n, i);
              const int own = channel + at.channel();
              const long long row =
                  kByRow >> k & 1 ? RowStart(job, kSharesRow ? 0 : at.position()) : 0;
              operands.at[k].at[i] =
                  kPreloads ? small.at[k].at[g.pixels_are_m ? 4 * j + i / 4 * 2 + i % 2 : i / 2 % 2]
                            : Load<1>(tensors.operand<k>() + row + own, own < g.outputs).at[0];
            }
          });
          WriteFragment(Data(number), fragment, m, n, operands);
        }
      }
      if constexpr (g.tail_rows > 0) tail.Take(Data(number), parts);
      FenceProxyAsync();
      SyncWarp();
      Arrive(Written(number), IsFirstLane());
    }
  }

 private:
  // How many of the slice's channels a thread has accumulators of.
  static constexpr int kOwnChannels = g.pixels_are_m ? g.slice() / 4 : 2;
  // Whether all of a tile has one row of the head's operands. A 1x1 layer has its examples along
  // the width.
  static constexpr bool kSharesRow =
      (kByRow & Head::kSmall) == 0 ||
      (g.source_size.at[0] > 1 ? g.tiling.tile.at[0] == 1
                               : kRowPositions % g.tiling.tile.at[1] == 0);
  // Whether the head's small operands are loaded for a whole slice, or else for each fragment.
  static constexpr bool kPreloads =
      kSharesRow &&
      BitsOf(Head::kSmall) * kOwnChannels <= (g.warpgroups().spare_registers() > 56 ? 48 : 16);

  // The place of an accumulator, at row m and column n of an MMA. Channels count from the slice's
  // first.
  struct Cell {
    unsigned m, n;

    INLINE unsigned position() const { return g.pixels_are_m ? m : n; }
    INLINE unsigned channel() const { return g.pixels_are_m ? n : m; }
  };
  // The row and column of accumulator `i` in the 16 x 16 fragment at (m, n).
  INLINE static Cell CellOf(unsigned m, unsigned n, int i) {
    const unsigned lane = threadIdx.x % 32;
    return {m + i / 2 % 2 * 8 + lane / 4, n + i / 4 * 8 + lane % 4 * 2 + i % 2};
  }

  // The start of an operand's row for a pixel. A position beyond the result gets some row that
  // exists.
  INLINE static long long RowStart(const Job& job, unsigned position) {
    if constexpr (kOperandRows == 1) return 0;
    const unsigned pixel = g.PixelOf(position), images = g.tiling.tile.at[0];
    const unsigned along = job.corner.at[1] + pixel / images % g.tiling.tile.at[1];
    const unsigned row = job.corner.at[0] + pixel % images + along / unsigned{kRowPositions};
    return (row < kOperandRows ? row : 0) * kRowChannels;
  }

  INLINE unsigned Data(unsigned number) const {
    return memory_ + number % kStages * g.slice_room();
  }
  INLINE unsigned Written(unsigned number) const {
    return barriers_ + number % kStages * kBarrierBytes;
  }
  // A parity tells only neighbouring phases apart, and one warpgroup may get to its slices while
  // the other has several left. So each waits on barriers of its own, which count only its slices.
  INLINE static unsigned OwnNumber(unsigned number) {
    return number / kSlices / 2 * kSlices + number % kSlices;
  }
  INLINE unsigned Ready(unsigned number) const {
    const unsigned warpgroup = number / kSlices % 2;
    return barriers_ + ((1 + warpgroup) * kStages + OwnNumber(number) % kStages) * kBarrierBytes;
  }

  INLINE static void Preload(OperandValues<kOwnChannels>& small, const RegionTensors& tensors,
                             long long row, int first) {
    const int warp = threadIdx.x / 32 % kWarps, lane = threadIdx.x % 32;
    ForEachBit<Head::kSmall>([&]<int k>() INLINE {
#pragma unroll
      for (int i = 0; i < kOwnChannels; ++i) {
        const int channel = first + (g.pixels_are_m ? i / 2 * 8 + lane % 4 * 2 + i % 2
                                                    : warp * 16 + i * 8 + lane / 4);
        const auto* address = tensors.operand<k>() + (kByRow >> k & 1) * row + channel;
        small.at[k].at[i] = Load<1>(address, channel < g.outputs).at[0];
      }
    });
  }

  INLINE static unsigned Offset(Cell cell) {
    return g.InSlice(g.PixelOf(cell.position()), cell.channel());
  }

  template <typename T = Result>
  INLINE static void WriteFragment(unsigned data, const float* accumulators, unsigned m, unsigned n,
                                   OperandValues<8>& operands) {
    const unsigned lane = threadIdx.x % 32;
    Vector<8> input;
#pragma unroll
    for (int i = 0; i < 8; ++i) input.at[i] = accumulators[i];
    if constexpr (sizeof(T) == 2) {
      // Each lane names 8 channels of one pixel.
      const unsigned row = data + Offset({m + lane / 8 % 2 * 8 + (g.pixels_are_m ? lane % 8 : 0),
                                          n + lane / 16 * 8 + (g.pixels_are_m ? 0 : lane % 8)});
      Words<T, 8> words;
      ForEachBit<Head::kWhole>([&]<int k>() INLINE {
        constexpr unsigned kRoom = kRooms[k];
        Ldmatrix<!g.pixels_are_m>(words.at, row + kRoom);
        operands.at[k] = Unpack(words);
      });
      const Vector<8> values = Head::Run(input, operands).stored[0];
#pragma unroll
      for (int i = 0; i < 8; i += 2) words.at[i / 2] = Narrow(T{}, values.at[i], values.at[i + 1]);
      Stmatrix<!g.pixels_are_m>(row, words.at);
    } else {
      auto address = [&](int i) INLINE {
        return g.pixels_are_m ? data + Offset(CellOf(m, n, i & ~1)) + i % 2 * 4
                              : data + Offset(CellOf(m, n, i));
      };
      ForEachBit<Head::kWhole>([&]<int k>() INLINE {
        constexpr unsigned kRoom = kRooms[k];
#pragma unroll
        for (int i = 0; i < 8; ++i) operands.at[k].at[i] = LoadShared(address(i) + kRoom);
      });
      const Vector<8> values = Head::Run(input, operands).stored[0];
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        if constexpr (g.pixels_are_m) {
          StoreShared(address(i), values.at[i], values.at[i + 1]);
        } else {
          StoreShared(address(i), values.at[i]), StoreShared(address(i + 1), values.at[i + 1]);
        }
      }
    }
  }

  const unsigned memory_, barriers_;
};

}  // namespace jcc::hopper
