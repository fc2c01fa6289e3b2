// How the host lays the thin kernels' operands out (layout.cc), models their time (cost.cc), and
// searches for their schedules (fprop_dgrad.cc and wgrad.cc).
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "conv/family.h"
#include "conv/thin/kernels/schedule.h"

namespace jcc::thin {

constexpr int kMaxWarps = 8, kBankBytes = 128;
constexpr int kMaxPatchBytes = 96 << 10;

// How an operand is read through the window, whatever the tile.
struct Reading {
  bool backward;
  int n_taps;
  std::array<int, 3> piece;
  int block_groups, chunk;
  bool is_dense;
};

// Visits the ways to share out the groups, the channels and the window. `fits` says whether a
// reading served: once a piece of the window does, only a few shorter ones are visited.
void EachReading(const Problem& problem, bool backward, int n_taps,
                 const std::function<bool(const Reading&)>& fits);

// Returns the operand with the best tile of at most `rows` rows, if there is one. Its unit is still
// to be chosen. With several `row_tiles`, it suits warps that have so many MMAs in adjacent rows of
// the image.
std::optional<Im2col> BestTile(const Problem& problem, const Reading& reading, int rows,
                               int row_tiles = 1);

// Sets the unit, and returns false if the patch does not allow it.
bool SetUnit(Im2col& a, int unit);

// The patch of the operand that a weight gradient reads without a window.
Patch PlainPatch(const Gemm& gemm);

// What a block needs of a multiprocessor for one tile. The models of both searches fill it in.
struct Work {
  double mmas = 0, instructions = 0, wavefronts = 0;  // Of all warps. The last are shared memory's.
  double l2_bytes = 0;
  double waits = 0;  // For memory, which other blocks or stages must cover.

  double memory_factor = 1;  // By which scattered accesses slow the GPU's memory.

  void AddCopy(const Patch& patch, int element_bytes, double times);
};

// How many blocks a multiprocessor holds.
int ResidentBlocks(int threads, int registers, int64_t shared_bytes, const Target& target);

// Rough cycles for `jobs` tiles, each of which is that work. `setup` is a block's own time for what
// it does once.
double Cycles(const Problem& problem, const Gemm& gemm, const Work& work, double jobs, int resident,
              double setup, const Target& target);

// The most shared memory for a block. Two such blocks fit a multiprocessor of Hopper.
int SharedLimit(const Target& target);

// How many taps could go into N, in rising order from 1. More do only while the outputs leave room.
std::vector<int> NTapChoices(const Problem& problem);

// Whether the weight gradient may read y through the window instead of x.
bool HasAdjoint(const Problem& problem);

// The most that split-K of the forward pass or the input gradient may take, or 0 if it is no use.
int64_t SplitKBytes(const Problem& problem);

// These return the most promising schedule first. There is at least one.
std::vector<FpropDgrad> ProposeFpropDgrad(const Problem& problem, const Target& target);
std::vector<Wgrad> ProposeWgrad(const Problem& problem, const Target& target);

}  // namespace jcc::thin
