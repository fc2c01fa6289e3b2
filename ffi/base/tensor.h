// Shapes and element types, on the host.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace jcc {

using Sizes = std::vector<int64_t>;

// Throws InvalidArgument past 2^56, so that no count of bytes overflows.
int64_t Elements(const Sizes& shape);
std::string Format(const Sizes& sizes);

enum class DType { kF16, kBF16, kF32, kF64, kBool, kInt8 };

DType ParseDType(std::string_view name);
const char* Name(DType dtype);
int64_t ByteWidth(DType dtype);

// The bytes of those values, each of which must be exact in the dtype, and not zero in float16.
std::vector<char> Encode(const std::vector<float>& values, DType dtype);
double ReadElement(const void* element, DType dtype);

}  // namespace jcc
