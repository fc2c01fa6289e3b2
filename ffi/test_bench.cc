#include "test_bench.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "arithmetic.h"
#include "counters.h"
#include "error.h"

namespace jcc {
namespace {

CUdeviceptr Address(void* buffer) { return reinterpret_cast<CUdeviceptr>(buffer); }

void Fill(void* buffer, size_t bytes, const std::vector<char>& pattern, CUstream stream) {
  const CUdeviceptr base = Address(buffer);
  size_t filled = std::min(bytes, pattern.size());
  JCC_CUDA(MemcpyHtoDAsync, base, pattern.data(), filled, stream);
  for (; filled < bytes; filled *= 2) {
    JCC_CUDA(MemcpyDtoDAsync, base + filled, base, std::min(filled, bytes - filled), stream);
  }
}

}  // namespace

std::optional<TestBench> TestBench::Make(const Request& request, int64_t workspace_bytes,
                                         Device& device, const Allocate& allocate) {
  const Problem& p = request.problem;
  auto bytes = [&](Tensor tensor) { return request.stack.members * p.bytes(tensor); };
  auto room = [&](Tensor tensor) { return RoundUp(bytes(tensor), kLaneAlignment); };
  std::vector<Tensor> tensors = p.operands();
  tensors.push_back(p.result());
  int64_t total = workspace_bytes;
  for (Tensor tensor : tensors) total += room(tensor);
  const std::shared_ptr<void> memory = BorrowScratch(total, device, allocate);
  if (!memory) return std::nullopt;

  Buffers buffers{};
  char* next = static_cast<char*>(memory.get());
  for (Tensor tensor : tensors) buffers.tensors[tensor] = std::exchange(next, next + room(tensor));
  if (workspace_bytes > 0) buffers.workspace = next;

  const CUstream stream = device.tuning_stream.get();
  for (Tensor tensor : p.operands()) {
    const std::vector<char> pattern = OperandPattern(tensor, p.dtype);
    Fill(buffers.tensors[tensor], bytes(tensor), pattern, stream);
    JCC_CUDA(StreamSynchronize, stream);
  }
  if (const int64_t zeros = LeadingZerosOfY(p)) {
    JCC_CUDA(MemsetAsync, Address(buffers.tensors[kY]), 0, zeros * ByteWidth(p.dtype), stream);
  }
  return TestBench(p, workspace_bytes, stream, memory, buffers);
}

TestBench::Recording TestBench::Record(const Engine& engine, int launches) const {
  auto enqueue = [&] {
    for (int i = 0; i < launches; ++i) engine.Launch(stream_, buffers_);
  };
  return {cuda::Capture(stream_, enqueue), launches};
}

void TestBench::Poison() const {
  const Tensor result = problem_.result();
  JCC_CUDA(MemsetAsync, Address(buffers_.tensors[result]), 0xff, problem_.bytes(result), stream_);
  if (buffers_.workspace) {
    JCC_CUDA(MemsetAsync, Address(buffers_.workspace), 0xff, workspace_bytes_, stream_);
  }
}

std::optional<std::string> TestBench::FindMistake() const {
  // One copy of a small result is quicker than a copy for each spot.
  constexpr int64_t kWholeCopyBytes = 1 << 20;
  const Tensor result = problem_.result();
  const int64_t width = ByteWidth(problem_.dtype), bytes = problem_.bytes(result);
  const bool whole = bytes <= kWholeCopyBytes;
  std::vector<char> host(whole ? bytes : width);
  auto fetch = [&](int64_t offset) {
    JCC_CUDA(MemcpyDtoHAsync, host.data(), Address(buffers_.tensors[result]) + offset, host.size(),
             stream_);
    JCC_CUDA(StreamSynchronize, stream_);
  };
  if (whole) fetch(0);
  for (const Spot& spot : spots_) {
    if (!whole) fetch(spot.index * width);
    const double actual = ReadElement(&host[whole ? spot.index * width : 0], problem_.dtype);
    if (!spot.Matches(actual))
      return Concat(actual, " instead of ", spot.expected, " at element ", spot.index);
  }
  return std::nullopt;
}

void TestBench::Replay(const Recording& recording) const {
  JCC_CUDA(GraphLaunch, recording.graph.get(), stream_);
}

double TestBench::Time(const Recording& recording) const {
  ++counters::trials;
  JCC_CUDA(EventRecord, start_.get(), stream_);
  Replay(recording);
  JCC_CUDA(EventRecord, stop_.get(), stream_);
  JCC_CUDA(EventSynchronize, stop_.get());
  float milliseconds;
  JCC_CUDA(EventElapsedTime, &milliseconds, start_.get(), stop_.get());
  return 1000.0 * milliseconds / recording.launches;
}

}  // namespace jcc
