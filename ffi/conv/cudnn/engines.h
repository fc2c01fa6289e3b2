// cuDNN's execution plans as engines.
#pragma once

#include <functional>

#include "conv/candidates.h"

namespace jcc::cudnn {

// The engines that keep the problem's numerics and fit its workspace, in the order of cuDNN's
// heuristics.
Candidates FindEngines(const Query& query);

// An estimate for the best of them, to set against `Support::microseconds`.
double Microseconds(const Problem& problem);

// Finds the engines for weights with their outputs last, which cuDNN's fast engines want first.
// Throws Failure.
Candidates FindEnginesForOutputsLast(const Query& query);

// Finds the engines for a float32 result of 16-bit operands, by calling `find` on float32 copies.
// Their names end in "+wide". Throws Failure.
Candidates OnWideOperands(const Query& query, const std::function<Candidates(const Query&)>& find);

// The kernels that make both kinds of copy.
jit::Recipe CopyKernels(const Problem& problem);

}  // namespace jcc::cudnn
