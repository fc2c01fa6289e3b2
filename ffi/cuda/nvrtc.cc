#include "cuda/nvrtc.h"

#include <dlfcn.h>
#include <nvrtc.h>

#include <algorithm>
#include <filesystem>
#include <memory>
#include <regex>

#include "base/counters.h"
#include "base/error.h"
#include "base/shared_library.h"
#include "cuda/driver.h"

namespace jcc::cuda {
namespace {

struct Nvrtc {
  const SharedLibrary library;

  JCC_SYMBOL(CompileProgram, nvrtcCompileProgram);
  JCC_SYMBOL(CreateProgram, nvrtcCreateProgram);
  JCC_SYMBOL(DestroyProgram, nvrtcDestroyProgram);
  JCC_SYMBOL(GetCUBIN, nvrtcGetCUBIN);
  JCC_SYMBOL(GetCUBINSize, nvrtcGetCUBINSize);
  JCC_SYMBOL(GetErrorString, nvrtcGetErrorString);
  JCC_SYMBOL(GetNumSupportedArchs, nvrtcGetNumSupportedArchs);
  JCC_SYMBOL(GetPTX, nvrtcGetPTX);
  JCC_SYMBOL(GetPTXSize, nvrtcGetPTXSize);
  JCC_SYMBOL(GetProgramLog, nvrtcGetProgramLog);
  JCC_SYMBOL(GetProgramLogSize, nvrtcGetProgramLogSize);
  JCC_SYMBOL(GetSupportedArchs, nvrtcGetSupportedArchs);
  JCC_SYMBOL(Version, nvrtcVersion);

  int major = 0, minor = 0;

  // NVRTC opens its companion library by name, and some of its wheels give the loader no path to
  // it. If it is not beside NVRTC either, compiling says so.
  explicit Nvrtc(std::initializer_list<const char*> sonames) : library(sonames) {
    Dl_info self;
    if (Version(&major, &minor) != NVRTC_SUCCESS ||
        !dladdr(reinterpret_cast<void*>(Version), &self))
      return;
    const std::string name = Concat("libnvrtc-builtins.so.", major, ".", minor);
    dlopen(std::filesystem::path(self.dli_fname).replace_filename(name).c_str(), RTLD_NOW);
  }

  void Check(nvrtcResult result) const {
    if (result != NVRTC_SUCCESS) throw Failure(Concat("NVRTC: ", GetErrorString(result)));
  }

  std::string Read(nvrtcProgram program, auto get_size, auto get) const {
    size_t size;
    Check(get_size(program, &size));
    std::string bytes(size, '\0');
    Check(get(program, bytes.data()));
    return bytes;
  }

  // The newest compute capability that NVRTC knows, up to the given one.
  int Nearest(int capability) const {
    int count;
    Check(GetNumSupportedArchs(&count));
    std::vector<int> known(count);
    Check(GetSupportedArchs(known.data()));
    const auto beyond = std::ranges::upper_bound(known, capability);  // They come in order.
    if (beyond != known.begin()) return beyond[-1];
    throw Failure(Concat("NVRTC ", major, ".", minor, " does not support sm_", capability));
  }
};

std::optional<int> DriverVersion() {
  try {
    int version;
    JCC_CUDA(DriverGetVersion, &version);
    return version;
  } catch (const Failure&) {
    return std::nullopt;  // Nothing will run here.
  }
}

// PyTorch may have loaded another major version than JAX.
const Nvrtc& NvrtcFor(int capability) {
  static const std::optional<int> driver = DriverVersion();
  if (SuitsCuda13(driver, capability)) {
    static const Nvrtc* either = new Nvrtc({"libnvrtc.so.13", "libnvrtc.so.12"});
    return *either;
  }
  static const Nvrtc* older = new Nvrtc({"libnvrtc.so.12"});
  return *older;
}

}  // namespace

bool SuitsCuda13(std::optional<int> driver_version, int capability) {
  return driver_version.value_or(13000) >= 13000 && capability >= 75;
}

std::string LabelPtxFor(int driver_version, std::string ptx) {
  // CUDA 12.0 has PTX 8.0, and CUDA 13.0 has 9.0. Each minor release but 12.6 brought the next.
  const int major = driver_version / 1000, minor = driver_version % 1000 / 10;
  const std::pair newest(major - 4, major == 12 && minor >= 6 ? minor - 1 : minor);
  std::smatch parts;
  static const std::regex directive(R"(\n\.version (\d+)\.(\d+))");
  if (!std::regex_search(ptx, parts, directive)) throw Failure("NVRTC's PTX has no version");
  if (std::pair(std::stoi(parts[1]), std::stoi(parts[2])) <= newest) return ptx;
  return ptx.replace(parts.position(), parts.length(),
                     Concat("\n.version ", newest.first, ".", newest.second));
}

std::optional<std::string> WhyNoCompiler(int capability) {
  try {
    NvrtcFor(capability);
    return std::nullopt;
  } catch (const Failure& failure) {
    return failure.what();
  }
}

std::string Compile(const std::string& main, const std::vector<SourceFile>& files, int capability,
                    bool is_specific) {
  ++counters::compilations;
  const Nvrtc& nvrtc = NvrtcFor(capability);
  std::vector<const char*> names, texts;
  for (const SourceFile& file : files) {
    names.push_back(file.name.c_str());
    texts.push_back(file.text.c_str());
  }
  nvrtcProgram program;
  nvrtc.Check(nvrtc.CreateProgram(&program, Concat("#include \"", main, "\"\n").c_str(), "main.cu",
                                  files.size(), texts.data(), names.data()));
  auto destroy = [&](nvrtcProgram owned) { nvrtc.DestroyProgram(&owned); };
  const std::unique_ptr<std::remove_pointer_t<nvrtcProgram>, decltype(destroy)> owner(program,
                                                                                      destroy);

  const int nearest = is_specific ? capability : nvrtc.Nearest(capability);
  const bool as_ptx = !is_specific && (nearest < capability || PretendedCapability());
  const std::string architecture =
      Concat("--gpu-architecture=", as_ptx ? "compute_" : "sm_", nearest, is_specific ? "a" : "");
  std::vector<const char*> options = {architecture.c_str(), "--std=c++20",
                                      "--device-as-default-execution-space", "--no-source-include"};
  // NVRTC parses one program at a time, and this spares it a fifth of that.
  if (std::pair(nvrtc.major, nvrtc.minor) >= std::pair(12, 4)) options.push_back("--minimal");
  const nvrtcResult result = nvrtc.CompileProgram(program, options.size(), options.data());
  if (result != NVRTC_SUCCESS) {
    const std::string log = nvrtc.Read(program, nvrtc.GetProgramLogSize, nvrtc.GetProgramLog);
    throw Failure(Concat("NVRTC: ", nvrtc.GetErrorString(result), ": ", log.c_str()));
  }
  if (!as_ptx) return nvrtc.Read(program, nvrtc.GetCUBINSize, nvrtc.GetCUBIN);
  const std::string ptx = nvrtc.Read(program, nvrtc.GetPTXSize, nvrtc.GetPTX);
  const std::optional<int> driver = DriverVersion();
  return driver ? LabelPtxFor(*driver, ptx) : ptx;
}

}  // namespace jcc::cuda
