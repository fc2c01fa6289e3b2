#include "conv/cudnn/engines.h"

#include <algorithm>
#include <ranges>

#include "base/error.h"
#include "conv/cudnn/bans.h"
#include "conv/cudnn/dry_run.h"
#include "conv/cudnn/graph.h"
#include "runtime/tuning_lock.h"

namespace jcc::cudnn {
namespace {

// On real layers the best of cuDNN's first two dozen is within 2% of the best of all.
constexpr size_t kMaxEngines = 24;
// Without timing, the others are only fallbacks, in case the first gives a wrong result. Against a
// favourite of ours, more would double the time to tune, and hardly ever win.
constexpr size_t kFewEngines = 4;
// After this many engines with tensor cores, one without would only be slow to time.
constexpr int kEnoughTensorCoreEngines = 6;
constexpr size_t kBorrowedPlans = 10;
// Beyond so many groups, a launch for each takes too long to record. A rival beats it far sooner.
constexpr int64_t kMaxLaunches = 4096, kMaxLaunchesWithRivals = 256;

class PlanEngine : public Engine {
 public:
  PlanEngine(std::shared_ptr<Graph> graph, const Graph::Plan& plan, std::string name,
             int64_t workspace_limit, const Code& stored)
      : graph_(std::move(graph)),
        plan_(plan),
        name_(std::move(name)),
        workspace_bytes_(stored.contains(name_) ? graph_->Restore(plan_, stored.at(name_))
                                                : graph_->Build(plan_, workspace_limit)) {}
  // The winner keeps the graph alive, and should not keep every loser's plan with it.
  ~PlanEngine() override { graph_->Drop(plan_); }

  std::string name() const override { return name_; }
  int64_t workspace_bytes() const override { return workspace_bytes_; }
  void Launch(CUstream stream, const Buffers& buffers) const override {
    graph_->Launch(plan_, stream, buffers);
  }
  void Save(Code& code) const override {
    if (plan_.compiles) code[name_] = graph_->Serialize(plan_);
  }

