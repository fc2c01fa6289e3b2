#include "tests/native/example.h"

#include "base/error.h"

namespace jcc {
namespace {

enum Slot : size_t { kMatrix, kCopy, kSums };
constexpr int kMaxColumns = 256;

class Example : public Operation {
 public:
  explicit Example(Sizes shape) : shape_(std::move(shape)) {}

  std::string Describe() const override { return "example of " + Format(shape_); }
  std::string Details() const override { return ""; }

  std::vector<TensorSpec> Tensors() const override {
    return {{kMatrix, "the matrix", DType::kF32, shape_, false},
            {kCopy, "the copy", DType::kF32, shape_, true},
            {kSums, "the sums", DType::kF32, {shape_[0]}, true}};
  }

  std::vector<jit::Recipe> Recipes(const Target&, const Policy&) const override {
    // The box overhangs the row, which TMA fills with zeros.
    const cuda::TensorLayout rows{
        DType::kF32, {shape_[1], shape_[0]}, {4 * shape_[1]}, {kMaxColumns, 1}};
    return {MakeRecipe("mapped", {90, true}, jit::TensorMap{kMatrix, rows}),
            MakeRecipe("plain", {}, jit::Address{kMatrix})};
  }

  ReferenceCheck Check() const override {
    ReferenceCheck check;
    check.operands[kMatrix].pattern = Encode({0.5}, DType::kF32);
    check.samples = {{kCopy, Elements(shape_) - 1, 0.5, 0}, {kSums, 0, 0.5 * shape_[1], 0}};
    return check;
  }

 private:
  jit::Recipe MakeRecipe(const char* kind, jit::Architecture architecture,
                         jit::Argument source) const {
    const cuda::Grid grid{shape_[0], kMaxColumns};
    const uint32_t columns = shape_[1];
    return {
        .name = Concat("example/kernel_", kind),
        .family = "example",
        .main_file = "tests/native/kernels/example.cu",
        .specialisation = Concat("constexpr int kMaxColumns = ", kMaxColumns, ";\n"),
        .architecture = architecture,
        .launches = {{Concat("copy_", kind), grid, false, {source, jit::Address{kCopy}, columns}},
                     {"sum_rows",
                      {shape_[0], 1},
                      false,
                      {jit::Address{kCopy}, jit::Address{kSums}, shape_[1]}}}};
  }

  const Sizes shape_;
};

}  // namespace

std::shared_ptr<const Operation> ReadExample(const Attributes& attributes) {
  const Sizes shape = attributes.Integers("shape");
  Require(shape.size() == 2 && shape[1] <= kMaxColumns && shape[1] % 4 == 0,
          "the matrix must have up to 256 columns, in whole vectors");
  return std::make_shared<Example>(shape);
}

}  // namespace jcc
