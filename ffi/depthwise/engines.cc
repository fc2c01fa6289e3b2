#include "depthwise/engines.h"

#include <algorithm>
#include <atomic>

#include "cuda/module.h"
#include "depthwise/specialise.h"
#include "error.h"

namespace jcc::depthwise {
namespace {

// A loaded specialisation, with its launch sizes.
class Kernel {
 public:
  Kernel(const Request& request, const Schedule& schedule, const std::string& image,
         const Device& device)
      : pass_(request.problem.pass),
        schedule_(schedule),
        alignment_(schedule.vector * ByteWidth(request.problem.dtype)),
        module_(image) {
    if (pass_ != Pass::kWgrad) {
      main_ = module_.Function("depthwise_gather");
      blocks_ = schedule.lane_blocks() * CeilDiv(schedule.tiles(), schedule.slots);
    } else {
      main_ = module_.Function("depthwise_wgrad");
      sum_ = module_.Function("depthwise_wgrad_sum");
      // As many blocks as the GPU holds at once, all with the same number of rounds.
      int resident;
      JCC_CUDA(OccupancyMaxActiveBlocks, &resident, main_, schedule.threads(), 0);
      const int64_t per_split = schedule.lane_blocks() * schedule.chunks();
      const int64_t affordable = request.policy.workspace_bytes / SplitBytes();
      if (affordable == 0) throw Failure("needs more workspace");
      const int64_t most =
          std::clamp<int64_t>(resident * device.multiprocessors / per_split, 1, affordable);
      const int64_t steps = CeilDiv(schedule.tiles(), schedule.slots);
      splits_ = CeilDiv(steps, CeilDiv(steps, most));
      blocks_ = splits_ * per_split;
    }
    if (blocks_ > INT32_MAX) throw Failure("needs too many blocks");
  }

  std::string name() const { return EngineName(pass_, schedule_); }
  int64_t workspace_bytes() const { return splits_ * SplitBytes(); }

  bool IsAligned(const Buffers& buffers) const {
    return std::ranges::all_of(buffers.tensors, [&](void* tensor) {
      return reinterpret_cast<uintptr_t>(tensor) % alignment_ == 0;
    });
  }

  void Launch(CUstream stream, const Buffers& buffers) const {
    const auto [x, w, y] = buffers.tensors;
    const int threads = schedule_.threads();
    if (pass_ == Pass::kFprop) return cuda::Launch(main_, blocks_, threads, stream, x, w, y);
    if (pass_ == Pass::kDgrad) return cuda::Launch(main_, blocks_, threads, stream, y, w, x);
    cuda::Launch(main_, blocks_, threads, stream, x, y, buffers.workspace, splits_);
    cuda::Launch(sum_, CeilDiv(schedule_.weights(), schedule_.sum_columns), kSumThreads, stream,
                 buffers.workspace, w, splits_ * schedule_.parts);
  }

 private:
  int64_t SplitBytes() const { return schedule_.parts * schedule_.weights() * sizeof(float); }

  const Pass pass_;
  const Schedule schedule_;
  const int64_t alignment_;
  const cuda::Module module_;
  CUfunction main_ = nullptr, sum_ = nullptr;
  int64_t blocks_ = 0;
  uint32_t splits_ = 0;
};

// Addresses are not known until the launch, when it is too late to compile. So a kernel without
// vector accesses stands by for any that are not aligned.
class KernelEngine : public Engine {
 public:
  KernelEngine(std::shared_ptr<const Kernel> kernel, std::shared_ptr<const Kernel> scalar)
      : kernel_(std::move(kernel)), scalar_(std::move(scalar)) {}

  std::string name() const override { return kernel_->name(); }
  int64_t workspace_bytes() const override { return kernel_->workspace_bytes(); }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    (kernel_->IsAligned(buffers) ? kernel_ : scalar_)->Launch(stream, buffers);
  }

 private:
  const std::shared_ptr<const Kernel> kernel_, scalar_;
};

}  // namespace

Candidates LoadEngines(const Request& request, std::span<const Binary> binaries,
                       const Device& device) {
  Candidates found;
  std::shared_ptr<const Kernel> scalar;
  for (size_t i = binaries.size(); i-- > 0;) {  // The scalar kernel is the last.
    const auto& [schedule, image] = binaries[i];
    const std::string name = EngineName(request.problem.pass, schedule);
    try {
      const auto kernel = std::make_shared<const Kernel>(request, schedule, image.get(), device);
      if (!scalar) scalar = kernel;
      if (request.policy.Admits("kernel", name)) {
        found.engines.insert(found.engines.begin(), std::make_unique<KernelEngine>(kernel, scalar));
      }
    } catch (const Failure& failure) {
      found.refusals.push_back(Concat(name, ": ", failure.what()));
      static std::atomic_flag warned;
      if (!warned.test_and_set()) {
        Warn(Concat("cannot build our depthwise kernel ", name,
                    ", so slower engines may run: ", failure.what()));
      }
      if (!scalar) break;
    }
  }
  return found;
}

}  // namespace jcc::depthwise
