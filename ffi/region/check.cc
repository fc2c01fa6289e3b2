#include "region/check.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace jcc::region {

namespace {

std::vector<char> Packed(const std::vector<float>& mask) {
  std::vector<char> bytes(mask.size() / 8);
  for (size_t i = 0; i < mask.size(); ++i) bytes[i / 8] |= (mask[i] != 0) << i % 8;
  return bytes;
}

}  // namespace

HostRegion::HostRegion(const Region& region, DType stored, const Sizes& shape, int64_t period)
    : region_(region), stored_(stored), shape_(shape) {
  bool has_specials = false;
  for (const Operand& operand : region.operands) {
    const size_t slot = kFirstOperandSlot + patterns_.size();
    std::vector<float> values = CheckValues(
        slot, operand.is_whole() ? std::min(period * shape.back(), Elements(shape)) : 0);
    if (operand.extent == Operand::Extent::kBits) values.resize(values.size() / 8 * 8);
    if (operand.is_mask()) {
      for (float& value : values) value = value > 0;
    } else if (!operand.is_whole() && !period && !std::exchange(has_specials, true)) {
      values[1] = NAN, values[2] = INFINITY, values[3] = -INFINITY;
    }
    patterns_.push_back(std::move(values));
  }
}

void HostRegion::FillOperands(ReferenceCheck& check) const {
  for (size_t i = 0; i < patterns_.size(); ++i) {
    const auto [dtype, extent] = region_.operands[i];
    check.operands[kFirstOperandSlot + i].pattern =
        extent == Operand::Extent::kBits ? Packed(patterns_[i]) : Encode(patterns_[i], dtype);
  }
}

std::vector<Interval> HostRegion::Evaluate(int64_t index, Interval input) const {
  const int64_t channel = index % shape_.back();
  const int64_t row = index / (Elements(shape_) / region_.operand_rows);
  std::vector<Interval> values;
  for (const auto& [kind, op, arguments, operand, constant] : region_.code) {
    Interval value{constant, constant};
    // An engine may store the input, and run the region afterwards.
    if (kind == Instruction::Kind::kInput) value = Rounded(input, stored_);
    if (kind == Instruction::Kind::kOperand) {
      const int64_t places[] = {index, channel, row * shape_.back() + channel, index};
      const std::vector<float>& pattern = patterns_[operand];
      value.low = value.high =
          pattern[places[static_cast<int>(region_.operands[operand].extent)] % pattern.size()];
    }
    if (op) {
      auto at = [&](size_t i) { return values[arguments[i < arguments.size() ? i : 0]]; };
      value = Apply(*op, at(0), at(1), at(2));
    }
    const bool is_stored = std::ranges::count(region_.stores, static_cast<int>(values.size()));
    values.push_back(is_stored ? Rounded(value, stored_) : value);
  }
  return values;
}

void HostRegion::AddStores(ReferenceCheck& check, size_t slot, int64_t index,
                           Interval input) const {
  const std::vector<Interval> values = Evaluate(index, input);
  if (region_.stores[0]) AddSample(check, slot, index, values[*region_.stores[0]]);
  if (region_.stores[1]) AddSample(check, kSecondStoreSlot, index, values[*region_.stores[1]]);
}

void HostRegion::AddSums(ReferenceCheck& check, int64_t row, int64_t channel,
                         const std::vector<Alike>& positions) const {
  std::vector<std::vector<Terms>> terms(region_.sums.size());
  for (const Alike& alike : positions) {
    const auto values = Evaluate(alike.position * shape_.back() + channel, alike.input);
    for (size_t i = 0; i < terms.size(); ++i)
      terms[i].push_back({alike.count, values[region_.sums[i].value]});
  }
  AddSumSamples(check, region_, row * shape_.back() + channel, terms);
}

}  // namespace jcc::region
