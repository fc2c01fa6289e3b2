#include "cudnn/transposed_kernel.h"

#include "arithmetic.h"
#include "cuda/module.h"
#include "cudnn/engines.h"
#include "error.h"

namespace jcc::cudnn {
namespace {

// Transposes a matrix whose elements are `halves` 16-bit words, a word for each thread. It is PTX
// because these engines are what is left when NVRTC is missing.
constexpr char kTranspose[] = R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry transpose_kernel(.param .u64 from, .param .u64 to, .param .u32 rows,
                                 .param .u32 columns, .param .u32 halves) {
  .reg .u64 %from, %to;
  .reg .u32 %rows, %columns, %halves, %block, %size, %i, %j, %count, %half, %row, %column;
  .reg .u16 %word;
  .reg .pred %done;
  ld.param.u64 %from, [from];
  ld.param.u64 %to, [to];
  ld.param.u32 %rows, [rows];
  ld.param.u32 %columns, [columns];
  ld.param.u32 %halves, [halves];
  mov.u32 %block, %ctaid.x;
  mov.u32 %size, %ntid.x;
  mov.u32 %i, %tid.x;
  mad.lo.u32 %i, %block, %size, %i;
  mul.lo.u32 %count, %rows, %columns;
  mul.lo.u32 %count, %count, %halves;
  setp.ge.u32 %done, %i, %count;
  @%done ret;
  rem.u32 %half, %i, %halves;
  div.u32 %j, %i, %halves;
  rem.u32 %column, %j, %columns;
  div.u32 %row, %j, %columns;
  mad.lo.u32 %j, %column, %rows, %row;
  mad.lo.u32 %j, %j, %halves, %half;
  mad.wide.u32 %from, %i, 2, %from;
  mad.wide.u32 %to, %j, 2, %to;
  ld.u16 %word, [%from];
  st.u16 [%to], %word;
  ret;
})";

int64_t CopyBytes(const Problem& p) { return RoundUp(p.bytes(kW), 256); }

class TransposingEngine : public Engine {
 public:
  TransposingEngine(const Problem& problem, std::unique_ptr<Engine> inner,
                    std::shared_ptr<const cuda::Module> module)
      : problem_(problem), inner_(std::move(inner)), module_(std::move(module)) {}

  std::string name() const override { return inner_->name(); }
  int64_t workspace_bytes() const override {
    return CopyBytes(problem_) + inner_->workspace_bytes();
  }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    void *stored = buffers.tensors[kW], *copy = buffers.workspace;
    Buffers inner = buffers;
    inner.tensors[kW] = copy;
    inner.workspace = static_cast<char*>(copy) + CopyBytes(problem_);
    const uint32_t outputs = problem_.w.front(), rest = Elements(problem_.w) / outputs;
    if (problem_.result() != kW) Transpose(stream, stored, copy, rest, outputs);
    inner_->Launch(stream, inner);
    if (problem_.result() == kW) Transpose(stream, copy, stored, outputs, rest);
  }

  void Save(Code& code) const override { inner_->Save(code); }

 private:
  void Transpose(CUstream stream, void* from, void* to, uint32_t rows, uint32_t columns) const {
    constexpr int kThreads = 256;
    const uint32_t halves = ByteWidth(problem_.dtype) / 2;
    const int64_t blocks = CeilDiv(problem_.bytes(kW) / 2, kThreads);
    cuda::Launch(transpose_, {blocks, kThreads}, stream, from, to, rows, columns, halves);
  }

  const Problem problem_;
  const std::unique_ptr<Engine> inner_;
  const std::shared_ptr<const cuda::Module> module_;
  const CUfunction transpose_ = module_->Function("transpose_kernel");
};

}  // namespace

Candidates FindEnginesForOutputsLast(const Request& request, const Code& stored, Device& device) {
  Request inner = request;
  inner.problem.outputs_last = false;
  inner.policy.workspace_bytes -= CopyBytes(request.problem);
  if (inner.policy.workspace_bytes < 0 || request.problem.bytes(kW) > UINT32_MAX) {
    throw Failure("cuDNN: there is no room for a transposed copy of the kernel");
  }
  Candidates found = FindEngines(inner, stored, device, /*has_rivals=*/true);
  if (!device.transpose) device.transpose = std::make_shared<cuda::Module>(kTranspose);
  for (auto& engine : found.engines) {
    engine =
        std::make_unique<TransposingEngine>(request.problem, std::move(engine), device.transpose);
  }
  return found;
}

}  // namespace jcc::cudnn
