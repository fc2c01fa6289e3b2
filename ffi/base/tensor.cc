#include "base/tensor.h"

#include <array>
#include <bit>
#include <cmath>
#include <cstring>

#include "base/error.h"

namespace jcc {
namespace {

constexpr std::array kDTypeNames = {"float16", "bfloat16", "float32", "float64", "bool", "int8"};

uint64_t Bits(float value, DType dtype) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (dtype == DType::kF64) return std::bit_cast<uint64_t>(static_cast<double>(value));
  if (dtype == DType::kBool) return value != 0;
  if (dtype == DType::kInt8) return static_cast<int8_t>(value);
  if (dtype == DType::kF32) return bits;
  if (dtype == DType::kBF16) return bits >> 16;
  if (!std::isfinite(value)) return (bits >> 16 & 0x8000) | (bits >> 13 & 0x7fff);
  return (bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - ((127 - 15) << 10));
}

}  // namespace

int64_t Elements(const Sizes& shape) {
  constexpr int64_t kMaxElements = int64_t{1} << 56;
  int64_t count = 1;
  for (int64_t size : shape) {
    Require(!__builtin_mul_overflow(count, size, &count) && count < kMaxElements,
            "a tensor is too large");
  }
  return count;
}

std::string Format(const Sizes& sizes) {
  std::string text = "(";
  for (size_t i = 0; i < sizes.size(); ++i) text += Concat(i ? ", " : "", sizes[i]);
  return text + ")";
}

DType ParseDType(std::string_view name) { return Parse<DType>(kDTypeNames, name, "dtype"); }
const char* Name(DType dtype) { return kDTypeNames[static_cast<int>(dtype)]; }
int64_t ByteWidth(DType dtype) { return std::array{2, 2, 4, 8, 1, 1}[static_cast<int>(dtype)]; }

std::vector<char> Encode(const std::vector<float>& values, DType dtype) {
  const size_t width = ByteWidth(dtype);
  std::vector<char> bytes(values.size() * width);
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = Bits(values[i], dtype);
    std::memcpy(&bytes[i * width], &bits, width);
  }
  return bytes;
}

double ReadElement(const void* element, DType dtype) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, ByteWidth(dtype));
  if (dtype == DType::kInt8) return static_cast<int8_t>(bits);
  if (dtype == DType::kF64) return std::bit_cast<double>(bits);
  if (dtype == DType::kF32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (dtype == DType::kBF16) return std::bit_cast<float>(static_cast<uint32_t>(bits << 16));
  const int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  double magnitude = std::ldexp(mantissa + (exponent ? 1024 : 0), std::max(exponent, 1) - 25);
  if (exponent == 31) magnitude = mantissa ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

}  // namespace jcc
