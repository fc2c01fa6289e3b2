// One file of the tuning cache. docs/deployment.md describes the format.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "runtime/engine.h"
#include "runtime/plan.h"

namespace jcc::disk {

struct Entry {
  std::string key;
  std::string engine;
  std::vector<Trial> trials;
  std::vector<Refusal> refusals;
  Code code;
};

std::filesystem::path PathOf(const std::filesystem::path& directory, const std::string& key);

// Whether it names an entry, or a draft that a killed process left.
bool IsOurFile(const std::string& name);

// Throws if it cannot be read, is damaged or is in another format.
Entry ReadFile(const std::filesystem::path& path);

// Returns nothing if there is no such file. Throws Failure if it is damaged, holds something else,
// or could have been written by anyone.
std::optional<Entry> Read(const std::filesystem::path& directory, const std::string& key);

// Readers and other writers see a whole file or none. Throws Failure.
void Write(const std::filesystem::path& directory, const Entry& entry);

// An entry's key is text with semicolons between its parts. `machine` names the GPU and NVIDIA's
// libraries. Our own version is added here.
std::string JoinKey(const std::string& request, const std::string& machine);

struct KeyParts {
  std::string operation, machine, library;
};
// Splits a key of this release or an earlier one. Any other text is all `operation`.
KeyParts SplitKey(const std::string& key);

}  // namespace jcc::disk
