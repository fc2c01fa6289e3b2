// One pass of a convolution, as the handler gets it.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "conv/tiling/kernels/axis.h"
#include "region/separate.h"
#include "runtime/attributes.h"

namespace jcc {

// A pass computes one of the tensors y, x and w from the other two. A region may follow.
enum class Pass { kFprop, kDgrad, kWgrad };
enum Tensor : size_t { kX, kW, kY };  // Their slots.

const char* Name(Pass pass);
const char* Name(Tensor tensor);

// Always described as the forward convolution y = conv(x, w), whichever pass runs.
struct Problem {
  Pass pass;
  DType dtype;         // Of the two operands that are convolved.
  DType result_dtype;  // The same, or float32.
  Sizes x;             // batch, spatial axes, channels
  Sizes w;             // output channels, spatial axes, input channels of one group
  Sizes y;             // batch, spatial axes, channels
  Sizes strides, dilation, pad_low, pad_high;
  bool exact;         // Forbids TF32.
  bool outputs_last;  // Whether w lies in memory with its first axis moved to the end.
  region::Region region;
  // By slot, for each tensor that the call has in two pieces, the channels of the first.
  std::map<size_t, int64_t> pieces = {};

  int rank() const { return static_cast<int>(strides.size()); }
  int64_t groups() const { return x.back() / w.back(); }
  int64_t inputs() const { return w.back(); }  // These two are of one group.
  int64_t outputs() const { return w.front() / groups(); }
  bool is_depthwise() const { return inputs() == 1 || (outputs() == 1 && groups() > 1); }
  // How many channels an element of the result sums over.
  int64_t summed_channels() const {
    return pass == Pass::kFprop ? inputs() : pass == Pass::kDgrad ? outputs() : 1;
  }
  int64_t taps() const { return Elements(w) / (w.front() * w.back()); }
  // Axis i of three. A problem with fewer has axes of length one before its own.
  Axis axis(int i) const;
  Sizes shape(Tensor tensor) const;
  // It is 0 for a tensor that is whole.
  int64_t first_channels(size_t slot) const { return pieces.contains(slot) ? pieces.at(slot) : 0; }
  Sizes stored_shape(Tensor tensor) const;
  DType dtype_of(Tensor tensor) const;
  int64_t bytes(Tensor t) const { return Elements(shape(t)) * ByteWidth(dtype_of(t)); }
  Tensor result() const { return pass == Pass::kFprop ? kY : pass == Pass::kDgrad ? kX : kW; }
  bool widens() const { return result_dtype != dtype; }
  int64_t positions() const { return Elements(y) / y.back(); }
  // Whether this is a weight gradient so long that an engine must split its sums to stay precise.
  bool is_long_sum() const;
  // The two convolved tensors, in the order of the call's arguments. The region's come after them.
  std::array<Tensor, 2> operands() const {
    return {result() == kX ? kW : kX, result() == kY ? kW : kY};
  }
  // `With` gives the same pass with another region, and `Then` a region as a kernel that follows
  // this pass.
  Problem With(region::Region other) const;
  region::Separate Then(region::Region rest) const;
};

// jax_cudnn_conv/_conv/attributes.py writes them. Exported programs store them, so their meaning
// may change only with this number. Version 4 is the first that was released. Version 5 added a
// dtype for the result and for each term of the epilogue, the bias's rows and a reduction, and
// version 6 the reduction's remainders. Version 7 has a region in the place of both, and
// may have tensors in pieces.
inline constexpr int64_t kOldestVersion = 4, kAttributesVersion = 7;

// Throws InvalidArgument unless the shapes, the geometry and the dtypes agree with each other.
Problem ReadProblem(const Attributes& attributes);

// Together, these two tell any two problems apart.
std::string Describe(const Problem& problem);
std::string Details(const Problem& problem);

}  // namespace jcc
