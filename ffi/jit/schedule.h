// How a schedule gets to its kernels. The host and NVRTC compile the same struct, and
// the host writes its value into specialisation.h.
#pragma once

#include <concepts>
#include <cstring>
#include <string>
#include <type_traits>
#include <vector>

#include "base/error.h"

namespace jcc {
namespace internal {

// Converts to any integer type, by reading the next field of that type and printing it.
struct FieldPrinter {
  const char*& next;
  std::string& text;

  template <std::integral Field>
  operator Field() const {
    Field field;
    std::memcpy(&field, next, sizeof field);
    next += sizeof field;
    text.append(std::to_string(field)).append(", ");
    return field;
  }
};

// Initialises a T with one printer for each of its fields, which a braced list does in order.
template <typename T>
void PrintFields(const FieldPrinter& printer, const auto&... printers) {
  if constexpr (requires { T{printers..., printer}; }) {
    PrintFields<T>(printer, printer, printers...);
  } else {
    static_cast<void>(T{printers...});
  }
}

}  // namespace internal

// The braced list for a struct of integers. Structs and arrays within it need no braces of their
// own.
template <typename T>
std::string Initializer(const T& value) {
  static_assert(std::has_unique_object_representations_v<T>, "a schedule must have no padding");
  const char* next = reinterpret_cast<const char*>(&value);
  std::string text = "{";
  internal::PrintFields<T>({next, text});
  return text + "}";
}

template <typename T>
std::string DefineSchedule(const char* type, const T& schedule) {
  return Concat("constexpr ", type, " kSchedule = ", Initializer(schedule), ";\n");
}

// An array in constant memory.
template <typename T>
std::string DefineTable(const char* type, const char* name, const std::vector<T>& rows) {
  std::string text = Concat("__constant__ constexpr ", type, " ", name, "[] = {\n");
  for (const T& row : rows) text.append(Initializer(row)).append(",\n");
  return text + "};\n";
}

}  // namespace jcc
