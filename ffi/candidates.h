// Gathers the engines of every family that can run a request.
#pragma once

#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc {

Candidates FindCandidates(const Request& request, Device& device);

}  // namespace jcc
