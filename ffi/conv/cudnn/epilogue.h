// The regions that cuDNN has precompiled engines for: a bias, perhaps a residual, perhaps relu.
#pragma once

#include <optional>

#include "conv/problem.h"

namespace jcc::cudnn {

struct Epilogue {
  int bias;  // These two are operands of the region.
  std::optional<int> residual;
  bool rectifies;
};

// Returns nothing unless the problem's region is one of those.
inline std::optional<Epilogue> EpilogueOf(const Problem& p) {
  using region::Instruction;
  const region::Region& r = p.region;
  if (r.empty() || !r.sums.empty() || r.stores[1] || p.exact) return std::nullopt;
  auto is = [](const Instruction& at, std::string_view name) {
    return at.op && at.op->name == name;
  };
  // Steps back over an operation with an argument that `suits`, and returns that argument.
  const Instruction* last = &r.code[*r.stores[0]];
  auto peel = [&](std::string_view name, auto suits) -> const Instruction* {
    for (int side = 0; side < 2 && is(*last, name); ++side) {
      const Instruction& argument = r.code[last->arguments[side]];
      if (!suits(argument)) continue;
      last = &r.code[last->arguments[1 - side]];
      return &argument;
    }
    return nullptr;
  };
  const bool rectifies = peel("max", [](const Instruction& at) {
    return at.kind == Instruction::Kind::kConstant && at.constant == 0;
  });
  std::optional<int> terms[2];
  while (const Instruction* term = peel("add", [&](const Instruction& at) {
           return at.kind == Instruction::Kind::kOperand && !r.operands[at.operand].is_mask() &&
                  !terms[r.operands[at.operand].is_whole()];
         })) {
    terms[r.operands[term->operand].is_whole()] = term->operand;
  }
  if (!terms[0] || last->kind != Instruction::Kind::kInput) return std::nullopt;
  return Epilogue{*terms[0], terms[1], rectifies};
}

}  // namespace jcc::cudnn
