#include "runtime/request.h"

#include <cstdlib>
#include <fstream>
#include <map>
#include <regex>
#include <sstream>

#include "base/error.h"
#include "runtime/disk/directory.h"

namespace jcc {
namespace {

Policy ReadPolicy(const Attributes& a) {
  const bool deterministic = a.Integer("deterministic") || XlaIsDeterministic();
  Policy policy{.autotune = a.Integer("autotune") && !deterministic,
                .deterministic = deterministic,
                .engine = a.String("engine"),
                .workspace_bytes = a.Integer("workspace_bytes")};
  Require(policy.workspace_bytes >= 0, "the workspace size must not be negative");
  return policy;
}

std::string KeyOf(const Operation& operation, const Policy& policy) {
  // The binding stops compiling when a field is added, so that none is left out.
  const auto& [autotune, deterministic, engine, workspace_bytes] = policy;
  return Concat(operation.Describe(), "; ", operation.Details(), "; autotune ", autotune,
                ", deterministic ", deterministic, ", engine ", engine, ", workspace ",
                workspace_bytes);
}

}  // namespace

Request ReadRequest(Reader read, const Attributes& attributes) {
  const auto operation = read(attributes);
  const Policy policy = ReadPolicy(attributes);
  const std::string cache = attributes.Has("cache") ? attributes.String("cache") : "";
  return {operation, policy, KeyOf(*operation, policy), disk::FindDirectory(cache)};
}

bool AsksForDeterminism(const std::string& flags) {
  std::stringstream text(flags);
  const size_t start = flags.find_first_not_of(" \t\r\n");
  if (start != std::string::npos && flags[start] != '-') {
    text.str("");
    text << std::ifstream(flags).rdbuf();
  }
  static const std::regex flag(
      R"(--xla_gpu_(deterministic_ops|exclude_nondeterministic_ops)(?:=['"]?(\w+)['"]?)?)");
  static const std::regex yes("|true|1", std::regex::icase);
  std::map<std::string, bool> is_set;  // Of two mentions, the later holds.
  for (std::string word; text >> word;) {
    if (std::smatch match; std::regex_match(word, match, flag)) {
      is_set[match[1]] = std::regex_match(match[2].str(), yes);
    }
  }
  return is_set["deterministic_ops"] || is_set["exclude_nondeterministic_ops"];
}

bool XlaIsDeterministic() {
  const char* flags = std::getenv("XLA_FLAGS");
  static const bool deterministic = flags && AsksForDeterminism(flags);
  return deterministic;
}

}  // namespace jcc
