#include "runtime/test_bench.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "base/arithmetic.h"
#include "base/counters.h"
#include "base/error.h"
#include "runtime/poison.h"

namespace jcc {
namespace {

using cuda::Address;

void FillWith(void* buffer, size_t bytes, const std::vector<char>& pattern, CUstream stream) {
  const CUdeviceptr base = Address(buffer);
  size_t filled = std::min(bytes, pattern.size());
  JCC_CUDA(MemcpyHtoDAsync, base, pattern.data(), filled, stream);
  for (; filled < bytes; filled *= 2) {
    JCC_CUDA(MemcpyDtoDAsync, base + filled, base, std::min(filled, bytes - filled), stream);
  }
}

}  // namespace

std::optional<TestBench> TestBench::Make(const Operation& operation, int64_t workspace_bytes,
                                         Device& device, const Allocate& allocate) {
  auto room = [](const TensorSpec& tensor) { return RoundUp(tensor.bytes(), kWorkspaceAlignment); };
  const std::vector<TensorSpec> tensors = operation.Tensors();
  int64_t total = workspace_bytes;
  for (const TensorSpec& tensor : tensors) total += room(tensor);
  const std::shared_ptr<void> memory = BorrowScratch(total, device, allocate);
  if (!memory) return std::nullopt;

  Buffers buffers{};
  char* next = static_cast<char*>(memory.get());
  for (const TensorSpec& t : tensors) buffers.tensors[t.slot] = std::exchange(next, next + room(t));
  if (workspace_bytes > 0) buffers.workspace = next;

  TestBench bench(operation, workspace_bytes, device.tuning_stream.get(), memory, buffers);
  bench.Fill(bench.check_);
  return bench;
}

void TestBench::Fill(const Exam& exam) const {
  for (const TensorSpec& tensor : tensors_) {
    if (tensor.is_result) continue;
    const auto& [pattern, zeros] = exam.operands[tensor.slot];
    void* buffer = buffers_.tensors[tensor.slot];
    FillWith(buffer, tensor.bytes(), pattern, stream_);
    if (zeros) JCC_CUDA(MemsetAsync, Address(buffer), 0, zeros * ByteWidth(tensor.dtype), stream_);
  }
  JCC_CUDA(StreamSynchronize, stream_);
}

std::vector<double> TestBench::Fetch(const std::vector<Spot>& spots) const {
  // One copy of a small result is quicker than a copy for each spot.
  constexpr int64_t kWholeCopyBytes = 1 << 20;
  std::vector<double> values(spots.size());
  for (const TensorSpec& tensor : tensors_) {
    const int64_t width = ByteWidth(tensor.dtype);
    const bool whole = tensor.bytes() <= kWholeCopyBytes;
    std::vector<char> host;
    for (size_t i = 0; i < spots.size(); ++i) {
      if (spots[i].slot != tensor.slot) continue;
      const int64_t offset = spots[i].index * width;
      if (host.empty() || !whole) {
        host.resize(whole ? tensor.bytes() : width);
        JCC_CUDA(MemcpyDtoHAsync, host.data(),
                 Address(buffers_.tensors[tensor.slot]) + (whole ? 0 : offset), host.size(),
                 stream_);
        JCC_CUDA(StreamSynchronize, stream_);
      }
      values[i] = ReadElement(&host[whole ? offset : 0], tensor.dtype);
    }
  }
  return values;
}

TestBench::Recording TestBench::Record(const Engine& engine, int launches) const {
  auto enqueue = [&] {
    for (int i = 0; i < launches; ++i) engine.Launch(stream_, buffers_);
  };
  return {cuda::Capture(stream_, enqueue), launches};
}

void TestBench::Poison() const { jcc::Poison(tensors_, buffers_, workspace_bytes_, stream_); }

std::optional<std::string> TestBench::FindMistake() const {
  const std::vector<double> actual = Fetch(check_.spots);
  for (size_t i = 0; i < actual.size(); ++i) {
    if (const Spot& spot = check_.spots[i]; !spot.Matches(actual[i])) {
      return Concat(actual[i], " instead of ", spot.expected, " at element ", spot.index);
    }
  }
  return std::nullopt;
}

double TestBench::Drift(const Recording& recording) const {
  if (!drift_check_) return 0;
  Fill(*drift_check_);
  Time(recording);
  const Spot& spot = drift_check_->spots.front();
  const double actual = Fetch({spot}).front();
  Fill(check_);
  const double drift = (std::abs(actual - spot.expected) - spot.tolerance) / spot.expected;
  return std::isfinite(drift) ? drift : 1;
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
