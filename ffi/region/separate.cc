#include "region/separate.h"

#include <algorithm>
#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "region/source.h"
#include "runtime/kernel_engines.h"

namespace jcc::region {
namespace {

constexpr int kThreads = 256, kMaxLanes = 32, kMaxVectorBytes = 16, kMaxBlocks = 1024;

struct Shape {
  int vector, loads, blocks;  // The last is for each multiprocessor.
  uint32_t lanes, columns;
};

Shape ShapeOf(const Separate& t) {
  const Region& r = t.region;
  const std::vector<int> whole = r.Reads(true);
  int64_t width = r.reads_input() || r.stores[0] ? ByteWidth(t.dtype) : 2;
  for (int operand : whole) width = std::max(width, ByteWidth(r.operands[operand].dtype));
  const int vector = std::gcd(t.channels(), kMaxVectorBytes / width);
  const uint32_t columns = CeilDiv(t.channels() / vector, kMaxLanes);
  // Many blocks with few loads each come nearest to the speed of memory, if registers allow them.
  const bool is_light = r.cost() < 16;
  const int tensors = whole.size() + r.reads_input(), loads = tensors > 2 - is_light ? 2 : 4;
  // What a thread keeps in registers throughout, and what it has on its way from memory.
  const int kept = vector * (r.Reads(false).size() + r.columns() + r.has_moments());
  const int registers = kept + 4 * loads * tensors;
  const int blocks = registers <= 40 && is_light   ? 4
                     : registers <= 56 && is_light ? 3
                     : registers <= 104            ? 2
                                                   : 1;
  return {vector, loads, blocks, static_cast<uint32_t>(CeilDiv(t.channels() / vector, columns)),
          columns};
}

// The number of splits that fills one wave of blocks, and leaves each block a few steps.
uint32_t Splits(const Separate& t, int64_t blocks) {
  const Shape s = ShapeOf(t);
  const int64_t steps = CeilDiv(t.positions(), 2 * s.loads * (kThreads / s.lanes));
  return std::clamp<int64_t>(blocks / (t.region.rows() * s.columns), 1, steps);
}

class FollowedEngine : public WrappedEngine {
 public:
  FollowedEngine(std::unique_ptr<Engine> inner, const std::shared_ptr<const Engine>& next)
      : WrappedEngine(std::move(inner)), next_(next) {}

  int64_t workspace_bytes() const override {
    return std::max(inner_->workspace_bytes(), next_->workspace_bytes());
  }
  bool is_fused() const override { return false; }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    inner_->Launch(stream, buffers);
    next_->Launch(stream, buffers);
  }

  void Save(Code& code) const override {
    inner_->Save(code);
    next_->Save(code);
  }

 private:
  const std::shared_ptr<const Engine> next_;
};

}  // namespace

int64_t Workspace(const Separate& t) {
  return t.region.rows() * Splits(t, kMaxBlocks) * PartBytes(t.region, t.shape);
}

jit::Recipe RecipeOf(const Separate& t, int multiprocessors, int64_t workspace_bytes) {
  const Shape s = ShapeOf(t);
  const int64_t split_bytes = t.region.rows() * PartBytes(t.region, t.shape);
  uint32_t splits = Splits(t, std::min(s.blocks * multiprocessors, kMaxBlocks));
  // A call that a release has stored brings the workspace that it needed then.
  if (split_bytes) splits = std::clamp<int64_t>(workspace_bytes / split_bytes, 1, splits);
  const int64_t parts = t.region.rows() * splits;
  const uint32_t finishes = parts == t.region.sum_rows;
  std::vector<jit::Argument> arguments = Arguments(t.region);
  arguments.insert(arguments.begin(), jit::Address{t.slot});
  arguments.insert(arguments.end(),
                   {t.positions(), static_cast<uint32_t>(t.channels()), s.lanes, splits, finishes});
  for (size_t i = 0; i < kMaxSumResults; ++i) arguments.push_back(jit::Address{kFirstSumSlot + i});
  jit::Recipe recipe{
      .name = "region/kernel",
      .family = "region",
      .main_file = "region/kernels/separate.cu",
      .specialisation = Concat(Specialisation(t.region, t.dtype, {}),
                               "namespace jcc::region {\nconstexpr int kThreads = ", kThreads,
                               ", kBlocks = ", s.blocks, ", kVector = ", s.vector,
                               ", kMaxLanes = ", kMaxLanes, ", kLoads = ", s.loads, ";\n}\n"),
      .architecture = {},
      .launches = {{"region_separate", {parts * s.columns, kThreads}, false, arguments}}};
  if (split_bytes && !finishes) AddTotal(recipe, t.region, t.shape, parts);
  return recipe;
}

Candidates FindEngine(const Separate& separate, const Policy& policy, const Code& stored,
                      Device& device) {
  const jit::Recipe recipe = RecipeOf(separate, device.multiprocessors, policy.workspace_bytes);
  const SharedKernel kernel(recipe, recipe.launches.front().function, stored, device);
  auto image = std::async(std::launch::deferred, [&] { return kernel.module.image(); });
  return LoadKernels(policy, {{recipe, std::move(image)}}, device);
}

Candidates FollowedBy(Candidates first, const Separate& separate, const Policy& policy,
                      const Code& stored, Device& device) {
  if (first.engines.empty() || separate.region.empty()) return first;
  Candidates next = FindEngine(separate, policy, stored, device);
  if (next.engines.empty()) return next;
  const std::shared_ptr<const Engine> shared = std::move(next.engines.front());
  return Wrap<FollowedEngine>(std::move(first), shared);
}

}  // namespace jcc::region
