// One pass, with its epilogue, as a cuDNN graph, and the plans that could run it.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "conv/cudnn/epilogue.h"
#include "conv/cudnn/library.h"
#include "conv/problem.h"
#include "runtime/device.h"
#include "runtime/engine.h"

namespace jcc::cudnn {

class Graph {
 public:
  struct Plan {
    int64_t index;
    std::string name;  // Such as "eng62_k2=4_k13=0".
    bool tensor_cores;
    bool deterministic;
    bool compiles;        // Whether building it takes a compilation.
    bool keeps_numerics;  // Whether it computes what lax promises for this dtype and precision.
  };

  Graph(const Problem& problem, Device& device);
  ~Graph();

  // The plans that cuDNN's heuristics propose, in their order, each once.
  const std::vector<Plan>& proposed() const { return proposed_; }
  // Adds a plan with the same engine and settings as another graph's. Throws if they do not apply
  // here.
  Plan Borrow(const Graph& other, const Plan& plan);

  // These two return the bytes of workspace that the plan needs, or throw.
  int64_t Build(const Plan& plan, int64_t workspace_limit);
  int64_t Restore(const Plan& plan, const std::string& serialized);
  // A built plan, with the code that cuDNN has compiled for it.
  std::string Serialize(const Plan& plan) const;
  void Launch(const Plan& plan, CUstream stream, const Buffers& buffers) const;
  void Drop(const Plan& plan);

 private:
  class Frontend;
  Plan Describe(int64_t index) const;
  int64_t WorkspaceBytes(const Plan& plan) const;

  const Problem problem_;
  const std::optional<Epilogue> epilogue_ = EpilogueOf(problem_);
  Device& device_;
  Handles& handles_ = Handles::Of(device_.ordinal);
  const std::unique_ptr<Frontend> frontend_;
  std::vector<Plan> proposed_;
  // Whether cuDNN marks most engines as imprecise, for the sum's length alone. The one that it
  // leaves would take minutes.
  bool is_long_sum_;
};

}  // namespace jcc::cudnn
