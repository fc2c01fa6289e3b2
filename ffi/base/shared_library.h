// NVIDIA's libraries are opened at run time, so that one build loads with or without them.
#pragma once

#include <dlfcn.h>

#include <initializer_list>
#include <string>

#include "base/error.h"

namespace jcc {

// Stays loaded for the life of the process, like the copy that JAX holds.
class SharedLibrary {
 public:
  // Takes the first of `sonames` that JAX has already loaded, or else the first that loads. Throws
  // the loader's reason.
  SharedLibrary(std::initializer_list<const char*> sonames) {
    std::string reasons;
    for (int flags : {RTLD_NOW | RTLD_NOLOAD, RTLD_NOW}) {
      for (const char* soname : sonames) {
        soname_ = soname;
        if ((handle_ = dlopen(soname, flags))) return;
        if (flags == RTLD_NOW) reasons += Concat(reasons.empty() ? "" : "; ", dlerror());
      }
    }
    throw Failure(Concat("cannot load a library: ", reasons));
  }

  void* handle() const { return handle_; }

  template <typename Function>
  Function* Symbol(const char* name) const {
    return reinterpret_cast<Function*>(Find(name));
  }

 private:
  void* Find(const char* name) const {
    void* symbol = dlsym(handle_, name);
    if (!symbol) throw Failure(Concat(soname_, " is too old: it has no ", name));
    return symbol;
  }

  std::string soname_;
  void* handle_ = nullptr;
};

// Declares a member that points at a function of `library`, typed by the function's own header.
#define JCC_SYMBOL(member, function) \
  decltype(::function)* member = library.Symbol<decltype(::function)>(#function)

}  // namespace jcc
