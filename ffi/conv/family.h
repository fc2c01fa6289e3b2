// What a family of our own convolution kernels says of itself, and a short way to its recipes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "conv/problem.h"
#include "jit/recipe.h"
#include "jit/schedule.h"

namespace jcc {

// What a family says of a problem that it can run. The lowering goes by it, so it is quick to work
// out.
struct Support {
  int64_t least_workspace;
  // A rough estimate for an H200. It only ranks the families, cuDNN and XLA, on any GPU.
  double microseconds;
  jit::Architecture architecture = {};
  // Whether it so seldom loses that a few of cuDNN's engines are enough, and none that would need
  // memory for copies of the activations.
  bool is_favourite = false;
  // Whether the region's rows cut its tiles so small that the region is better run apart.
  bool is_cramped = false;
  // Whether it uses the problem's pieces where they lie, and so gains more than any rival could.
  bool takes_pieces = false;
  bool takes_bits = false;  // As an operand of the region.
};

struct Family {
  const char* name;
  const char* layers;  // Those that it runs, for a message.
  // Returns nothing unless the family covers the problem. Nothing else says which it does.
  std::optional<Support> (*support)(const Problem& problem);
  // Returns at least one recipe for a problem that the family covers. The first is the one to run
  // untimed.
  std::vector<jit::Recipe> (*propose)(const Problem& problem, const Target& target);
};

constexpr double kCyclesPerMicrosecond = 132 * 1750;  // Of all of an H200's multiprocessors.

// The time of a whole pass, given that of its arithmetic. Its memory traffic overlaps imperfectly.
double WithMemoryAndLaunches(const Problem& problem, double arithmetic);

constexpr int kSumThreads = 512;  // In a block of the second kernel of split-K.

// A kernel of one of the two usual kinds, `<family>_<kind>` in <family>/kernels/<kind>.cu. A
// "fprop_dgrad" takes x or y, w, the result and the region's parameters, and each split leaves a
// part of the region's sums. A "wgrad" takes x, y and rows of partial sums, which
// tiling/kernels/split_k.cuh then adds up. Both take the number of splits last.
struct UsualKernel {
  std::string name;
  std::string family;
  std::string constants;  // The family's part of specialisation.h.
  int capability;         // The least that it needs.
  int threads, shared_bytes;
  int64_t columns;  // Blocks for each split.
  int64_t steps;
  bool loops;
  int parts;  // Rows of partial sums for each split. With none, a wgrad writes w itself.
  bool starts_at_any_pixel = false;
};
jit::Recipe MakeRecipe(const Problem& problem, const UsualKernel& kernel);

// A weight gradient moves its sums to memory after so many. Tensor cores lose 3e-4 of that.
constexpr int kRunPositions = 1 << 16;

// The workspace for a region's sums, in parts of so many positions, or for a small one fewer.
int64_t RegionSumBytes(const Problem& problem, int positions);

// The workspace for so many rows of partial sums.
int64_t PartialSumBytes(const Problem& problem, int rows);

}  // namespace jcc
