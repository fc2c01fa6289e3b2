
#include "base/arithmetic.h"
#include "base/error.h"
#include "conv/cudnn/engines.h"
#include "runtime/kernel_engines.h"

namespace jcc::cudnn {
namespace {

constexpr std::string_view kWideSuffix = "+wide";
constexpr int kThreads = 256, kSide = 32, kRounds = 8;

int64_t TransposedBytes(const Problem& p) {
  return RoundUp(Elements(p.w) * ByteWidth(p.dtype), kWorkspaceAlignment);
}

int64_t WideBytes(const Problem& p, int operand) {
  return RoundUp(Elements(p.shape(p.operands()[operand])) * sizeof(float), kWorkspaceAlignment);
}

class CopyingEngine : public WrappedEngine {
 public:
  CopyingEngine(std::unique_ptr<Engine> inner, const Problem& problem, const SharedKernel& kernel)
      : WrappedEngine(std::move(inner)), problem_(problem), kernel_(kernel) {}

  void Save(Code& code) const override {
    inner_->Save(code);
    kernel_.Save(code);
  }

 protected:
  const Problem problem_;
  const SharedKernel kernel_;
};

class TransposingEngine : public CopyingEngine {
 public:
  using CopyingEngine::CopyingEngine;

  int64_t workspace_bytes() const override {
    return TransposedBytes(problem_) + inner_->workspace_bytes();
  }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    void *stored = buffers.tensors[kW], *copy = buffers.workspace;
    Buffers inner = buffers;
    inner.tensors[kW] = copy;
    inner.workspace = static_cast<char*>(copy) + TransposedBytes(problem_);
    const uint32_t outputs = problem_.w.front(), rest = Elements(problem_.w) / outputs;
    if (problem_.result() != kW) Transpose(stream, stored, copy, rest, outputs);
    inner_->Launch(stream, inner);
    if (problem_.result() == kW) Transpose(stream, copy, stored, outputs, rest);
  }

 private:
  void Transpose(CUstream stream, void* from, void* to, uint32_t rows, uint32_t columns) const {
    const int64_t blocks = CeilDiv(rows, kSide) * CeilDiv(columns, kSide);
    cuda::Launch(kernel_.function, {blocks, kThreads}, stream, from, to, rows, columns);
  }
};

class WideningEngine : public CopyingEngine {
 public:
  using CopyingEngine::CopyingEngine;

  std::string name() const override { return inner_->name().append(kWideSuffix); }
  int64_t workspace_bytes() const override {
    return WideBytes(problem_, 0) + WideBytes(problem_, 1) + inner_->workspace_bytes();
  }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    Buffers inner = buffers;
    for (int operand : {0, 1}) {
      const Tensor t = problem_.operands()[operand];
      const int64_t count = Elements(problem_.shape(t));
      inner.tensors[t] = inner.workspace;
      inner.workspace = static_cast<char*>(inner.workspace) + WideBytes(problem_, operand);
      cuda::Launch(kernel_.function, {CeilDiv(count, kThreads * kRounds), kThreads}, stream,
                   buffers.tensors[t], inner.tensors[t], count);
    }
    inner_->Launch(stream, inner);
  }
};

template <typename Wrapper>
Candidates WithCopies(Candidates found, const Query& query, const char* function) {
  if (found.engines.empty()) return found;
  const SharedKernel kernel(CopyKernels(query.problem), function, query.stored, query.device);
  return Wrap<Wrapper>(std::move(found), query.problem, kernel);
}

}  // namespace

jit::Recipe CopyKernels(const Problem& p) {
  jit::Recipe recipe;
  recipe.name = Concat("copies_", Name(p.dtype));
  recipe.family = "cudnn";
  recipe.main_file = "conv/cudnn/kernels/copies.cu";
  recipe.specialisation =
      Concat("namespace jcc::cudnn {\nusing Element = ", jit::TypeName(p.dtype),
             ";\nusing Wide = ", jit::TypeName(ByteWidth(p.dtype) == 2 ? DType::kF32 : p.dtype),
             ";\nconstexpr int kThreads = ", kThreads, ", kSide = ", kSide, ", kRounds = ", kRounds,
             ";\n}\n");
  return recipe;
}

Candidates FindEnginesForOutputsLast(const Query& query) {
  const Problem& p = query.problem;
  Query inner = query;
  inner.problem.outputs_last = false;
  inner.policy.workspace_bytes -= TransposedBytes(p);
  if (inner.policy.workspace_bytes < 0 || p.bytes(kW) > UINT32_MAX) {
    throw Failure("cuDNN: there is no room for a transposed copy of the kernel");
  }
  return WithCopies<TransposingEngine>(FindEngines(inner), query, "cudnn_transpose");
}

Candidates OnWideOperands(const Query& query, const std::function<Candidates(const Query&)>& find) {
  const Problem& p = query.problem;
  Query inner = query;
  inner.problem.dtype = DType::kF32;  // TF32 holds either 16-bit type exactly.
  inner.policy.workspace_bytes -= WideBytes(p, 0) + WideBytes(p, 1);
  if (inner.policy.workspace_bytes < 0) {
    return {{}, {{"", "cuDNN: there is no room for float32 copies of the operands"}}};
  }
  if (std::string& name = inner.policy.engine; inner.policy.names_one_engine()) {
    if (!name.ends_with(kWideSuffix)) return {};
    name.resize(name.size() - kWideSuffix.size());
  }
  return WithCopies<WideningEngine>(find(inner), query, "cudnn_widen");
}

}  // namespace jcc::cudnn
