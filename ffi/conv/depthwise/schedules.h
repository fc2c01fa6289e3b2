// Makes schedules from tilings (specialise.cc), ranks them by a rough model of the GPU (cost.cc),
// and picks the few that are worth compiling and timing (tilings.cc).
#pragma once

#include <array>
#include <vector>

#include "conv/depthwise/kernels/schedule.h"
#include "conv/family.h"
#include "conv/problem.h"

namespace jcc::depthwise {

// The free choices in a Schedule, which documents them.
struct Tiling {
  int vector;
  std::array<int, 3> tile, chunk;
  int lanes, slots;
  int64_t strip;
  int min_blocks;
  int sweep_step;  // 0 if the tile is unrolled whole.
};

Schedule MakeSchedule(const Problem& problem, const Tiling& tiling);

UsualKernel KernelOf(const Problem& problem, const Schedule& schedule);

// Returns the schedules to race. The first is the one to run untimed.
std::vector<Schedule> ProposeSchedules(const Problem& problem, int multiprocessors);

// How many registers a thread may use if a multiprocessor is to hold `min_blocks` blocks.
int RegisterLimit(int threads, int min_blocks);

// About how many registers a thread needs so as not to spill.
int Registers(const Problem& problem, const Schedule& schedule);

// How many positions of the source one block reads, for each of its channels.
double BlockFootprint(Pass pass, const Schedule& schedule);

double Cycles(const Problem& problem, const Schedule& schedule, int multiprocessors);

}  // namespace jcc::depthwise
