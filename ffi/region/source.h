// Prints a region as CUDA source, and adds its arguments and launches to a recipe.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "jit/recipe.h"
#include "region/region.h"

namespace jcc::region {

// What the files in kernels/ need in specialisation.h. Only a region with rows depends on the
// shape.
std::string Declarations(const Region& region, DType stored, const Sizes& shape);

// The same, with the region as the functor `Epilogue`.
std::string Specialisation(const Region& region, DType stored, const Sizes& shape);

// Computes a constant or an operator for each `e` below `count`. `element` gives the text of a
// value's element `e`.
std::string Loop(const Instruction& instruction, int number, std::string_view count,
                 const std::function<std::string(int value)>& element);

// The mask that has a bit for each of those numbers.
unsigned Mask(const std::vector<int>& bits);

// Prints one half of that region as a functor of its own.
std::string Functor(std::string_view name, const Region& half);

// The arguments that go with JCC_REGION_PARAMETERS.
std::vector<jit::Argument> Arguments(const Region& region);

// A kernel leaves its sums in the workspace, in parts of this size.
int64_t PartBytes(const Region& region, const Sizes& shape);

// Ends a recipe whose kernel leaves so many parts in all, those of each row together.
void AddTotal(jit::Recipe& recipe, const Region& region, const Sizes& shape, int64_t parts);

}  // namespace jcc::region
