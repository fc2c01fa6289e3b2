#include "fusion/separate.h"

#include <numeric>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cuda/module.h"
#include "runtime/kernel_engines.h"

namespace jcc::fusion {
namespace {

constexpr int kThreads = 256, kRows = 4, kMaxVectorBytes = 16;

int64_t Vector(const EpilogueSpec& t) {
  return std::gcd(t.shape.back(), kMaxVectorBytes / ByteWidth(t.dtype));
}

class SeparateEngine : public WrappedEngine {
 public:
  SeparateEngine(std::unique_ptr<Engine> inner, const EpilogueSpec& spec,
                 const SharedKernel& kernel)
      : WrappedEngine(std::move(inner)), spec_(spec), kernel_(kernel) {}

  bool is_fused() const override { return false; }

  void Launch(CUstream stream, const Buffers& buffers) const override {
    inner_->Launch(stream, buffers);
    const uint32_t channels = spec_.shape.back();
    const int64_t positions = Elements(spec_.shape) / channels;
    const int64_t threads = CeilDiv(positions, kRows) * (channels / Vector(spec_));
    const auto& at = buffers.tensors;
    cuda::Launch(kernel_.function, {CeilDiv(threads, kThreads), kThreads}, stream, at[spec_.result],
                 at[spec_.bias], at[spec_.residual], positions, channels);
  }

  void Save(Code& code) const override {
    inner_->Save(code);
    kernel_.Save(code);
  }

 private:
  const EpilogueSpec spec_;
  const SharedKernel kernel_;
};

}  // namespace

jit::Recipe SeparateSource(const EpilogueSpec& spec) {
  jit::Recipe source;
  source.name = "epilogue";
  source.main_file = "fusion/kernels/separate.cu";
  source.specialisation = Concat(Specialisation(spec.epilogue, spec.dtype, spec.shape),
                                 "namespace jcc::fusion {\nconstexpr int kThreads = ", kThreads,
                                 ", kRows = ", kRows, ", kVector = ", Vector(spec), ";\n}\n");
  return source;
}

Candidates WithSeparateEpilogue(const EpilogueSpec& spec, Candidates plain, const Code& stored,
                                Device& device) {
  if (plain.engines.empty()) return plain;
  const SharedKernel kernel(SeparateSource(spec), "epilogue_separate", stored, device);
  return Wrap<SeparateEngine>(std::move(plain), spec, kernel);
}

}  // namespace jcc::fusion