 private:
  const std::shared_ptr<Graph> graph_;
  const Graph::Plan plan_;
  const std::string name_;
  const int64_t workspace_bytes_;
};

bool IsDepthwise(const Problem& p) { return p.w.back() == 1 && p.groups() > 1; }

double Flops(const Problem& p) { return 2.0 * Elements(p.y) * (Elements(p.w) / p.w.front()); }

// A kernel cannot be stopped once it runs. Engine 0 takes anything, but as slowly as 30 GFLOP/s,
// and gives each weight's sum to one thread. Others without tensor cores reach 400 on narrow
// groups.
bool TakesSeconds(const Graph::Plan& plan, const Problem& p) {
  if (plan.name == "eng0")
    return Flops(p) > 3e10 || (p.pass == Pass::kWgrad && p.positions() > 5e7);
  return !plan.tensor_cores && !p.exact && p.dtype != DType::kF64 && Flops(p) > 4e11;
}

// How many plans are worth compiling, at up to a second each. cuDNN ships kernels of older
// architectures only for dilated layers, and none for a wider result, a term of another dtype, or a
// bias for each example.
int WorthCompiling(const Problem& p, bool timed) {
  constexpr double kLargeFlops = 1e10;
  constexpr int64_t kLargeBytes = 4 << 20;
  const bool is_large = p.bytes(p.result()) >= kLargeBytes;
  // The heuristics rank these badly, and all the others are on float32 copies.
  if (p.widens()) return (is_large && !IsDepthwise(p)) * (timed ? 5 : 1);
  if (!timed) return 0;
  if (IsDepthwise(p) && p.region.empty()) return 1;  // Its only good one there.
  auto is_mixed = [&](int operand) { return p.region.operands[operand].dtype != p.dtype; };
  if (std::ranges::any_of(p.region.Reads(true), is_mixed) ||
      std::ranges::any_of(p.region.Reads(false), is_mixed) || p.region.rows() > 1)
    return is_large * 2;
  return std::ranges::max(p.dilation) > 1 && Flops(p) > kLargeFlops;
}

// An ordinary layer, for which the heuristics propose the newest engines.
Problem Ordinary(Problem p) {
  constexpr int64_t kChannels = 128;
  p.x = {32, kChannels};
  p.w = {kChannels, kChannels};
  p.x.insert(p.x.begin() + 1, p.rank(), p.rank() == 1 ? 1024 : 32);
  p.y = p.x;
  if (p.region.rows() > 1) p.region.operand_rows = p.x.front();
  p.w.insert(p.w.begin() + 1, p.rank(), 3);
  p.strides = p.dilation = p.pad_low = p.pad_high = Sizes(p.rank(), 1);
  return p;
}

// On some layers the heuristics leave out the newest engine although it applies, and is up to three
// times as fast as those that they list. It then comes with an ordinary layer's settings.
std::vector<Graph::Plan> BorrowPlans(Graph& graph, const Problem& p, Device& device) {
  const auto& own = graph.proposed();
  const size_t good = std::ranges::count_if(own, &Graph::Plan::tensor_cores);
  if (good >= kMaxEngines || IsDepthwise(p) || p.exact || p.dtype == DType::kF64) return {};
  std::vector<Graph::Plan> borrowed;
  const Graph ordinary(Ordinary(p), device);
  for (const Graph::Plan& plan : ordinary.proposed() | std::views::take(kBorrowedPlans)) {
    if (plan.compiles || std::ranges::count(own, plan.name, &Graph::Plan::name)) continue;
    try {
      borrowed.push_back(graph.Borrow(ordinary, plan));
    } catch (const Failure&) {
      continue;  // It really does not apply, which is the usual case.
    }
  }
  return borrowed;
}

}  // namespace

Candidates FindEngines(const Query& query) {
  const auto& [problem, policy, stored, device, has_rivals, has_favourite] = query;
  const bool by_name = policy.names_one_engine();
  const bool wants_many = policy.autotune && !has_favourite;
  const auto graph = std::make_shared<Graph>(problem, device);
  std::vector<Graph::Plan> plans = graph->proposed();
  auto name_of = [&p = query.problem](const Graph::Plan& plan) {
    return Concat(Name(p.pass), "/", plan.name, p.region.empty() ? "" : "+fused");
  };
  const bool wants_more = by_name ? !std::ranges::count(plans, policy.engine, name_of) : wants_many;
  if (!plans.empty() && wants_more) {
    const auto borrowed = BorrowPlans(*graph, problem, device);
    plans.insert(plans.begin() + 1, borrowed.begin(), borrowed.end());
  }

  Candidates found;
  DryRun dry_run(*graph, problem, device);
  const bool has_many_groups =
      !by_name && problem.groups() > (has_rivals ? kMaxLaunchesWithRivals : kMaxLaunches);
  int with_tensor_cores = 0,
      may_compile = has_favourite ? 0 : WorthCompiling(problem, policy.autotune);
  for (const Graph::Plan& plan : plans) {
    const bool is_late = TuningLock::Seconds() > kPlanningSeconds && policy.autotune;
    if (!found.engines.empty() || (has_rivals && !by_name)) {
      if (is_late) break;
      if (TakesSeconds(plan, problem)) continue;
      if (by_name || (!wants_many && found.engines.size() >= kFewEngines)) break;
      if (plan.compiles ? !may_compile : found.engines.size() >= kMaxEngines) continue;
      // Depthwise layers have little use for tensor cores.
      if (!plan.tensor_cores && with_tensor_cores >= kEnoughTensorCoreEngines &&
          !IsDepthwise(problem))
        continue;
    }
    // The generic fused engine takes hundreds of times as long as the unfused form.
    if (!problem.region.empty() && !plan.tensor_cores) continue;
    const std::string name = name_of(plan);
    if (!policy.Admits("cudnn", name)) continue;
    if (!plan.keeps_numerics) {
      found.refusals.push_back({name, "too imprecise"});
      continue;
    }
    // A `jit`'s compiler_options may ask for determinism, and XLA does not pass them on.
    if (!plan.deterministic && (policy.deterministic || !by_name)) {
      found.refusals.push_back({name, "not deterministic"});
      continue;
    }
    const Circumstances circumstances{problem, device.real_capability, Api().GetVersion(),
                                      plan.compiles, has_rivals};
    if (!by_name && IsBanned(name, circumstances)) {
      found.refusals.push_back({name, "known to be wrong here"});
      continue;
    }
    if (has_many_groups && dry_run.MayLaunchEachGroup(plan)) {
      found.refusals.push_back({name, "launches a kernel for each group"});
      continue;
    }
    try {
      found.engines.push_back(
          std::make_unique<PlanEngine>(graph, plan, name, policy.workspace_bytes, stored));
      with_tensor_cores += plan.tensor_cores;
      may_compile -= plan.compiles && may_compile > 0;
    } catch (const Failure& failure) {
      found.refusals.push_back({name, failure.what()});
    }
  }
  return found;
}

}  // namespace jcc::cudnn
