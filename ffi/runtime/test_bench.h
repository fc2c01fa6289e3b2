// Checks and times engines on scratch buffers. The call's own buffers will not do: while it
// initializes, its inputs are not computed yet and its output may share memory with live data.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cuda/driver.h"
#include "runtime/device.h"
#include "runtime/engine.h"
#include "runtime/operation.h"

namespace jcc {

class TestBench {
 public:
  // Throws Failure if neither the GPU nor the host has the memory for the buffers.
  TestBench(const Operation& operation, int64_t workspace_bytes, Device& device,
            const Allocate& allocate);

  // Whether the GPU was too full for the buffers. In host memory an engine computes the same, but
  // its time says nothing.
  bool is_on_host() const { return is_on_host_; }

  // Throws Failure unless XLA could capture the engine in a CUDA graph.
  void TryCapture(const Engine& engine) const;

  // So that an engine cannot pass the check on what another has left behind.
  void Poison() const;
  // What is wrong with the last launch's result at the samples that the host has worked out, if
  // any.
  std::optional<std::string> FindMistake() const { return FindMistake(check_); }
  // Likewise, for a launch on the operands that its sums are checked with.
  std::optional<std::string> FindMistakeInSums(const Engine& engine) const;

  // The share of a long sum that is lost beyond the result's rounding.
  double Drift(const Engine& engine) const;

  // Microseconds for one launch, with whatever the host takes to enqueue it.
  double Run(const Engine& engine) const;
  // Microseconds for one of so many launches in a row, after one to warm up, and without the
  // host's.
  double Time(const Engine& engine, int launches) const;

 private:
  void EnqueueTimed(const Engine& engine, int launches) const;
  double Microseconds() const;
  std::optional<std::string> FindMistake(const ReferenceCheck& check) const;
  void Fill(const ReferenceCheck& check) const;
  std::vector<double> Fetch(const std::vector<Sample>& samples) const;

  std::vector<TensorSpec> tensors_;
  ReferenceCheck check_;
  std::optional<ReferenceCheck> sums_check_, drift_check_;
  int64_t workspace_bytes_;
  CUstream stream_;
  std::shared_ptr<void> memory_;
  bool is_on_host_ = false;
  Buffers buffers_{};
  cuda::Event start_ = cuda::MakeEvent();
  cuda::Event stop_ = cuda::MakeEvent();
};

}  // namespace jcc
