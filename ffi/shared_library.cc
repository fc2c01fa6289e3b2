#include "shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "error.h"

namespace jcc {

SharedLibrary::SharedLibrary(std::string soname)
    : soname_(std::move(soname)), handle_(dlopen(soname_.c_str(), RTLD_NOW)) {
  if (!handle_) throw Failure(Concat("cannot load ", soname_, ": ", dlerror()));
}

void* SharedLibrary::Find(const char* name) const {
  void* symbol = dlsym(handle_, name);
  if (!symbol) throw Failure(Concat(soname_, " is too old: it has no ", name));
  return symbol;
}

}  // namespace jcc
