#include "test_bench.h"

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

namespace jcc {
namespace {

// Random values of either sign and a magnitude from 1/4 to 1. Zeros would draw less power than real
// data, and so favour other engines.
std::vector<char> OrdinaryValues(DType dtype) {
  constexpr int kCount = 8192;
  constexpr int kMantissaBits[] = {10, 7, 23, 52};
  const int width = ByteWidth(dtype);
  const int mantissa = kMantissaBits[static_cast<int>(dtype)];
  const uint64_t sign = uint64_t{1} << (8 * width - 1);
  const uint64_t bias = (sign >> (mantissa + 1)) - 1;
  std::mt19937_64 random;
  std::vector<char> bytes(kCount * width);
  for (int i = 0; i < kCount; ++i) {
    const uint64_t bits = ((bias - 2) << mantissa) + (random() >> (63 - mantissa));
    const uint64_t value = bits | (random() & sign);
    std::memcpy(&bytes[i * width], &value, width);
  }
  return bytes;
}

void Fill(void* buffer, size_t bytes, const std::vector<char>& pattern, CUstream stream) {
  const auto base = reinterpret_cast<CUdeviceptr>(buffer);
  size_t filled = std::min(bytes, pattern.size());
  JCC_CUDA(MemcpyHtoDAsync, base, pattern.data(), filled, stream);
  for (; filled < bytes; filled *= 2) {
    JCC_CUDA(MemcpyDtoDAsync, base + filled, base, std::min(filled, bytes - filled), stream);
  }
}

}  // namespace

std::optional<TestBench> TestBench::Make(const Problem& p, int64_t workspace_bytes, CUstream stream,
                                         const Allocate& allocate) {
  Buffers buffers{};
  const std::pair<void**, int64_t> tensors[] = {
      {&buffers.x, p.Bytes(p.x)}, {&buffers.w, p.Bytes(p.w)}, {&buffers.y, p.Bytes(p.y)}};
  for (auto [buffer, bytes] : tensors) {
    if (!(*buffer = allocate(bytes))) return std::nullopt;
  }
  if (workspace_bytes > 0 && !(buffers.workspace = allocate(workspace_bytes))) return std::nullopt;

  TestBench bench(stream, buffers);
  const std::vector<char> pattern = OrdinaryValues(p.dtype);
  for (auto [buffer, bytes] : tensors) Fill(*buffer, bytes, pattern, stream);
  JCC_CUDA(StreamSynchronize, stream);
  return bench;
}

TestBench::~TestBench() { cuda::Api().StreamSynchronize(stream_); }

TestBench::Recording TestBench::Record(const Engine& engine, int launches) const {
  auto enqueue = [&] {
    for (int i = 0; i < launches; ++i) engine.Launch(stream_, buffers_);
  };
  return {cuda::Capture(stream_, enqueue), launches};
}

void TestBench::Replay(const Recording& recording) const {
  JCC_CUDA(GraphLaunch, recording.graph.get(), stream_);
}

double TestBench::Time(const Recording& recording) const {
  JCC_CUDA(EventRecord, start_.get(), stream_);
  Replay(recording);
  JCC_CUDA(EventRecord, stop_.get(), stream_);
  JCC_CUDA(EventSynchronize, stop_.get());
  float milliseconds;
  JCC_CUDA(EventElapsedTime, &milliseconds, start_.get(), stop_.get());
  return 1000.0 * milliseconds / recording.launches;
}

}  // namespace jcc
