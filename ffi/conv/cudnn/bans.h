// Engines that are known to give wrong results. The tuner's check would drop them too, but with a
// warning, and only when there is memory to run it.
#pragma once

#include <algorithm>
#include <string_view>

#include "conv/problem.h"

namespace jcc::cudnn {

// Each was seen in cuDNN 9.19. It holds for every version, until one is shown to be free of the
// fault: where the number has come to mean another engine, the race only loses a candidate.
struct Ban {
  std::string_view engine;
  bool (*applies)(const Problem&);
};

inline bool HasUnevenPadding(const Problem& p) { return p.pad_low != p.pad_high; }
inline bool Is16Bit(const Problem& p) { return ByteWidth(p.dtype) == 2; }
inline bool OnlyAdds(const Problem& p) {
  return p.epilogue.bias && p.epilogue.activation == Activation::kNone;
}
inline bool RectifiesFloat32(const Problem& p) {
  return p.dtype == DType::kF32 && p.epilogue.activation == Activation::kRelu;
}

inline constexpr Ban kBans[] = {
    {"wgrad/eng1", HasUnevenPadding},
    {"wgrad/eng20", HasUnevenPadding},
    // It splits its sums with no workspace for them, and its error grows with the number of splits.
    {"wgrad/eng47", Is16Bit},
    {"fprop/eng32", OnlyAdds},          // It turns minus infinity into zero.
    {"fprop/eng39", RectifiesFloat32},  // It turns a NaN into zero.
};

// A ban covers every setting of the engine's knobs, which follow an underscore in `name`.
inline bool IsBanned(std::string_view name, const Problem& problem) {
  return std::ranges::any_of(kBans, [&](const Ban& ban) {
    return name.substr(0, name.find('_')) == ban.engine && ban.applies(problem);
  });
}

}  // namespace jcc::cudnn
