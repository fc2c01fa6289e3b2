#include "region/cells/operation.h"

#include "base/error.h"
#include "jit/schedule.h"

namespace jcc::region::cells {
namespace {

class CellOperation : public Operation {
 public:
  explicit CellOperation(const Task& task) : task_(task) {}

  std::string Describe() const override {
    return Concat("cells of ", Name(task_.dtype), " ", Format(task_.shape),
                  region::Describe(task_.region));
  }
  std::string Details() const override { return Initializer(task_.geometry); }

  std::vector<TensorSpec> Tensors() const override {
    const Region& r = task_.region;
    std::vector<TensorSpec> specs = OperandSpecs(r, task_.shape);
    for (int i = 0; const Operand& operand : r.operands) {
      if (TensorSpec& spec = specs[i++]; operand.is_whole())
        spec.shape = task_.ShapeOf(Task::GridOf(operand));
    }
    for (int i = 0; i < 2 && r.stores[i]; ++i) {
      const Grid grid = task_.GridOf(*r.stores[i]);
      specs.push_back({i ? kSecondStoreSlot : task_.slot, "a result", task_.DTypeOf(*r.stores[i]),
                       task_.ShapeOf(grid), true,
                       grid == Grid::kWhole ? MayOverwrite(r, i, task_.dtype) : 0});
      if (task_.Is(*r.stores[i], "pack"))
        specs.back().shape.back() /= 8, specs.back().may_overwrite = 0;
    }
    for (const TensorSpec& spec : FurtherResultSpecs(r, task_.dtype, task_.shape)) {
      if (spec.slot >= kFirstSumSlot) specs.push_back(spec);
    }
    return specs;
  }

  std::vector<jit::Recipe> Recipes(const Target&, const Policy&) const override {
    return cells::Recipes(task_);
  }

  ReferenceCheck Check() const override { return CheckOfStores(task_); }
  std::optional<ReferenceCheck> SumsCheck() const override {
    return task_.region.sums.empty() ? std::nullopt : std::optional(CheckOfSums(task_));
  }

 private:
  const Task task_;
};

}  // namespace

std::shared_ptr<const Operation> OperationOf(const Task& task) {
  return std::make_shared<CellOperation>(task);
}

}  // namespace jcc::region::cells
