#include "runtime/disk/directory.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <vector>

#include "runtime/disk/entry.h"

namespace jcc::disk {
namespace {

struct Directories {
  std::mutex mutex;
  std::map<std::string, std::string> by_token;
};

// The table is never destroyed, because XLA's threads may outlive static objects.
Directories& TheDirectories() {
  static Directories* directories = new Directories;
  return *directories;
}

}  // namespace

void SetDirectory(const std::string& token, std::string directory) {
  auto& [mutex, by_token] = TheDirectories();
  const std::lock_guard lock(mutex);
  by_token[token] = std::move(directory);
}

std::string FindDirectory(const std::string& token) {
  auto& [mutex, by_token] = TheDirectories();
  const std::lock_guard lock(mutex);
  return by_token[by_token.contains(token) ? token : ""];
}

namespace fs = std::filesystem;

void Touch(const fs::path& entry) {
  std::error_code ignored;
  fs::last_write_time(entry, fs::file_time_type::clock::now(), ignored);
}

// Other processes may write and prune meanwhile, so any file can be gone at any step.
void Prune(const fs::path& directory, uintmax_t max_bytes) {
  struct File {
    fs::path path;
    uintmax_t bytes;
    fs::file_time_type used;
  };
  std::vector<File> files;
  uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; it != end; it.increment(error)) {
    if (!IsOurFile(it->path().filename())) continue;
    const uintmax_t bytes = it->file_size(error);
    if (error) continue;
    files.push_back({it->path(), bytes, it->last_write_time(error)});
    total += bytes;
  }
  std::ranges::sort(files, {}, &File::used);
  for (const File& file : files) {
    if (total <= max_bytes) break;
    fs::remove(file.path, error);
    if (!error) total -= file.bytes;
  }
}

}  // namespace jcc::disk
