// Runs many layers of one shape in one call, as an ensemble has them.
#pragma once

#include "conv/problem.h"
#include "runtime/attributes.h"
#include "runtime/engine.h"

namespace jcc {

// With several members, the call runs as many problems, along a new first axis of each tensor.
// Those in different `lanes` run at the same time, each lane with the policy's workspace.
struct Stack {
  int64_t members = 1, lanes = 1;
};

// Throws InvalidArgument.
Stack ReadStack(const Attributes& attributes, const Problem& member);

// Wraps engines for one member into engines for the stack. The members are dealt to a few streams,
// so that one's last blocks overlap the next one's first.
Candidates Stacked(Candidates found, const Problem& member, const Stack& stack, int ordinal);

}  // namespace jcc
