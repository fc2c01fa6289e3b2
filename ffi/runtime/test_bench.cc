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

// XLA takes ten seconds to refuse, and logs its whole pool.
constexpr std::chrono::minutes kPauseAfterRefusal{10};

std::shared_ptr<void> FromDriver(size_t bytes, CUstream stream) {
  size_t free, total;
  JCC_CUDA(MemGetInfo, &free, &total);
  // The other half is for whoever else allocates meanwhile.
  return bytes > free / 2 ? nullptr : cuda::Allocate(bytes, stream);
}

// Memory for the length of one tuning, or null. XLA's pool comes second:
// it never shrinks, and is at its fullest when a program starts.
std::shared_ptr<void> BorrowScratch(size_t bytes, Device& device, const Allocate& from_xla) {
  const CUstream stream = device.tuning_stream.get();
  if (auto memory = FromDriver(bytes, stream)) return memory;
  const auto now = std::chrono::steady_clock::now();
  if (device.last_refusal && now < *device.last_refusal + kPauseAfterRefusal) return nullptr;
  if (void* memory = from_xla(bytes)) {
    return {memory, [stream](void*) { cuda::Api().StreamSynchronize(stream); }};
  }
  device.last_refusal = now;
  return nullptr;
}

void FillWith(void* buffer, size_t bytes, const std::vector<char>& pattern, CUstream stream) {
  const CUdeviceptr base = Address(buffer);
  size_t filled = std::min(bytes, pattern.size());
  JCC_CUDA(MemcpyHtoDAsync, base, pattern.data(), filled, stream);
  for (; filled < bytes; filled *= 2) {
    JCC_CUDA(MemcpyDtoDAsync, base + filled, base, std::min(filled, bytes - filled), stream);
  }
}

}  // namespace

TestBench::TestBench(const Operation& operation, int64_t workspace_bytes, Device& device,
                     const Allocate& allocate)
    : tensors_(operation.Tensors()),
      check_(operation.Check()),
      sums_check_(operation.SumsCheck()),
      drift_check_(operation.DriftCheck()),
      workspace_bytes_(workspace_bytes),
      stream_(device.tuning_stream.get()) {
  auto room = [](const TensorSpec& tensor) { return RoundUp(tensor.bytes(), kWorkspaceAlignment); };
  int64_t total = workspace_bytes;
  for (const TensorSpec& tensor : tensors_) total += room(tensor);
  memory_ = BorrowScratch(total, device, allocate);
  is_on_host_ = !memory_;
  if (is_on_host_ && !(memory_ = cuda::AllocateOnHost(total, stream_))) {
    throw Failure(Concat("an engine must be checked before it runs, and neither the GPU nor the ",
                         "host has ", total, " bytes free for that. Free some, or fill the tuning ",
                         "cache from a smaller program with the same layers."));
  }
  char* next = static_cast<char*>(memory_.get());
  for (const TensorSpec& t : tensors_)
    buffers_.tensors[t.slot] = std::exchange(next, next + room(t));
  if (workspace_bytes > 0) buffers_.workspace = next;
  Fill(check_);
}

void TestBench::Fill(const ReferenceCheck& check) const {
  for (const TensorSpec& tensor : tensors_) {
    if (tensor.is_result) continue;
    const auto& [pattern, zeros] = check.operands[tensor.slot];
    void* buffer = buffers_.tensors[tensor.slot];
    FillWith(buffer, tensor.bytes(), pattern, stream_);
    if (zeros) JCC_CUDA(MemsetAsync, Address(buffer), 0, zeros * ByteWidth(tensor.dtype), stream_);
  }
  JCC_CUDA(StreamSynchronize, stream_);
}

std::vector<double> TestBench::Fetch(const std::vector<Sample>& samples) const {
  // One copy of a small result is quicker than a copy for each sample.
  constexpr int64_t kWholeCopyBytes = 1 << 20;
  std::vector<double> values(samples.size());
  for (const TensorSpec& tensor : tensors_) {
    const int64_t width = ByteWidth(tensor.dtype);
    const bool whole = tensor.bytes() <= kWholeCopyBytes;
    std::vector<char> host;
    for (size_t i = 0; i < samples.size(); ++i) {
      if (samples[i].slot != tensor.slot) continue;
      const int64_t offset = samples[i].index * width;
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

void TestBench::TryCapture(const Engine& engine) const {
  cuda::CountNodes(stream_, [&] { engine.Launch(stream_, buffers_); });
}

void TestBench::Poison() const { jcc::Poison(tensors_, buffers_, workspace_bytes_, stream_); }

std::optional<std::string> TestBench::FindMistake(const ReferenceCheck& check) const {
  const std::vector<double> actual = Fetch(check.samples);
  for (size_t i = 0; i < actual.size(); ++i) {
    if (const Sample& sample = check.samples[i]; !sample.Matches(actual[i])) {
      return Concat(actual[i], " instead of ", sample.expected, " at element ", sample.index);
    }
  }
  return std::nullopt;
}

std::optional<std::string> TestBench::FindMistakeInSums(const Engine& engine) const {
  if (!sums_check_) return std::nullopt;
  Fill(*sums_check_);
  Poison();
  Run(engine);
  const auto mistake = FindMistake(*sums_check_);
  Fill(check_);
  return mistake ? std::optional(*mistake + " of a sum") : mistake;
}

double TestBench::Drift(const Engine& engine) const {
  if (!drift_check_) return 0;
  Fill(*drift_check_);
  Run(engine);
  const Sample& sample = drift_check_->samples.front();
  const double actual = Fetch({sample}).front();
  Fill(check_);
  const double drift = (std::abs(actual - sample.expected) - sample.tolerance) / sample.expected;
  return std::isfinite(drift) ? drift : 1;
}

double TestBench::Run(const Engine& engine) const {
  EnqueueTimed(engine, 1);
  return Microseconds();
}

double TestBench::Time(const Engine& engine, int launches) const {
  cuda::EnqueueAtOnce(stream_, [&] {
    engine.Launch(stream_, buffers_);
    EnqueueTimed(engine, launches);
  });
  return Microseconds() / launches;
}

void TestBench::EnqueueTimed(const Engine& engine, int launches) const {
  ++counters::trials;
  JCC_CUDA(EventRecord, start_.get(), stream_);
  for (int i = 0; i < launches; ++i) engine.Launch(stream_, buffers_);
  JCC_CUDA(EventRecord, stop_.get(), stream_);
}

double TestBench::Microseconds() const {
  JCC_CUDA(EventSynchronize, stop_.get());
  float milliseconds;
  JCC_CUDA(EventElapsedTime, &milliseconds, start_.get(), stop_.get());
  return 1000.0 * milliseconds;
}

}  // namespace jcc
