#include "conv/cudnn/wide_operands.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "cuda/module.h"
#include "cuda/ptx.h"

namespace jcc::cudnn {
namespace {

constexpr std::string_view kSuffix = "+wide";
constexpr int kThreads = 256, kRounds = 8;

// A block takes kRounds times kThreads elements in a row, and loads them all before it stores any.
// Past the end, it takes the last one again.
std::string WidenPtx(DType dtype) {
  std::string loads, stores;
  for (int k = 0; k < kRounds; ++k) {
    loads += Concat("add.u64 %i", k, ", %first, ", k * kThreads, "; min.u64 %i", k, ", %i", k,
                    ", %last; mad.lo.u64 %at, %i", k, ", 2, %from;\n", cuda::LoadAsFloat(dtype),
                    "mov.f32 %v", k, ", %t;\n");
    stores += Concat("mad.lo.u64 %at, %i", k, ", 4, %to; st.f32 [%at], %v", k, ";\n");
  }
  return Concat(R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry widen_operand(.param .u64 from, .param .u64 to, .param .u64 last) {
  .reg .u64 %from, %to, %last, %first, %at;
  .reg .u32 %number;
  .reg .b16 %half;
  .reg .f32 %t;
  .reg .u64 %i<)",
                kRounds, ">; .reg .f32 %v<", kRounds, R"(>;
  ld.param.u64 %from, [from]; ld.param.u64 %to, [to]; ld.param.u64 %last, [last];
  mov.u32 %number, %tid.x; cvt.u64.u32 %first, %number;
  mov.u32 %number, %ctaid.x; mad.wide.u32 %first, %number, )",
                kThreads * kRounds, ", %first;\n", loads, stores, "}\n");
}

int64_t CopyBytes(const Problem& p, int operand) {
  return RoundUp(Elements(p.shape(p.operands()[operand])) * sizeof(float), kWorkspaceAlignment);
}

class WideningEngine : public WrappedEngine {
 public:
  WideningEngine(std::unique_ptr<Engine> inner, const Problem& problem, CUfunction widen)
      : WrappedEngine(std::move(inner)), problem_(problem), widen_(widen) {}

  std::string name() const override { return inner_->name().append(kSuffix); }
  int64_t workspace_bytes() const override {
    return CopyBytes(problem_, 0) + CopyBytes(problem_, 1) + inner_->workspace_bytes();
  }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    Buffers inner = buffers;
    for (int operand : {0, 1}) {
      const Tensor t = problem_.operands()[operand];
      const int64_t count = Elements(problem_.shape(t));
      inner.tensors[t] = inner.workspace;
      inner.workspace = static_cast<char*>(inner.workspace) + CopyBytes(problem_, operand);
      cuda::Launch(widen_, {CeilDiv(count, kThreads * kRounds), kThreads}, stream,
                   buffers.tensors[t], inner.tensors[t], count - 1);
    }
    inner_->Launch(stream, inner);
  }

 private:
  const Problem problem_;
  const CUfunction widen_;
};

}  // namespace

Candidates OnWideOperands(const Query& query, const std::function<Candidates(const Query&)>& find) {
  const Problem& p = query.problem;
  Query inner = query;
  inner.problem.dtype = DType::kF32;  // TF32 holds either 16-bit type exactly.
  inner.policy.workspace_bytes -= CopyBytes(p, 0) + CopyBytes(p, 1);
  if (inner.policy.workspace_bytes < 0) {
    return {{}, {{"", "cuDNN: there is no room for float32 copies of the operands"}}};
  }
  if (std::string& name = inner.policy.engine; inner.policy.names_one_engine()) {
    if (!name.ends_with(kSuffix)) return {};
    name.resize(name.size() - kSuffix.size());
  }
  const cuda::Module& module = query.device.FindOrLoad(WidenPtx(p.dtype));
  return Wrap<WideningEngine>(find(inner), p, module.Function("widen_operand"));
}

}  // namespace jcc::cudnn
