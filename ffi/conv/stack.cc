#include "conv/stack.h"

#include <algorithm>
#include <exception>
#include <map>

#include "base/arithmetic.h"
#include "base/error.h"
#include "cuda/driver.h"

namespace jcc {
namespace {

constexpr int64_t kMaxLanes = 4;

struct Lane {
  const cuda::Stream stream = cuda::MakeStream();
  const cuda::Event event = cuda::MakeEvent();
};

// A stream that joins a capture stays in it until it ends, so threads cannot share these.
Lane& ThreadsLane(int ordinal, int lane) {
  thread_local std::map<std::pair<int, int>, Lane> lanes;
  return lanes[{ordinal, lane}];
}

void Follow(CUstream leader, CUstream follower, CUevent event) {
  JCC_CUDA(EventRecord, event, leader);
  JCC_CUDA(StreamWaitEvent, follower, event, 0);
}

void* Advance(void* address, int64_t bytes) { return static_cast<char*>(address) + bytes; }

class StackEngine : public WrappedEngine {
 public:
  StackEngine(std::unique_ptr<Engine> member, const Problem& problem, const Stack& stack,
              int ordinal)
      : WrappedEngine(std::move(member)),
        problem_(problem),
        stack_(stack),
        ordinal_(ordinal),
        lane_bytes_(RoundUp(inner_->workspace_bytes(), kWorkspaceAlignment)) {}

  int64_t workspace_bytes() const override {
    return (stack_.lanes - 1) * lane_bytes_ + inner_->workspace_bytes();
  }

  // `stream` serves as the first lane.
  void Launch(CUstream stream, const Buffers& buffers) const override {
    auto side = [&](int lane) -> Lane& { return ThreadsLane(ordinal_, lane); };
    for (int lane = 1; lane < stack_.lanes; ++lane) {
      Follow(stream, side(lane).stream.get(), side(lane).event.get());
    }
    std::exception_ptr failure;
    try {
      for (int64_t i = 0; i < stack_.members; ++i) {
        const int lane = i % stack_.lanes;
        Buffers own = buffers;
        for (Tensor t : {kX, kW, kY})
          own.tensors[t] = Advance(own.tensors[t], i * problem_.bytes(t));
        own.workspace = Advance(own.workspace, lane * lane_bytes_);
        inner_->Launch(lane == 0 ? stream : side(lane).stream.get(), own);
      }
    } catch (...) {
      failure = std::current_exception();  // A capture cannot end until its lanes have rejoined.
    }
    for (int lane = 1; lane < stack_.lanes; ++lane) {
      Follow(side(lane).stream.get(), stream, side(lane).event.get());
    }
    if (failure) std::rethrow_exception(failure);
  }

 private:
  const Problem problem_;
  const Stack stack_;
  const int ordinal_;
  const int64_t lane_bytes_;
};

}  // namespace

Stack ReadStack(const Attributes& a, const Problem& p) {
  const auto [members, lanes] = Stack{a.Integer("members"), a.Integer("lanes")};
  Require(members >= 1 && members <= INT32_MAX, "members must be from 1 to 2147483647");
  Require(lanes >= 1 && lanes <= std::min(members, kMaxLanes),
          "a stack must have 1 to 4 lanes, each with a member");
  Require(members == 1 || (p.region.code.empty() && p.pieces.empty()),
          "stacks take no region, and no pieces");
  bool aligned = lanes == 1 || a.Integer("workspace_bytes") % kWorkspaceAlignment == 0;
  for (Tensor t : {kX, kW, kY}) {
    Elements({members, Elements(p.shape(t))});  // May throw.
    aligned &= members == 1 || p.bytes(t) % kTensorAlignment == 0;
  }
  Require(aligned, "a stack's members and workspaces must be aligned");
  return {members, lanes};
}

Candidates Stacked(Candidates found, const Problem& member, const Stack& stack, int ordinal) {
  if (stack.members == 1) return found;
  return Wrap<StackEngine>(std::move(found), member, stack, ordinal);
}

}  // namespace jcc
