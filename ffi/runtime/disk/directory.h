// The tuning cache's directory: where it lies, and its size. A call names no path, which would
// travel with an exported program to machines where it means something else. It may name a token
// that this process has given out.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace jcc::disk {

// The empty token stands for the process's default. An empty directory switches the cache off.
void SetDirectory(const std::string& token, std::string directory);

// The default, for a token of another process.
std::string FindDirectory(const std::string& token);

inline constexpr uintmax_t kMaxCacheBytes = uintmax_t{512} << 20;

// Marks an entry as used now, if the cache may be written.
void Touch(const std::filesystem::path& entry);

// Deletes the least recently used entries and drafts until the rest fit. It leaves other files
// alone, and passes over what it cannot delete.
void Prune(const std::filesystem::path& directory, uintmax_t max_bytes = kMaxCacheBytes);

}  // namespace jcc::disk
