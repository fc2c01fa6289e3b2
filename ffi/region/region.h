// A region is a small pointwise program, with what it stores and what it sums. It runs on the
// result of a pass, in that kernel's epilogue, or without a pass in a kernel of its own.
//
// Its tensors have the channels last. A row is an equal part of the first axis: an example, or all
// of them. Sums run over the positions of a row, for each channel. A region without a pass may also
// go by cells, which cells/kernels/schedule.h describes.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "region/operations.h"
#include "runtime/attributes.h"
#include "runtime/operation.h"

namespace jcc::region {

// jax_cudnn_conv/_region/region.py keeps within these.
constexpr size_t kMaxInstructions = 160, kMaxOperands = 10, kMaxColumns = 4;

// The first store has the slot of the operation's result.
constexpr size_t kFirstOperandSlot = 3, kSecondStoreSlot = kFirstOperandSlot + kMaxOperands,
                 kFirstSumSlot = kSecondStoreSlot + 1;
constexpr size_t kMaxSumResults = 3 * kMaxColumns / 2;
static_assert(kFirstSumSlot + kMaxSumResults <= kSlots);

// Its value has the instruction's number.
struct Instruction {
  enum class Kind { kInput, kOperand, kConstant, kOperator, kCellOperator };

  Kind kind;
  const Operator* op = nullptr;
  std::vector<int> arguments = {};
  int operand = 0;
  float constant = 0;
};

struct Operand {
  enum class Extent {
    kWhole,
    kByChannel,
    kByRow,   // And by channel.
    kBits,    // A mask, whose channel c is bit c % 8 of byte c / 8.
    kPooled,  // It has a value for each window and channel.
    kSpread,  // Likewise. Each goes to the tap that the operand before it names, and they add up.
    kFolded,  // It has halos, whose elements are added to those that padding would copy there.
  };

  DType dtype;
  Extent extent;

  // Whether it differs by position.
  bool is_whole() const { return extent != Extent::kByChannel && extent != Extent::kByRow; }
  bool is_mask() const { return dtype == DType::kBool || extent == Extent::kBits; }
};

// Moments are the mean and the biased variance. The remainder is what rounding took off the mean.
struct Sum {
  enum class Kind { kPlain, kMoments, kMomentsAndRemainder };

  int value;
  Kind kind;

  int columns() const { return kind == Kind::kPlain ? 1 : 2; }  // Running sums.
  int results() const { return 1 + static_cast<int>(kind); }
};

// A value that is stored is rounded before any other use.
struct Region {
  std::vector<Instruction> code;
  std::vector<Operand> operands;
  std::array<std::optional<int>, 2> stores;
  std::vector<Sum> sums;
  int64_t operand_rows = 1, sum_rows = 1;

  // Whether a pass's result is all there is to it.
  bool empty() const;
  // For each instruction, whether a store or a sum needs it.
  std::vector<bool> Live() const;
  // The operands that those read: the whole ones, or else the others.
  std::vector<int> Reads(bool whole) const;
  // Into how many rows it divides a tensor.
  int64_t rows() const;
  int columns() const;
  int cost() const;
  bool has_moments() const;
  bool reads_input() const;
  bool reads_bits() const;
  bool goes_by_cells() const;

  // These append an instruction, and return its number.
  int Input();
  int Load(Operand operand);
  int Constant(float value);
  int Apply(std::string_view name, std::vector<int> arguments);
};

// `head` runs on the input and stores one value. `tail` takes that for its own input, and so can
// run later, or in another kernel. Both keep all the operands, in their slots.
struct Halves {
  Region head, tail;
};
// The head ends at the first store, if the rest needs the input only through that.
std::optional<Halves> SplitAtStore(const Region& region);
// The head is empty.
Halves SplitAtInput(const Region& region);

// These throw InvalidArgument. The attribute "region" has an instruction between semicolons, such
// as "input; channel bfloat16; add 0 1; constant 0x0p+0; max 2 3; store 4; sum 4".
Region ReadRegion(const Attributes& attributes);
void Validate(const Region& region, DType stored, const Sizes& shape);

// The text is empty if the region is. It tells any two apart.
std::string Describe(const Region& region);

// A bit for the slot of each operand whose memory that store may take.
unsigned MayOverwrite(Region region, int store, DType stored);

// These list a call's tensors in order, for stores of that dtype and shape.
std::vector<TensorSpec> OperandSpecs(const Region& region, const Sizes& shape);
std::vector<TensorSpec> FurtherResultSpecs(const Region& region, DType stored, const Sizes& shape);

// Of the whole tensors that it reads and writes, apart from its input and its first store.
int64_t FurtherBytes(const Region& region, DType stored, const Sizes& shape);

}  // namespace jcc::region
