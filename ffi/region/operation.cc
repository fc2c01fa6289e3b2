#include "region/operation.h"

#include <algorithm>
#include <random>

#include "base/arithmetic.h"
#include "base/error.h"
#include "region/cells/operation.h"
#include "region/check.h"
#include "region/migration.h"

namespace jcc::region {
namespace {

// Exported programs store the attributes, so their meaning may change only with this number.
// Version 3 is the first with a region, and 4 the first whose region may go by cells.
constexpr int64_t kVersion = 4;
constexpr size_t kResultSlot = 0;
constexpr int kSamples = 48;
// With operands that repeat so soon, the host can add up any number of positions.
constexpr int64_t kPeriod = 61;

// That kernel is compiled for each shape, which makes it the faster one for mere pointwise work.
bool TakesCellKernel(const Region& region) {
  return region.goes_by_cells() || (region.sums.empty() && !region.reads_bits());
}

class RegionOperation : public Operation {
 public:
  explicit RegionOperation(Separate separate) : separate_(std::move(separate)) {}

  std::string Describe() const override {
    return Concat("sums over ", Name(separate_.dtype), " ", Format(separate_.shape),
                  region::Describe(separate_.region));
  }
  std::string Details() const override { return ""; }

  std::vector<TensorSpec> Tensors() const override {
    const auto& [region, dtype, shape, slot] = separate_;
    std::vector<TensorSpec> specs = OperandSpecs(region, shape);
    if (region.stores[0])
      specs.push_back({slot, "the result", dtype, shape, true, MayOverwrite(region, 0, dtype)});
    std::ranges::copy(FurtherResultSpecs(region, dtype, shape), std::back_inserter(specs));
    return specs;
  }

  // Its one kernel serves many shapes, and so is compiled once for them all.
  std::vector<jit::Recipe> Recipes(const Target&, const Policy&) const override { return {}; }
  Candidates FindCandidates(const Policy& policy, const Binaries&, const Code& stored,
                            Device& device) const override {
    return FindEngine(separate_, policy, stored, device);
  }

  ReferenceCheck Check() const override {
    const auto& [region, dtype, shape, slot] = separate_;
    const HostRegion host(region, dtype, shape, kPeriod);
    ReferenceCheck check;
    host.FillOperands(check);
    std::mt19937_64 random;
    for (int64_t i = 0, all = Elements(shape); i < kSamples; ++i)
      host.AddStores(check, slot, i == 0 ? 0 : i == 1 ? all - 1 : random() % all, {});
    AddSums(check, host, 0, 0);
    AddSums(check, host, region.sum_rows - 1, shape.back() - 1);
    return check;
  }

 private:
  void AddSums(ReferenceCheck& check, const HostRegion& host, int64_t row, int64_t channel) const {
    const int64_t pieces = separate_.region.rows() / separate_.region.sum_rows;
    const int64_t positions = separate_.positions();
    std::vector<Alike> alike;
    for (int64_t piece = row * pieces; piece < (row + 1) * pieces; ++piece) {
      for (int64_t i = 0; i < std::min(kPeriod, positions); ++i)
        alike.push_back({CeilDiv(positions - i, kPeriod), piece * positions + i, {}});
    }
    host.AddSums(check, row, channel, alike);
  }

  const Separate separate_;
};

}  // namespace

Separate ReadSeparate(const Attributes& a) {
  const int64_t version = a.Integer("version");
  if (version < 1 || version > kVersion) {
    throw InvalidArgument(Concat("the call has version ", version, ", but this library reads 1 to ",
                                 kVersion, ". Upgrade jax_cudnn_conv."));
  }
  const DType dtype = ParseDType(a.String("dtype"));
  const Separate t{version < 3 ? MigrateNormSums(a, dtype) : ReadRegion(a), dtype,
                   a.Integers("shape"), kResultSlot};
  Require((t.region.stores[0] || !t.region.sums.empty()) && !t.region.reads_input(),
          "a region without a pass must have a store or a sum, and no input");
  Require(t.shape.size() >= 2 && std::ranges::min(t.shape) >= 1 &&
              std::max(t.shape.front(), t.shape.back()) <= INT32_MAX && Elements(t.shape),
          "the shape must have rows and channels, and no size of 0");
  Validate(t.region, t.dtype, t.shape);
  return t;
}

std::shared_ptr<const Operation> ReadOperation(const Attributes& attributes) {
  const Separate separate = ReadSeparate(attributes);
  if (TakesCellKernel(separate.region)) return cells::OperationOf({separate, attributes});
  return std::make_shared<RegionOperation>(separate);
}

int64_t ReadWorkspace(const Attributes& attributes) {
  const Separate separate = ReadSeparate(attributes);
  return TakesCellKernel(separate.region) ? cells::Workspace({separate, attributes})
                                          : Workspace(separate);
}

}  // namespace jcc::region
