// How a job's accumulators get their epilogue and leave. A warpgroup writes them to shared memory a
// slice at a time, over the residual if there is one, and one thread has TMA store them.
#pragma once

#include "conv/hopper/kernels/pipeline.cuh"
#include "conv/hopper/kernels/reduction.cuh"
#include "specialisation.h"

namespace jcc::hopper {

using Accumulators = float[kSchedule.mmas()][kSchedule.n() / 2];

struct SliceMaps {
  const TensorMap &result, &residual, &input, &output;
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

  // By one thread, for all of the block's jobs.
  INLINE void Serve(const SliceMaps& maps, unsigned blocks) const {
    const unsigned count = g.Jobs(blockIdx.x, blocks) * kSlices;
    auto each_box = [&](unsigned number, auto copy) {
      const Job job = g.JobOf(blockIdx.x, blocks, number / kSlices);
      const Point at =
          InMap(Place(job.corner, g.result_step, kPhases[job.phase].origin), g.result_step);
      const int channel = job.channel + number % kSlices * g.slice();
#pragma unroll
      for (int i = 0; i < kBoxes; ++i) {
        copy(Data(number) + i * g.box_room(), channel + i * kBlock, at);
      }
    };
#pragma unroll 1
    for (unsigned next = 0; next < count + kStages; ++next) {
      if (next >= kStages) {
        const unsigned number = next - kStages;
        Await(Written(number), number / kStages % 2);
        each_box(number,
                 [&](unsigned box, int c, Point p) { TmaStore(box, maps.result, c, p.at); });
        AwaitTmaStores();
      }
      if (next >= count) continue;
      const unsigned ready = Ready(next);
      if constexpr (kHasResidual || g.reduction_reads) {
        ArriveAndExpectTx(ready, (kHasResidual + g.reduction_reads) * g.slice_bytes());
        each_box(next, [&](unsigned box, int c, Point p) {
          if (kHasResidual) TmaLoad(box, maps.residual, ready, c, p.at);
          if (kTakesGradientSums) TmaLoad(box + g.tensor_room(), maps.input, ready, c, p.at);
          if (kReadsOutput) TmaLoad(box + 2 * g.tensor_room(), maps.output, ready, c, p.at);
        });
      } else {
        Arrive(ready);
      }
    }
  }

  // By a warpgroup, for job `i` of the block.
  INLINE void Write(const Accumulators& accumulators, unsigned count, const Job& job,
                    const Bias* bias, const ReductionTensors& reduced) const {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const unsigned number = count * kSlices + slice;
      const int channel = job.channel + slice * g.slice();
      float shifts[kShifts];
      if constexpr (kSharesBias) LoadShifts(shifts, bias + BiasRow(job, 0), channel);
      SliceReduction reduction(job, slice, reduced.coefficients);
      Await(Ready(number), OwnNumber(number) / kStages % 2);
      // A square is a 16 x 16 fragment of a warp's accumulators.
#pragma unroll
      for (int r = 0; r < (g.pixels_are_m ? g.mmas() : 1); ++r) {
        constexpr int kSquares = (g.pixels_are_m ? g.slice() : g.n()) / 16;
#pragma unroll
        for (int j = 0; j < kSquares; ++j) {
          const float* square = g.pixels_are_m ? accumulators[r] + 8 * (slice * kSquares + j)
                                               : accumulators[slice] + 8 * j;
          const unsigned m = kM * r + threadIdx.x / 32 % kWarps * 16, n = 16 * j;
          WriteSquare(Data(number), square, m, n, [&](int i) INLINE {
            if (kSharesBias) return shifts[g.pixels_are_m ? 4 * j + i / 4 * 2 + i % 2 : i / 2 % 2];
            const Cell at = CellOf(m, n, i);
            const int own = channel + at.channel();
            return Load<1>(bias + BiasRow(job, at.position()) + own, own < g.outputs).at[0];
          });
        }
      }
      if constexpr (kReduces) reduction.Take(Data(number), reduced.parts);
      FenceProxyAsync();
      SyncLanes();
      Arrive(Written(number), IsFirstLane());
    }
  }

