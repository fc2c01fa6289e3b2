// Rough counts of the cycles that an H100 takes. They only rank schedules; the tuner times the
// best.
#pragma once

#include "conv/hopper/kernels/fprop_dgrad_schedule.h"
#include "conv/hopper/kernels/wgrad_schedule.h"

namespace jcc::hopper {

// What loading a patch costs, against 1 for multiplying a pixel by a tap. Ties go to long lines.
inline double Loading(Point box) {
  return box.volume() * (0.25 + 0.02 / box.at[1]) + 0.01 * box.at[0];
}

struct Load {
  double patches, taps;  // Of an average job, for each chunk.
  double bytes;          // Of x and y.
};
double Cycles(const FpropDgrad& schedule, Load load, int multiprocessors);

// `bytes` are those of x and y.
double Cycles(const Wgrad& schedule, double bytes, int multiprocessors);

// The caller's limit on the workspace may leave fewer.
int Splits(const Wgrad& schedule, int multiprocessors);

}  // namespace jcc::hopper
