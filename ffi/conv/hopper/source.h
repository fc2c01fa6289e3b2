// Writes a schedule out as specialisation.h.
#pragma once

#include <array>
#include <bit>
#include <string>
#include <vector>

#include "base/error.h"
#include "conv/hopper/kernels/tiling.h"
#include "conv/problem.h"
#include "jit/recipe.h"

namespace jcc::hopper {

// Two are within 1% of the best of seven on average, and each takes 0.3 s of a core to compile.
constexpr size_t kProposals = 2;

constexpr jit::Architecture kArchitecture{90, true};

// The fields of a struct that holds only ints. C++ needs no braces around those within it.
template <typename T>
std::string Fields(const T& value) {
  std::string text;
  for (int field : std::bit_cast<std::array<int, sizeof(T) / sizeof(int)>>(value)) {
    text.append(std::to_string(field)).append(", ");
  }
  return text;
}

template <typename T>
std::string Table(const char* type, const char* name, const std::vector<T>& rows) {
  std::string text = Concat("__constant__ constexpr ", type, " ", name, "[] = {\n");
  for (const T& row : rows) text += Concat("{", Fields(row), "},\n");
  return text + "};\n";
}

// All but its launches and steps. `kind` is "fprop_dgrad" or "wgrad", and an MMA has `n`
// columns.
jit::Recipe StartRecipe(const Problem& problem, const std::string& kind,
                        const std::string& settings, int n, const std::string& constants);

// Images, depth, height and width, as far as the problem has them.
std::string Name(Point box, int rank);

}  // namespace jcc::hopper
