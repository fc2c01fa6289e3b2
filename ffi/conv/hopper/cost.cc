#include "conv/hopper/cost.h"

#include <algorithm>
#include <cmath>

namespace jcc::hopper {
namespace {

// These rates are for one multiprocessor. They are fitted to about 1,900 timings on an H100, of the
// dense and transposed layers in benchmarks/data/workloads.json and more_dense.json.
constexpr double kSharedBytesPerCycle = 160, kL2BytesPerCycle = 90, kMemoryBytesPerCycle = 12.7;
constexpr double kCyclesPerRow = 1.6, kCyclesPerBox = 50;
constexpr double kCyclesPerByte = 0.002;  // What a load takes from the rest, even if it is in time.
constexpr double kL2Latency = 1300, kMemoryLatency = 2000;
constexpr double kPartialSumBytesPerCycle = 7.7;  // They are written, and read again.
constexpr double kPartTraffic = 3.5;  // The parts of a region's sums go twice, and in pieces.

double Square(double x) { return x * x; }

// A soft maximum of the limits within a multiprocessor, which overlap almost perfectly.
double Slowest(auto... cycles) {
  return std::sqrt(std::sqrt(std::sqrt((Square(Square(Square(cycles))) + ...))));
}

// Memory overlaps with the rest less well.
double WithMemory(double cycles, double bytes) {
  return std::sqrt(std::hypot(Square(cycles), Square(bytes / kMemoryBytesPerCycle)));
}

double MmaBytes(int n) { return (kM + n) * kKBytes; }

// A stage is not loaded while it is read.
double PipelineCycles(double latency, double bytes, int stages) {
  return (latency + bytes / kL2BytesPerCycle) / (stages - 1);
}

// How often a job's epilogue and store can come round.
double Finishing(const FpropDgrad& g, double multiplying) {
  const double stored = g.slices() * g.slice_bytes();
  double writing = 0.5 * g.warpgroups().accumulators * g.result_bytes + 75 * g.slices();
  double storing = 330 * g.slices() + stored / kL2BytesPerCycle;
  const double reads = g.rooms - 1 + 1.0 * g.masks / g.result_bytes;
  if (!g.tail_rows && !reads)
    return g.slice_stages == 1 ? writing + storing : std::max(writing, storing);
  // A warp's tail takes 16 channels of a slice, for long enough that both warpgroups are often at
  // it.
  if (g.tail_rows) writing += g.slices() * (500 + g.tiling.tile.volume() * (reads ? 12 : 8));
  storing += (reads > 0) * g.slices() * 1080 + reads * stored / kL2BytesPerCycle;
  return std::max({(writing + storing) / g.slice_stages, (multiplying + writing) / 1.84, storing});
}

double LoadedBytes(const Wgrad& g) {
  return g.patches * g.x_boxes() * g.x_box_bytes() + g.y_boxes() * g.y_box_bytes();
}

double TileCycles(const Wgrad& g) {
  const double mmas = g.consumers * g.mmas * g.tiling.tile.volume() / g.k();
  const double x_boxes = g.patches * g.x_boxes(), loaded = LoadedBytes(g);
  const double rows = x_boxes * g.tiling.patch.volume() + g.y_boxes() * g.tiling.tile.volume();
  return Slowest(mmas * g.n() / 2 + 70, (mmas * MmaBytes(g.n()) + loaded) / kSharedBytesPerCycle,
                 loaded / kL2BytesPerCycle,
                 rows * kCyclesPerRow + (x_boxes + g.y_boxes()) * kCyclesPerBox,
                 PipelineCycles(kL2Latency, loaded, g.stages));
}

// Its figures are fitted to about 700 timings of 50 layers on an H200.
double Tf32TileCycles(const Wgrad& g) {
  const int pixels = g.tiling.tile.volume();
  const double mmas = g.mmas * pixels / g.k(), fragments = g.mmas / g.span * g.fragments;
  const double loaded = LoadedBytes(g);
  const double read = g.consumers * (mmas * g.n() + fragments * kM) * kKBytes + 2 * g.y_box_bytes();
  const double multiplying = g.consumers * mmas * std::max(g.n() / 2, 14) + 110;
  // A consumer waits for its fragments, and at the end for its MMAs. Only another can fill the
  // gaps.
  const double consuming = mmas * g.n() / 2 + 22 * fragments + 310;
  // TMA is slower with rows that it does not swizzle.
  const double loading = loaded / 45 + 64 * (g.patches * g.x_boxes() + 1);
  const double transposing = 610 + 96 * DivUp(pixels, g.transposed_pixels());
  return Slowest(multiplying, consuming, loading, transposing, (read + loaded) / 113,
                 PipelineCycles(kL2Latency + transposing, loaded, g.stages));
}

}  // namespace

double Cycles(const FpropDgrad& g, Load load, int multiprocessors) {
  const double patches = load.patches * g.chunks(), taps = load.taps * g.chunks();
  const double mmas = taps * g.mmas() * g.row_bytes() / kKBytes;
  const double streamed = g.resident ? 0 : taps;
  const double loaded = patches * g.patch_bytes() + streamed * g.weight_bytes();
  const double stored = g.slices() * g.slice_bytes();
  const int weight_rows = g.mn_major_weights ? g.channels / g.weight_block() * g.chunk : g.channels;
  const double rows = patches * g.tiling.patch.volume() + streamed * weight_rows +
                      g.tiling.tile.volume() * g.channels / g.result_block();
  const double multiplying = mmas * g.n() / 2 + 24 * taps + 40;
  const double finishing = Finishing(g, multiplying);
  const double job =
      Slowest(multiplying, (mmas * MmaBytes(g.n()) + loaded + 2 * stored) / kSharedBytesPerCycle,
              (loaded + stored) / kL2BytesPerCycle, rows * kCyclesPerRow,
              patches * PipelineCycles(kMemoryLatency, g.patch_bytes(), g.patch_stages),
              streamed ? taps * PipelineCycles(kL2Latency, g.weight_bytes(), g.weight_stages) : 0,
              finishing) +
      kCyclesPerByte * loaded;
  // A last round that leaves multiprocessors idle runs at a higher clock.
  const double rounds =
      0.6 * DivUp(g.rounds(), multiprocessors) + 0.4 * g.rounds() / multiprocessors;
  const double starting = g.patch_bytes() / kL2BytesPerCycle;
  // Memory reaches its full speed only with many bytes on their way.
  const double parts = kPartTraffic * g.parts() * g.outputs * g.part_bytes;
  const double bytes = (load.bytes + parts) / multiprocessors *
                       (1 + 1650.0 / (g.patch_stages - 1) / g.patch_bytes());
  return starting + WithMemory(rounds * g.phases_together * job, bytes) + 2 * finishing;
}

int Splits(const Wgrad& g, int multiprocessors) {
  return std::clamp(multiprocessors / g.columns(), 1, g.tiling.counts.volume());
}

double Cycles(const Wgrad& g, double bytes, int multiprocessors) {
  const double loaded = LoadedBytes(g), tile = g.is_tf32() ? Tf32TileCycles(g) : TileCycles(g);
  const int splits = Splits(g, multiprocessors), blocks = g.columns() * splits;
  const double accumulators =
      16.0 * g.fours() * blocks / multiprocessors / kPartialSumBytesPerCycle;
  const double waves = DivUp(blocks, multiprocessors);
  const double cycles = waves * DivUp(g.tiling.counts.volume(), splits) * tile;
  // In TF32 the results are scattered, and singly where a thread has no neighbouring channels.
  const double storing =
      !g.is_tf32() ? 0 : (g.stores_vectors() ? 0.6 : 3.5) * accumulators / splits;
  return waves * (kMemoryLatency + loaded / kL2BytesPerCycle) +
         WithMemory(cycles, bytes / multiprocessors) +
         (g.is_direct ? accumulators / 3 : accumulators) + storing;
}

}  // namespace jcc::hopper
