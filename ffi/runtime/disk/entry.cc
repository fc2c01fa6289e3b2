#include "runtime/disk/entry.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <cudnn_frontend/thirdparty/nlohmann/json.hpp>
#include <iomanip>
#include <random>
#include <regex>
#include <vector>

#include "base/error.h"
#include "build_id.h"

namespace jcc {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Trial, engine, workspace_bytes, microseconds)

// A refusal is stored as its text. An engine's name has a slash, and no space.
void to_json(nlohmann::json& json, const Refusal& refusal) { json = refusal.text(); }
void from_json(const nlohmann::json& json, Refusal& refusal) {
  const std::string text = json;
  const size_t end = text.find(": ");
  const bool is_named = end != text.npos && text.find('/') < end && text.find(' ') > end;
  refusal = is_named ? Refusal{text.substr(0, end), text.substr(end + 2)} : Refusal{"", text};
}

namespace disk {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

constexpr std::string_view kFormat = "jax_cudnn_conv tuning cache 1";

// FNV-1a, which unlike std::hash is the same everywhere. It guards against accidents only.
std::string Digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return Concat(std::hex, std::setw(16), std::setfill('0'), hash);
}

std::string Encode(const Entry& entry) {
  Json sizes = Json::object();
  std::string code;
  for (const auto& [name, bytes] : entry.code) {
    sizes[name] = bytes.size();
    code += bytes;
  }
  const Json fields = {{"key", entry.key},
                       {"engine", entry.engine},
                       {"trials", entry.trials},
                       {"refusals", entry.refusals},
                       {"code", sizes}};
  const std::string body =
      Concat(fields.dump(-1, ' ', true, Json::error_handler_t::replace), '\n', code);
  return Concat(kFormat, '\n', Digest(body), '\n', body);
}

std::string_view Take(std::string_view& rest, size_t count) {
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(taken.size());
  return taken;
}

std::string_view TakeLine(std::string_view& rest) {
  const std::string_view line = Take(rest, rest.find('\n'));
  Take(rest, 1);
  return line;
}

Entry Decode(std::string_view rest) {
  if (TakeLine(rest) != kFormat) throw Failure("it is not in this release's format");
  if (const auto digest = TakeLine(rest); digest != Digest(rest)) throw Failure("it is damaged");
  const Json fields = Json::parse(TakeLine(rest));
  Entry entry{
      fields.at("key"), fields.at("engine"), fields.at("trials"), fields.at("refusals"), {}};
  for (const auto& [name, size] : fields.at("code").items()) entry.code[name] = Take(rest, size);
  return entry;
}

// Entries hold code that the GPU runs. Whatever the umask, only the owner and the group may write.
constexpr mode_t kFileMode = 0664, kDirectoryMode = 0775;

struct Contents {
  std::string bytes;
  struct stat status;  // Of the file that was read, even if another has taken its name since.
};

Contents ReadContents(const fs::path& path) {
  if (!fs::is_regular_file(path)) throw Failure("it is not a file");
  auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rbe"));
  Contents contents;
  if (!file || fstat(fileno(file.get()), &contents.status) != 0)
    throw Failure(std::strerror(errno));
  std::string& bytes = contents.bytes;
  bytes.resize(contents.status.st_size);
  bytes.resize(std::fread(bytes.data(), 1, bytes.size(), file.get()));
  return contents;
}

void RequireTrusted(const struct stat& file, const fs::path& directory) {
  if (file.st_mode & S_IWOTH) throw Failure("it holds code, and everyone may write to it");
  const bool is_open =
      (fs::status(directory).permissions() & fs::perms::others_write) != fs::perms::none;
  if (is_open && file.st_uid != geteuid()) {
    throw Failure("it holds code, and is another user's in a directory that everyone may write to");
  }
}

void MakeDirectories(const fs::path& directory) {
  fs::path path;
  for (const fs::path& part : directory) {
    path /= part;
    if (!fs::exists(path) && mkdir(path.c_str(), kDirectoryMode) != 0 && errno != EEXIST) {
      throw Failure(std::strerror(errno));
    }
  }
}

void WriteNewFile(const fs::path& path, const std::string& bytes) {
  const int descriptor = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kFileMode);
  std::FILE* file = descriptor < 0 ? nullptr : fdopen(descriptor, "wb");
  if (!file) throw Failure(std::strerror(errno));
  const bool is_whole = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size();
  if (std::fclose(file) != 0 || !is_whole) throw Failure(std::strerror(errno));
}

}  // namespace

fs::path PathOf(const fs::path& directory, const std::string& key) {
  return directory / (Digest(key) + ".plan");
}

bool IsOurFile(const std::string& name) {
  static const std::regex ours(R"([0-9a-f]{16}\.plan(\.\d+-\d+\.tmp)?)");
  return std::regex_match(name, ours);
}

Entry ReadFile(const fs::path& path) { return Decode(ReadContents(path).bytes); }

std::optional<Entry> Read(const fs::path& directory, const std::string& key) {
  const fs::path path = PathOf(directory, key);
  if (std::error_code ignored; !fs::exists(path, ignored)) return std::nullopt;
  try {
    const Contents contents = ReadContents(path);
    RequireTrusted(contents.status, directory);
    Entry entry = Decode(contents.bytes);
    if (entry.key != key) throw Failure("it is for another layer or machine");
    return entry;
  } catch (const std::exception& error) {
    throw Failure(Concat("cannot use ", path, ": ", error.what()));
  }
}

// There is no fsync: what a crash leaves half written fails its checksum.
void Write(const fs::path& directory, const Entry& entry) {
  const fs::path path = PathOf(directory, entry.key);
  // Not the process's id, which hosts that share the directory may have in common.
  std::random_device random;
  const fs::path draft = Concat(path.native(), ".", random(), "-", random(), ".tmp");
  try {
    MakeDirectories(directory);
    WriteNewFile(draft, Encode(entry));
    fs::rename(draft, path);
  } catch (const std::exception& error) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw Failure(Concat("cannot write ", path, ": ", error.what()));
  }
}

std::string JoinKey(const std::string& request, const std::string& machine) {
  return Concat(request, "; ", machine, "; jax_cudnn_conv ", kBuildId);
}

KeyParts SplitKey(const std::string& key) {
  std::vector<std::string> parts;
  size_t start = 0;
  for (size_t end; (end = key.find("; ", start)) != key.npos; start = end + 2) {
    parts.push_back(key.substr(start, end - start));
  }
  if (parts.size() < 2) return {key, "", ""};
  return {parts.front(), parts.back(), key.substr(start)};
}

}  // namespace disk
}  // namespace jcc
