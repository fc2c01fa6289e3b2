#include "conv/hopper/recipes.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "conv/families.h"
#include "conv/hopper/epilogue.h"
#include "conv/hopper/tma.h"
#include "runtime/engine.h"

namespace jcc::hopper {
namespace {

constexpr int64_t kLeastChannels = 16;
constexpr int64_t kMaxTaps = 1536, kMaxWgradTaps = 512;  // Their tables lie in constant memory.
// These keep every coordinate, job and weight within an int, and every stride within a tensor map.
constexpr int64_t kMaxReach = 1 << 20, kMaxPixels = 1 << 29, kMaxWeights = 1 << 28;
constexpr int64_t kMaxElements = int64_t{1} << 34;
constexpr int64_t kSmallResult = 1 << 20, kLongSum = 4096;
// With fewer, tiles that keep to one row would be too small for the tensor cores.
constexpr int64_t kLeastRowPixels = 256;

bool TakesTypes(const Problem& p) {
  if (p.dtype == DType::kF64 || p.exact) return false;
  if (p.pass == Pass::kWgrad) return p.outputs_last;
  // The tensor cores read 32-bit operands only K-major. To pass the weights through registers
  // instead costs more than to have them transposed.
  return p.dtype != DType::kF32 || !HasMnMajorWeights(p);
}

bool TakesShapes(const Problem& p) {
  for (const Sizes& shape : {p.x, p.y}) {
    const int64_t channels = shape.back();
    if (channels < kLeastChannels || channels * ByteWidth(p.dtype) % kTensorAlignment ||
        Elements(shape) > kMaxElements || Elements(shape) / channels > kMaxPixels) {
      return false;
    }
  }
  for (int i = 0; i < p.rank(); ++i) {
    const int64_t reach = std::max({p.pad_low[i], p.pad_high[i], p.w[i + 1] * p.dilation[i]});
    if (reach > kMaxReach) return false;
  }
  return p.groups() == 1 && CanMapStrides(p) && Elements(p.w) <= kMaxWeights &&
         p.taps() <= (p.pass == Pass::kWgrad ? kMaxWgradTaps : kMaxTaps);
}

// A layer of one tap that reads each pixel once is a plain GEMM, whose tiles may cross rows.
Problem Flattened(Problem p) {
  if (WindowOf(p).volume() > 1 || std::ranges::max(p.strides) > 1 ||
      p.positions() != Elements(p.x) / p.x.back())
    return p;
  const int64_t rows = EpilogueOf(p)->halves.tail.rows(), pixels = p.positions() / rows;
  if (rows > 1 && p.region.rows() > rows) return p;
  p.x = {rows, pixels, p.x.back()};
  p.y = {rows, pixels, p.y.back()};
  p.w = {p.w.front(), 1, p.w.back()};
  p.strides = p.dilation = {1};
  p.pad_low = p.pad_high = {0};
  return p;
}

// MMAs with few channels are bound by shared memory, and TMA is slow to move short pixels.
double Microseconds(const Problem& p) {
  const int width = ByteWidth(p.dtype);
  const double inputs = RoundUp(p.inputs(), 16), outputs = RoundUp(p.outputs(), 16);
  const double step = std::max(inputs * outputs / 4e8, (inputs + outputs) / 1.3e7) * width / 2;
  const bool has_short_pixels = std::min(p.inputs(), p.outputs()) * width < 64;
  const double time = WithMemoryAndLaunches(p, step * p.positions() * p.taps());
  // The pipeline takes a while to fill and drain, so simpler kernels can win a tiny layer.
  constexpr double kPipeline = 1.5;
  return kPipeline + time * (has_short_pixels ? 1.5 : 1);
}

std::optional<Support> SupportFor(const Problem& p) {
  const std::optional<Epilogue> epilogue = EpilogueOf(p);
  if (!TakesTypes(p) || !TakesShapes(p) || !epilogue) return std::nullopt;
  // On other GPUs cuDNN runs, on a copy of the kernel.
  const int64_t copy = RoundUp(Elements(p.w) * ByteWidth(p.dtype), kWorkspaceAlignment);
  // Where a pass does little but write, cuDNN's best engine can be a tenth faster.
  const bool mostly_writes = WindowOf(p).volume() == 1 && p.pass != Pass::kWgrad &&
                             epilogue->halves.tail.empty() &&
                             2 * p.bytes(p.result()) > p.bytes(kX) + p.bytes(kY);
  // Some of its engines split long sums among the multiprocessors that a small result leaves idle.
  const Sizes& result = p.shape(p.result());
  const bool would_split = p.pass != Pass::kWgrad && Elements(result) < kSmallResult &&
                           Elements(p.w) / result.back() >= kLongSum;
  const int64_t rows = epilogue->halves.tail.rows();
  return Support{
      .least_workspace = p.pass == Pass::kWgrad ? MostSplitBytes(p)
                                                : std::max(copy, RegionSumBytes(p, kSummedPixels)),
      .microseconds = Microseconds(p),
      .architecture = kArchitecture,
      .is_favourite = !mostly_writes && !would_split,
      .is_cramped = rows > 1 && Elements(result) / result.back() < rows * kLeastRowPixels,
      .takes_pieces = CanMapPieces(p) && !would_split,
      .takes_bits = true};
}

std::vector<jit::Recipe> Propose(const Problem& p, const Target& target) {
  return (p.pass == Pass::kWgrad ? ProposeWgrads : ProposeFpropDgrad)(Flattened(p),
                                                                      target.multiprocessors);
}

}  // namespace

const Family kFamily = {"hopper", "on an H100 or H200, most dense layers with 16 or more channels",
                        SupportFor, Propose};

}  // namespace jcc::hopper
