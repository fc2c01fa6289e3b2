// Gathers the engines of every family that can run a request.
#pragma once

#include <span>

#include "device.h"
#include "engine.h"
#include "request.h"

namespace jcc {

// Kernels for the `upcoming` requests start to compile in the background.
Candidates FindCandidates(const Request& request, std::span<const Request> upcoming,
                          Device& device);

}  // namespace jcc