 private:
  // One for each of the slice's channels that a thread has accumulators of.
  static constexpr int kShifts = g.pixels_are_m ? g.slice() / 4 : 2;
  // Whether all of a tile has one row of the bias. A 1x1 layer has its examples along the width.
  static constexpr bool kSharesBias =
      kBiasRows == 1 || (g.source_size.at[0] > 1 ? g.tiling.tile.at[0] == 1
                                                 : kPositionsPerBiasRow % g.tiling.tile.at[1] == 0);

  // In an MMA's row m and column n. Channels count from the slice's first.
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

  // The start of the bias row for a pixel. A position beyond the result gets some row that exists.
  INLINE static long long BiasRow(const Job& job, unsigned position) {
    if constexpr (kBiasRows == 1) return 0;
    const unsigned pixel = g.PixelOf(position), images = g.tiling.tile.at[0];
    const unsigned along = job.corner.at[1] + pixel / images % g.tiling.tile.at[1];
    const unsigned row = job.corner.at[0] + pixel % images + along / unsigned{kPositionsPerBiasRow};
    return (row < kBiasRows ? row : 0) * kBiasChannels;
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

  INLINE static void LoadShifts(float (&shifts)[kShifts], const Bias* bias, int first) {
    if constexpr (kHasBias) {
      const int warp = threadIdx.x / 32 % kWarps, lane = threadIdx.x % 32;
#pragma unroll
      for (int i = 0; i < kShifts; ++i) {
        const int channel = first + (g.pixels_are_m ? i / 2 * 8 + lane % 4 * 2 + i % 2
                                                    : warp * 16 + i * 8 + lane / 4);
        shifts[i] = Load<1>(bias + channel, channel < g.outputs).at[0];
      }
    }
  }

  INLINE static unsigned Offset(Cell cell) {
    return g.InSlice(g.PixelOf(cell.position()), cell.channel());
  }

  template <typename T = Result>
  INLINE static void WriteSquare(unsigned data, const float* accumulators, unsigned m, unsigned n,
                                 auto shift) {
    const unsigned lane = threadIdx.x % 32;
    auto finish = [&](int i, float residual) {
      return Finished(accumulators[i], kHasBias ? shift(i) : 0, residual);
    };
    if constexpr (sizeof(T) == 2) {
      // Each lane names 8 channels of one pixel.
      const unsigned row = data + Offset({m + lane / 8 % 2 * 8 + (g.pixels_are_m ? lane % 8 : 0),
                                          n + lane / 16 * 8 + (g.pixels_are_m ? 0 : lane % 8)});
      Words<T, 8> words{};
      if constexpr (kHasResidual) Ldmatrix<!g.pixels_are_m>(words.at, row);
      const Vector<8> residual = Unpack(words);
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        words.at[i / 2] = Narrow(T{}, finish(i, residual.at[i]), finish(i + 1, residual.at[i + 1]));
      }
      Stmatrix<!g.pixels_are_m>(row, words.at);
    } else {
#pragma unroll
      for (int i = 0; i < 8; i += 2) {
        const unsigned first = data + Offset(CellOf(m, n, i));
        const unsigned second = g.pixels_are_m ? first + 4 : data + Offset(CellOf(m, n, i + 1));
        const float a = finish(i, kHasResidual ? LoadShared(first) : 0);
        const float b = finish(i + 1, kHasResidual ? LoadShared(second) : 0);
        if constexpr (g.pixels_are_m) {
          StoreShared(first, a, b);
        } else {
          StoreShared(first, a), StoreShared(second, b);
        }
      }
    }
  }

  const unsigned memory_, barriers_;
};

}  // namespace jcc::hopper
