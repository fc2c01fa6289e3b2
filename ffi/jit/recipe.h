// How to compile and launch one of our own kernels, whatever it computes.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"
#include "cuda/module.h"
#include "cuda/nvrtc.h"
#include "cuda/tensor_map.h"

namespace jcc {

// The GPU that a program is planned for, or that a kernel is tiled for.
struct Target {
  int compute_capability;  // 90 for an H100.
  int multiprocessors;
  int shared_bytes = 99 << 10;  // The most that a block can have. No GPU from Ampere on has less.
};

}  // namespace jcc

namespace jcc::jit {

// What a kernel can be passed. A slot is the number by which its operation knows a tensor.
struct Address {
  size_t slot;
};
struct TensorMap {
  size_t slot;
  cuda::TensorLayout layout;
  int64_t offset = 0;  // In bytes, from the start of the tensor.
};
// The tensor map of one piece of a tensor, which may turn out to lie whole in one buffer
// (runtime/pieces.h).
struct PieceMap {
  TensorMap apart, in_whole;
  size_t second_slot;  // It is null if the tensor is whole.
};
struct Workspace {};
struct Splits {  // As an unsigned.
  uint32_t times = 1;
};
using Argument = std::variant<Address, TensorMap, PieceMap, Workspace, Splits, uint32_t, int64_t>;

struct Launch {
  std::string function;
  cuda::Grid grid;
  bool is_split;  // Whether `grid.blocks` is the count for each split.
  std::vector<Argument> arguments;
};

struct Architecture {
  int capability = 50;
  bool is_specific = false;  // Whether later GPUs lack its instructions, as with sm_90a.

  bool Suits(int gpu) const { return is_specific ? gpu == capability : gpu >= capability; }
};

struct Recipe {
  std::string name;  // The engine's, which has "/kernel" in it.
  std::string family;
  std::string main_file;       // In a kernels/ folder.
  std::string specialisation;  // The text of specialisation.h, which holds every size.
  Architecture architecture;
  std::vector<Launch> launches;

  // The work has `steps` equal steps, and there is a split for each. If the first launch's blocks
  // loop, there are only as many splits as the GPU holds at once.
  int64_t steps = 1;
  bool loops = false;
  int64_t split_bytes = 0;           // The workspace that each split needs.
  bool starts_at_any_pixel = false;  // Whether no access spans two pixels.
  bool takes_pieces = false;
  int64_t fixed_bytes = 0;  // The workspace, if it does not depend on the splits.
};

// The dtype's name in kernel source.
const char* TypeName(DType dtype);

// specialisation.h, and the files of every kernels/ folder, which the build embeds.
std::vector<cuda::SourceFile> Files(const Recipe& recipe);

// Code for a GPU that the recipe suits. Throws Failure.
std::string Compile(const Recipe& recipe, int capability);

}  // namespace jcc::jit
