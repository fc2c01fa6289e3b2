#include "jit/kernel.h"

#include <algorithm>

#include "base/arithmetic.h"
#include "base/error.h"

namespace jcc::jit {
namespace {

constexpr size_t kMaxArguments = 24;

union Value {
  void* address;
  CUtensorMap map;
  uint32_t narrow;
  int64_t wide;
};

struct Evaluate {
  std::span<void* const> tensors;
  void* workspace;
  uint32_t splits;
  Value& value;

  void operator()(Address a) const { value.address = tensors[a.slot]; }
  void operator()(const TensorMap& m) const {
    value.map = cuda::MakeTensorMap(m.layout, static_cast<char*>(tensors[m.slot]) + m.offset);
  }
  void operator()(const PieceMap& m) const {
    (*this)(tensors[m.second_slot] ? m.apart : m.in_whole);
  }
  void operator()(Workspace) const { value.address = workspace; }
  void operator()(Splits s) const { value.narrow = splits * s.times; }
  void operator()(uint32_t number) const { value.narrow = number; }
  void operator()(int64_t number) const { value.wide = number; }
};

}  // namespace

Kernel::Kernel(Recipe recipe, const std::string& image, int multiprocessors,
               int64_t workspace_limit)
    : recipe_(std::move(recipe)), module_(image), splits_(recipe_.steps) {
  for (const jit::Launch& launch : recipe_.launches) {
    Require(launch.arguments.size() <= kMaxArguments, "a kernel has too many arguments");
    functions_.push_back(module_.Function(launch.function, launch.grid.shared_bytes));
  }
  const cuda::Grid& grid = recipe_.launches.front().grid;
  if (recipe_.loops) {
    // All splits get the same number of steps.
    int resident;
    JCC_CUDA(OccupancyMaxActiveBlocks, &resident, functions_.front(), grid.threads,
             grid.shared_bytes);
    int64_t most = std::max<int64_t>(resident * multiprocessors / grid.blocks, 1);
    if (recipe_.split_bytes > 0) most = std::min(most, workspace_limit / recipe_.split_bytes);
    splits_ = CeilDiv(recipe_.steps, CeilDiv(recipe_.steps, std::max<int64_t>(most, 1)));
  }
  if (workspace_bytes() > workspace_limit) throw Failure("needs more workspace");
  if (splits_ * grid.blocks > INT32_MAX) throw Failure("needs too many blocks");
}

void Kernel::Launch(CUstream stream, std::span<void* const> tensors, void* workspace) const {
  Value values[kMaxArguments];
  void* pointers[kMaxArguments];
  for (size_t i = 0; i < functions_.size(); ++i) {
    const auto& [function, grid, is_split, arguments] = recipe_.launches[i];
    for (size_t j = 0; j < arguments.size(); ++j) {
      std::visit(Evaluate{tensors, workspace, static_cast<uint32_t>(splits_), values[j]},
                 arguments[j]);
      pointers[j] = &values[j];
    }
    JCC_CUDA(LaunchKernel, functions_[i], grid.blocks * (is_split ? splits_ : 1), 1, 1,
             grid.threads, 1, 1, grid.shared_bytes, stream, pointers, nullptr);
  }
}

}  // namespace jcc::jit
