#include "cuda/capability.h"

#include <cstdlib>
#include <regex>

#include "base/error.h"

namespace jcc::cuda {

std::optional<int> PretendedCapability() {
  const char* text = std::getenv("JAX_CUDNN_CONV_CAPABILITY");
  if (!text || !*text) return std::nullopt;
  std::cmatch parts;
  const std::regex form(R"(\s*(?:sm_?)?([5-9]|1\d)[.,]?(\d)\s*)", std::regex::icase);
  if (!std::regex_match(text, parts, form)) {
    throw InvalidArgument(Concat("JAX_CUDNN_CONV_CAPABILITY must be a compute capability such as ",
                                 "8.0, but it is '", text, "'"));
  }
  return std::stoi(parts.str(1) + parts.str(2));
}

bool IsTf32SwitchedOff() {
  const char* text = std::getenv("NVIDIA_TF32_OVERRIDE");
  std::string word;
  std::istringstream(text ? text : "") >> word;
  return word == "0";
}

}  // namespace jcc::cuda
