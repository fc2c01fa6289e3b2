#include "conv/cudnn/transposed_kernel.h"

#include "base/arithmetic.h"
#include "base/error.h"
#include "conv/cudnn/engines.h"
#include "cuda/module.h"
#include "cuda/ptx.h"

namespace jcc::cudnn {
namespace {

constexpr int kSide = 32, kLines = 8;  // A block has a warp for each line.

// Copies the element at %at to %to.
std::string Move(DType from, DType to) {
  if (from == to) {
    const int64_t bits = 8 * ByteWidth(from);
    return Concat(".reg .b", bits, " %v; ld.b", bits, " %v, [%at]; st.b", bits, " [%to], %v;");
  }
  return Concat(".reg .b16 %half; .reg .f32 %t; ", cuda::LoadAsFloat(from), "st.f32 [%to], %t;");
}

// Transposes a matrix. A block takes a square of it through shared memory, so that both its reads
// and its writes are adjacent. The square's rows are one element longer, to lie in other banks.
std::string TransposePtx(DType from, DType to) {
  const int64_t width = ByteWidth(from), pitch = (kSide + 1) * width;
  const std::string bits = Concat(".b", 8 * width);
  std::string loads, keeps, stores;
  for (int k = 0; k < kSide / kLines; ++k) {
    // Sets %inside and %i, for this thread's element in a matrix with those coordinates and sizes.
    auto locate = [&](const char* top, const char* left, const char* rows, const char* columns) {
      return Concat("add.u32 %row, ", top, ", %y; add.u32 %row, %row, ", k * kLines,
                    "; add.u32 %column, ", left, ", %x; setp.lt.u32 %inside, %row, ", rows,
                    "; setp.lt.and.u32 %inside, %column, ", columns,
                    ", %inside; mad.lo.u32 %i, %row, ", columns, ", %column;\n");
    };
    loads += Concat(locate("%top", "%left", "%rows", "%columns"), "mad.wide.u32 %at, %i, ", width,
                    ", %source; @%inside ld.global", bits, " %kept", k, ", [%at];\n");
    keeps += Concat("st", bits, " [%along + ", k * kLines * pitch, "], %kept", k, ";\n");
    stores += Concat(locate("%left", "%top", "%columns", "%rows"), "@!%inside ret; add.u64 %at, ",
                     "%across, ", k * kLines * width, "; mad.wide.u32 %to, %i, ", ByteWidth(to),
                     ", %target; { ", Move(from, to), " }\n");
  }
  return Concat(
      R"(
.version 6.0
.target sm_50
.address_size 64
.visible .entry transpose_kernel(.param .u64 from, .param .u64 to, .param .u32 rows,
                                 .param .u32 columns) {
  .reg .u64 %source, %target, %square, %along, %across, %at, %to;
  .reg .u32 %rows, %columns, %top, %left, %x, %y, %row, %column, %i;
  .reg .pred %inside;
  .reg )",
      bits, " %kept<", kSide / kLines, ">; .shared .align 8 .b8 square[", kSide * pitch, R"(];
  ld.param.u64 %source, [from]; ld.param.u64 %target, [to];
  ld.param.u32 %rows, [rows]; ld.param.u32 %columns, [columns];
  mov.u32 %i, %tid.x; and.b32 %x, %i, 31; shr.u32 %y, %i, 5;
  add.u32 %column, %columns, 31; shr.u32 %column, %column, 5; mov.u32 %i, %ctaid.x;
  div.u32 %top, %i, %column; rem.u32 %left, %i, %column;
  shl.b32 %top, %top, 5; shl.b32 %left, %left, 5;
  cvta.shared.u64 %square, square;
  mad.wide.u32 %along, %y, )",
      pitch, ", %square; mad.wide.u32 %along, %x, ", width, ", %along;\nmad.wide.u32 %across, %x, ",
      pitch, ", %square; mad.wide.u32 %across, %y, ", width, ", %across;\n", loads, keeps,
      "bar.sync 0;\n", stores, "}\n");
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
    const int64_t blocks = CeilDiv(rows, kSide) * CeilDiv(columns, kSide);
    cuda::Launch(transpose_, {blocks, kSide * kLines}, stream, from, to, rows, columns);
  }

  const Problem problem_;
  const CUfunction transpose_;
};

}  // namespace

Candidates FindEnginesForOutputsLast(const Query& query) {
  const Problem& p = query.problem;
  Query inner = query;
  if (p.pass == Pass::kWgrad) inner.problem.result_dtype = p.dtype;
  inner.problem.outputs_last = false;
  inner.policy.workspace_bytes -= CopyBytes(p);
  if (inner.policy.workspace_bytes < 0 || p.bytes(kW) > UINT32_MAX) {
    throw Failure("cuDNN: there is no room for a transposed copy of the kernel");
  }
  Candidates found = FindEngines(inner);
  const cuda::Module& module = query.device.FindOrLoad(TransposePtx(p.dtype, p.dtype_of(kW)));
  return Wrap<TransposingEngine>(std::move(found), p, module.Function("transpose_kernel"));
}

}  // namespace jcc::cudnn
