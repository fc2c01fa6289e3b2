// How a weight gradient's columns are sized and their MMAs dealt out to warps, which differs
// between 16 bits and TF32. kernels/wgrad_schedule.h defines the terms.
#pragma once

#include <algorithm>
#include <functional>
#include <string>

#include "conv/hopper/kernels/wgrad_schedule.h"
#include "conv/hopper/window.h"

namespace jcc::hopper {

constexpr int kMaxInputTile = 384, kMaxAccumulators = 2 * kWarpgroup * 192;

inline int MostStages(const Wgrad& g) { return std::min(kSharedBytes / g.stage_room(), 8); }

// The assembler also wants each MMA to fit the registers that a thread starts with.
inline bool FitsRegisters(const Wgrad& g) {
  return g.warpgroups().fits() && (g.consumers < 3 || g.n() <= 192);
}

using VisitWgrad = std::function<void(const Wgrad&)>;

// These visit the ways to complete a schedule that has its sets and its tiling.
void Each16BitSchedule(Wgrad schedule, const Window& window, const VisitWgrad& visit);
void EachTf32Schedule(Wgrad schedule, const Window& window, const VisitWgrad& visit);

// The MMAs of all sets in turn. Each set is filled up with idle ones.
std::vector<Mma> MmasOf(const Wgrad& schedule, const Window& window);

std::vector<Strip> StripsOf(const Wgrad& schedule, const Window::Part& set);

}  // namespace jcc::hopper
