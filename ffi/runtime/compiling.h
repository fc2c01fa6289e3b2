// Gets a request's kernels through the compiler, as early as can be and only once.
#pragma once

#include <span>

#include "runtime/device.h"
#include "runtime/request.h"

namespace jcc {

// The request's recipes that the GPU can run and the policy admits.
std::vector<jit::Recipe> WantedRecipes(const Request& request, const Gpu& gpu);

// Our kernels that the request admits, with their compiling begun unless they are `stored`.
Binaries StartKernels(const Request& request, const Code& stored, const Gpu& gpu);

// Queues the kernels of the first few requests, to compile while another request is tuned.
void StartKernelsNext(std::span<const Request> upcoming, const Gpu& gpu);

// Starts the kernels of a request that may never come. Its kernels wait behind all others until
// one of the functions above asks for them.
void StartKernelsEarly(const Request& request, const Gpu& gpu);

}  // namespace jcc
