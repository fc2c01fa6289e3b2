// Finds the engines that launch a kernel for each group. With tens of thousands of groups, merely
// recording one takes minutes, so it is tried on a twin of the layer with few.
#pragma once

#include <map>
#include <optional>
#include <string>

#include "conv/cudnn/graph.h"

namespace jcc::cudnn {

class DryRun {
 public:
  DryRun(const Graph& graph, const Problem& problem, Device& device);

  // Also returns true if the plan cannot be given to the twin. That is so for the oldest engines,
  // whose settings cudnn-frontend no longer knows, and they do launch each group.
  bool MayLaunchEachGroup(const Graph::Plan& plan);

 private:
  size_t CountLaunches(const Graph::Plan& plan);

  const Graph& graph_;
  const Problem twin_problem_;
  Device& device_;
  std::optional<Graph> twin_;
  std::map<std::string, bool> verdicts_;  // By the kind of engine.
};

}  // namespace jcc::cudnn
