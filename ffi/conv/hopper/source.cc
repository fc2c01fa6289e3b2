#include "region/source.h"

#include "conv/hopper/recipes.h"
#include "conv/hopper/tma.h"

namespace jcc::hopper {
namespace {

// What `Wgmma` in jit/kernels/hopper.cuh leaves open.
std::string WgmmaMacros(DType dtype, int n) {
  std::string names, operands;
  for (int i = 0; i < n / 2; ++i) {
    names += Concat(i ? ", %" : "%", i);
    operands += Concat(i ? ", " : "", "\"+f\"(accumulators[", i, "])");
  }
  const bool is_wide = dtype == DType::kF32;
  const char* type = is_wide ? ".tf32" : dtype == DType::kF16 ? ".f16" : ".bf16";
  const std::string start =
      Concat("\"wgmma.mma_async.sync.aligned.m64n", n, "k", kKBytes / ByteWidth(dtype), ".f32",
             type, type, " {", names, "}, ");
  auto input = [&](int i) { return Concat("%", n / 2 + i); };
  return Concat("#define JCC_IS_TF32 ", is_wide, "\n#define JCC_ACCUMULATORS ", operands,
                "\n#define JCC_WGMMA ", start, input(0), ", ", input(1), ", 1, 1, 1",
                is_wide ? "" : Concat(", ", input(2), ", ", input(3)),
                ";\"\n#define JCC_WGMMA_FROM_REGISTERS ", start, "{", input(0), ", ", input(1),
                ", ", input(2), ", ", input(3), "}, ", input(4), ", 1, 1, 1;\"\n");
}

}  // namespace

jit::Recipe StartRecipe(const Problem& p, const std::string& kind, const std::string& settings,
                        int n, const std::string& constants) {
  return {.name = Concat(Name(p.pass), "/kernel_hopper_", settings),
          .family = "hopper",
          .main_file = Concat("conv/hopper/kernels/", kind, ".cu"),
          .specialisation = Concat("#include \"conv/hopper/kernels/", kind, "_schedule.h\"\n",
                                   WgmmaMacros(p.dtype, n),
                                   Specialisation(p.region, p.result_dtype, p.shape(p.result())),
                                   "namespace jcc {\nusing Element = ", jit::TypeName(p.dtype),
                                   ";\nnamespace hopper {\n", constants, "}\n}\n"),
          .architecture = kArchitecture,
          .launches = {},
          .loops = true,
          .takes_pieces = CanMapPieces(p)};
}

std::string Name(Point box, int rank) {
  std::string text = Concat(box.at[0]);
  for (int axis = rank; axis > 0; --axis) text += Concat("x", box.at[axis]);
  return text;
}

}  // namespace jcc::hopper
