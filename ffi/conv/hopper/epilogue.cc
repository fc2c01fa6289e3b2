#include "conv/hopper/epilogue.h"

#include <algorithm>

namespace jcc::hopper {
namespace {

// The head is unrolled over up to 192 accumulators, and keeps its small operands beside them.
constexpr int kMaxHeadCost = 32;
constexpr size_t kFewSmallOperands = 2;

region::Halves Split(const region::Region& r) {
  const auto halves = region::SplitAtStore(r);
  auto is_mask = [&](int operand) { return r.operands[operand].is_mask(); };
  const bool suits =
      halves && halves->head.cost() <= kMaxHeadCost &&
      std::ranges::none_of(halves->head.Reads(true), is_mask) &&
      (halves->tail.empty() || halves->head.Reads(false).size() <= kFewSmallOperands);
  return suits ? *halves : region::SplitAtInput(r);
}

}  // namespace

std::optional<Epilogue> EpilogueOf(const Problem& p) {
  const region::Region& r = p.region;
  Epilogue e{Split(r), r.Reads(true), std::vector<int>(r.operands.size())};
  if (e.loaded.size() > kMaxWholeOperands) return std::nullopt;
  const std::vector<int> of_tail = e.halves.tail.Reads(true);
  // A store overwrites an operand that its own thread has read for the last time.
  bool is_first_free = true;
  for (int operand : e.loaded) {
    if (r.operands[operand].is_mask()) {
      const int in_a_byte = r.operands[operand].extent == region::Operand::Extent::kBits ? 8 : 1;
      if (p.shape(p.result()).back() % (in_a_byte * kTensorAlignment)) return std::nullopt;
      e.room_of[operand] = e.masks++;
    } else if (r.operands[operand].dtype != p.result_dtype) {
      return std::nullopt;
    } else if (is_first_free && !std::ranges::count(of_tail, operand)) {
      is_first_free = false;
    } else {
      e.room_of[operand] = e.rooms++;
    }
  }
  if (r.stores[1]) e.second_room = 1, e.rooms = std::max(e.rooms, 2);
  return e;
}

}  // namespace jcc::hopper
