// Checks and times engines on scratch buffers. The call's own buffers will not do: while it
// initializes, its inputs are not computed yet and its output may share memory with live data.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "cuda/driver.h"
#include "runtime/engine.h"
#include "runtime/operation.h"
#include "runtime/scratch.h"

namespace jcc {

class TestBench {
 public:
  // Empty when there is no memory for the buffers.
  static std::optional<TestBench> Make(const Operation& operation, int64_t workspace_bytes,
                                       Device& device, const Allocate& allocate);

  // Launches of one engine as a CUDA graph. Replaying it leaves the host's launch cost out of the
  // time, and making it proves that XLA can capture the engine too.
  struct Recording {
    cuda::GraphExec graph;
    int launches;
  };
  Recording Record(const Engine& engine, int launches) const;

  // So that an engine cannot pass the check on what another has left behind.
  void Poison() const;
  // What is wrong with the last replay's result at the spots that the host has worked out, if any.
  std::optional<std::string> FindMistake() const;

  // The share of a long sum that is lost beyond the result's rounding.
  double Drift(const Recording& recording) const;

  // Enqueues a replay without timing it. Called just before Time, it keeps the GPU busy while the
  // host enqueues the timed one, so that the host's delay is not part of the time.
  void Replay(const Recording& recording) const;

  // Microseconds for one launch.
  double Time(const Recording& recording) const;

 private:
  TestBench(const Operation& operation, int64_t workspace_bytes, CUstream stream,
            std::shared_ptr<void> memory, const Buffers& buffers)
      : tensors_(operation.Tensors()),
        check_(operation.Check()),
        drift_check_(operation.DriftCheck()),
        workspace_bytes_(workspace_bytes),
        stream_(stream),
        memory_(std::move(memory)),
        buffers_(buffers) {}

  void Fill(const Exam& exam) const;
  std::vector<double> Fetch(const std::vector<Spot>& spots) const;

  std::vector<TensorSpec> tensors_;
  Exam check_;
  std::optional<Exam> drift_check_;
  int64_t workspace_bytes_;
  CUstream stream_;
  std::shared_ptr<void> memory_;
  Buffers buffers_;
  cuda::Event start_ = cuda::MakeEvent();
  cuda::Event stop_ = cuda::MakeEvent();
};

}  // namespace jcc
