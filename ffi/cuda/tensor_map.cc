#include "cuda/tensor_map.h"

#include <algorithm>

#include "base/error.h"
#include "cuda/driver.h"

namespace jcc::cuda {

CUtensorMap MakeTensorMap(const TensorLayout& layout, void* address) {
  constexpr size_t kMaxRank = 5;
  constexpr CUtensorMapDataType kTypes[] = {
      CU_TENSOR_MAP_DATA_TYPE_FLOAT16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
      CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_FLOAT64,
      CU_TENSOR_MAP_DATA_TYPE_UINT8};
  const size_t rank = layout.sizes.size();
  Require(rank <= kMaxRank && layout.box.size() == rank && layout.byte_strides.size() + 1 == rank &&
              layout.steps.size() <= rank,
          "a tensor map has 1 to 5 axes, each with a size and a box");
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank] = {1, 1, 1, 1, 1};
  std::ranges::copy(layout.sizes, sizes);
  std::ranges::copy(layout.byte_strides, strides);
  std::ranges::copy(layout.box, box);
  std::ranges::copy(layout.steps, steps);
  const CUtensorMapDataType type = layout.rounds_to_tf32 ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                                         : kTypes[static_cast<int>(layout.dtype)];
  CUtensorMap map;
  JCC_CUDA(TensorMapEncodeTiled, &map, type, rank, address, sizes, strides, box, steps,
           CU_TENSOR_MAP_INTERLEAVE_NONE, layout.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
           CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return map;
}

}  // namespace jcc::cuda
