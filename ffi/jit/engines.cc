#include "jit/engines.h"

#include <algorithm>
#include <atomic>

#include "arithmetic.h"
#include "cuda/module.h"
#include "error.h"

namespace jcc::jit {
namespace {

// A loaded specialisation, with its launch sizes.
class Kernel {
 public:
  Kernel(const Request& request, const Recipe& recipe, const std::string& image,
         const Device& device)
      : problem_(request.problem), recipe_(recipe), module_(image) {
    int64_t splits = recipe.steps;
    if (recipe.loops) {
      // As many blocks as the GPU holds at once, all with the same number of steps.
      int resident;
      JCC_CUDA(OccupancyMaxActiveBlocks, &resident, main_, recipe.threads, recipe.shared_bytes);
      int64_t most = std::max<int64_t>(resident * device.multiprocessors / recipe.columns, 1);
      if (recipe.parts > 0) most = std::min(most, request.policy.workspace_bytes / SplitBytes());
      if (most == 0) throw Failure("needs more workspace");
      splits = CeilDiv(recipe.steps, CeilDiv(recipe.steps, most));
    }
    if (splits * recipe.columns > INT32_MAX) throw Failure("needs too many blocks");
    splits_ = splits;
  }

  std::string name() const { return recipe_.name; }
  int64_t workspace_bytes() const { return splits_ * SplitBytes(); }

  void Save(Code& code) const { code[recipe_.name] = module_.image(); }

  bool IsAligned(const Buffers& buffers) const { return buffers.AreAligned(recipe_.alignment); }

  void Launch(CUstream stream, const Buffers& buffers) const {
    if (!IsAligned(buffers)) {
      throw Failure(Concat("a buffer is not aligned to ", recipe_.alignment, " bytes"));
    }
    const auto [x, w, y, bias, residual] = buffers.tensors;
    const cuda::Grid grid{splits_ * recipe_.columns, recipe_.threads, recipe_.shared_bytes};
    if (problem_.pass != Pass::kWgrad) {
      const auto [source, result] =
          problem_.pass == Pass::kFprop ? std::pair(x, y) : std::pair(y, x);
      return cuda::Launch(main_, grid, stream, source, w, result, bias, residual, splits_);
    }
    cuda::Launch(main_, grid, stream, x, y, buffers.workspace, splits_);
    cuda::Launch(sum_, {CeilDiv(Elements(problem_.w), SumColumns(problem_)), kSumThreads}, stream,
                 buffers.workspace, w, splits_ * recipe_.parts);
  }

 private:
  int64_t SplitBytes() const { return recipe_.parts * Elements(problem_.w) * sizeof(float); }

  const Problem problem_;
  const Recipe recipe_;
  const cuda::Module module_;
  const CUfunction main_ = module_.Function(Function(problem_, recipe_), recipe_.shared_bytes);
  const CUfunction sum_ = recipe_.parts > 0 ? module_.Function("sum_partials") : nullptr;
  uint32_t splits_ = 0;
};

// Addresses are not known until the launch, when it is too late to compile. So the kernel that
// needs the least alignment stands by.
class KernelEngine : public Engine {
 public:
  KernelEngine(std::shared_ptr<const Kernel> kernel, std::shared_ptr<const Kernel> stand_by)
      : kernel_(std::move(kernel)), stand_by_(std::move(stand_by)) {}

  std::string name() const override { return kernel_->name(); }
  int64_t workspace_bytes() const override { return kernel_->workspace_bytes(); }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    (kernel_->IsAligned(buffers) ? kernel_ : stand_by_)->Launch(stream, buffers);
  }

  void Save(Code& code) const override {
    kernel_->Save(code);
    stand_by_->Save(code);
  }

 private:
  const std::shared_ptr<const Kernel> kernel_, stand_by_;
};

std::atomic_flag has_failed;

}  // namespace

void ReportFailure(const std::string& kernel, const Failure& failure) {
  WarnOnce(has_failed,
           Concat("cannot build our ", kernel, ", so slower engines may run: ", failure.what()));
}

bool HasFailed() { return has_failed.test(); }

Candidates LoadEngines(const Request& request, const Binaries& binaries, const Device& device) {
  Candidates found;
  std::shared_ptr<const Kernel> stand_by;
  for (size_t i = binaries.size(); i-- > 0;) {
    const auto& [recipe, image] = binaries[i];
    const std::string& name = recipe.name;
    try {
      const auto kernel = std::make_shared<const Kernel>(request, recipe, image.get(), device);
      if (!stand_by) stand_by = kernel;
      if (request.policy.Admits("kernel", name)) {
        found.engines.insert(found.engines.begin(),
                             std::make_unique<KernelEngine>(kernel, stand_by));
      }
    } catch (const Failure& failure) {
      found.refusals.push_back(Concat(name, ": ", failure.what()));
      ReportFailure(Concat(recipe.family, " kernel ", name), failure);
      if (!stand_by) break;
    }
  }
  return found;
}

}  // namespace jcc::jit
