// A tensor map, by which TMA finds a tile in a tensor. `box` is the driver's name for its shape.
#pragma once

#include <cuda.h>

#include "base/tensor.h"

namespace jcc::cuda {

// Axes are listed from the innermost out. What a tile has outside the tensor reads as zeros.
struct TensorLayout {
  DType dtype{};
  Sizes sizes{};
  Sizes byte_strides{};  // Of every axis but the first, which is contiguous.
  Sizes box{};
  Sizes steps{};  // Between the elements of a tile that are copied. Empty if they all are.
  CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE;
  bool rounds_to_tf32 = false;  // As it loads. The tensor cores would only drop the low bits.
};

// Runs on the host alone.
CUtensorMap MakeTensorMap(const TensorLayout& layout, void* address);

}  // namespace jcc::cuda
