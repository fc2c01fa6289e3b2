#include "conv/cudnn/transposed_kernel.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "conv/cudnn/engines.h"
#include "cuda/module.h"
#include "cuda/ptx.h"

namespace jcc::cudnn {
namespace {

// Copies the element at %at to %to.
std::string Move(DType from, DType to) {
  if (from == to) {
    const int64_t bits = 8 * ByteWidth(from);
    return Concat(".reg .b", bits, " %v; ld.b", bits, " %v, [%at]; st.b", bits, " [%to], %v;");
  }
  return Concat(".reg .b16 %half; .reg .f32 %t; ", cuda::LoadAsFloat(from), "st.f32 [%to], %t;");
}

// Transposes a matrix, an element for each thread.
std::string TransposePtx(DType from, DType to) {
  return Concat(R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry transpose_kernel(.param .u64 from, .param .u64 to, .param .u32 rows,
                                 .param .u32 columns) {
  .reg .u64 %from, %to, %at;
  .reg .u32 %rows, %columns, %block, %size, %i, %j, %count, %row, %column;
  .reg .pred %done;
  ld.param.u64 %from, [from];
  ld.param.u64 %to, [to];
  ld.param.u32 %rows, [rows];
  ld.param.u32 %columns, [columns];
  mov.u32 %block, %ctaid.x;
  mov.u32 %size, %ntid.x;
  mov.u32 %i, %tid.x;
  mad.lo.u32 %i, %block, %size, %i;
  mul.lo.u32 %count, %rows, %columns;
  setp.ge.u32 %done, %i, %count;
  @%done ret;
  rem.u32 %column, %i, %columns;
  div.u32 %row, %i, %columns;
  mad.lo.u32 %j, %column, %rows, %row;
  mad.wide.u32 %at, %i, )",
                ByteWidth(from), ", %from;\n  mad.wide.u32 %to, %j, ", ByteWidth(to), ", %to;\n",
                Move(from, to), "\n}");
}

int64_t CopyBytes(const Problem& p) {
  return RoundUp(Elements(p.w) * ByteWidth(p.dtype), kWorkspaceAlignment);
}

class TransposingEngine : public WrappedEngine {
 public:
  TransposingEngine(std::unique_ptr<Engine> inner, const Problem& problem, CUfunction transpose)
      : WrappedEngine(std::move(inner)), problem_(problem), transpose_(transpose) {}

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

 private:
  void Transpose(CUstream stream, void* from, void* to, uint32_t rows, uint32_t columns) const {
    constexpr int kThreads = 256;
    const int64_t blocks = CeilDiv(Elements(problem_.w), kThreads);
    cuda::Launch(transpose_, {blocks, kThreads}, stream, from, to, rows, columns);
  }

  const Problem problem_;
  const CUfunction transpose_;
};

}  // namespace

Candidates FindEnginesForOutputsLast(const Inquiry& inquiry) {
  const Problem& p = inquiry.problem;
  Inquiry inner = inquiry;
  if (p.pass == Pass::kWgrad) inner.problem.result_dtype = p.dtype;
  inner.problem.outputs_last = false;
  inner.policy.workspace_bytes -= CopyBytes(p);
  if (inner.policy.workspace_bytes < 0 || p.bytes(kW) > UINT32_MAX) {
    throw Failure("cuDNN: there is no room for a transposed copy of the kernel");
  }
  Candidates found = FindEngines(inner);
  const cuda::Module& module = inquiry.device.FindOrLoad(TransposePtx(p.dtype, p.dtype_of(kW)));
  return Wrap<TransposingEngine>(std::move(found), p, module.Function("transpose_kernel"));
}

}  // namespace jcc::cudnn
