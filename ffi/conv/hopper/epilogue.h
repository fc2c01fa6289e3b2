// How a region runs in the forward pass's and the input gradient's kernel.
//
// Its head runs on the accumulators, on their way to shared memory. Its tail reads them back, in a
// loop and with few channels to a thread, which suits sums, long programs and many small operands.
// TMA brings each whole operand to a room beside the result's.
#pragma once

#include <optional>
#include <vector>

#include "conv/problem.h"

namespace jcc::hopper {

constexpr size_t kMaxWholeOperands = 4;

struct Epilogue {
  region::Halves halves;
  std::vector<int> loaded;  // The whole operands.
  // The room of each operand. Room 0 is the result's, and the smaller rooms of masks are counted
  // apart.
  std::vector<int> room_of;
  int rooms = 1, masks = 0;
  int second_room = 0;  // From where a second store leaves.
};

// Returns nothing if the kernel cannot run the problem's region.
std::optional<Epilogue> EpilogueOf(const Problem& problem);

}  // namespace jcc::hopper
