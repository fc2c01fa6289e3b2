// Engines that are known to be at fault. The tuner's check would drop some of them with a warning,
// but it cannot survive a crash, and does not see a fault that depends on what has run before.
#pragma once

#include <algorithm>
#include <string_view>

#include "conv/cudnn/epilogue.h"

namespace jcc::cudnn {

// What a ban may depend on.
struct Circumstances {
  const Problem& problem;
  int capability;   // The GPU's own, whichever it pretends to have.
  size_t version;   // cuDNN's, such as 91900 for 9.19.0.
  bool compiles;    // Whether cuDNN compiles the engine at run time.
  bool has_rivals;  // Whether a kernel of ours can run the problem.
};

struct Ban {
  std::string_view engine;  // The end of its name, without the knobs. An empty one fits all.
  bool (*applies)(const Circumstances&);
};

inline bool HasUnevenPadding(const Circumstances& c) {
  return c.problem.pad_low != c.problem.pad_high;
}
inline bool Is16Bit(const Circumstances& c) { return ByteWidth(c.problem.dtype) == 2; }
inline bool Rectifies(const Circumstances& c) {
  const auto epilogue = EpilogueOf(c.problem);
  return epilogue && epilogue->rectifies;
}
inline bool OnlyAdds(const Circumstances& c) { return !c.problem.region.empty() && !Rectifies(c); }
template <int capability>
bool IsOn(const Circumstances& c) {
  return c.capability == capability;
}

// Before 9.24, a depthwise layer can be wrong after one of another size has run
// (NVIDIA/cudnn-frontend#442). NVIDIA names no engine, so none runs where our kernels can. Where
// they cannot, those go that cuDNN compiles for a layer and then keeps.
inline bool MayMixUpDepthwiseLayers(const Circumstances& c) {
  const bool is_depthwise = c.problem.inputs() == 1 && c.problem.groups() > 1;
  return c.version < 92400 && is_depthwise && (c.has_rivals || c.compiles);
}

// A ban holds for every version, until one is shown to be free of the fault: where the number has
// come to mean another engine, the race only loses a candidate.
inline constexpr Ban kBans[] = {
    // These were seen in cuDNN 9.19.
    {"wgrad/eng1", HasUnevenPadding},
    {"wgrad/eng20", HasUnevenPadding},
    // It splits its sums with no workspace for them, and its error grows with the number of splits.
    {"wgrad/eng47", Is16Bit},
    {"wgrad/eng61", Is16Bit},    // It has up to five times the error of one rounding.
    {"fprop/eng32", OnlyAdds},   // It turns minus infinity into zero.
    {"fprop/eng39", Rectifies},  // It turns a NaN into zero.

    {"", MayMixUpDepthwiseLayers},
    // They call a cuBLAS kernel that can access memory out of bounds (pytorch/pytorch#191701).
    {"/eng58", IsOn<120>},
    {"/eng63", IsOn<120>},
    // Its results vary from call to call (pytorch/pytorch#189207).
    {"fprop/eng5", IsOn<86>},
};

// A ban covers every setting of the engine's knobs, fused or not.
inline bool IsBanned(std::string_view name, const Circumstances& circumstances) {
  const std::string_view engine = name.substr(0, name.find_first_of("_+"));
  return std::ranges::any_of(kBans, [&](const Ban& ban) {
    return engine.ends_with(ban.engine) && ban.applies(circumstances);
  });
}

}  // namespace jcc::cudnn
