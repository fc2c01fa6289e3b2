"""NVRTC, except that it refuses some of our kernels."""

import os
import subprocess

from .support import load_nvrtc

_SOURCE = r"""
#include <dlfcn.h>
#include <string.h>
using Function = int (*)(void*, void*, void*, void*, void*, void*);
#define REAL(name) ((Function)dlsym(dlopen(PATH, 2), #name))
#define ARGUMENTS void *a, void *b, void *c, void *d, void *e, void *f
#define FORWARD(name) extern "C" int name(ARGUMENTS) { return REAL(name)(a, b, c, d, e, f); }
FORWARD(nvrtcCompileProgram) FORWARD(nvrtcDestroyProgram) FORWARD(nvrtcGetCUBIN)
FORWARD(nvrtcGetCUBINSize) FORWARD(nvrtcGetProgramLog) FORWARD(nvrtcGetProgramLogSize)
FORWARD(nvrtcVersion) FORWARD(nvrtcGetPTX) FORWARD(nvrtcGetPTXSize)
FORWARD(nvrtcGetNumSupportedArchs) FORWARD(nvrtcGetSupportedArchs)
extern "C" const char* nvrtcGetErrorString(int) { return "failed"; }
extern "C" int nvrtcCreateProgram(ARGUMENTS) {
  return strstr((char*)b, WORD) ? 1 : REAL(nvrtcCreateProgram)(a, b, c, d, e, f);
}
"""


def nvrtc_that_refuses(word, folder):
    """Builds a library for LD_PRELOAD. It refuses the kernels that have `word` in the path of their
    main file."""
    real, picky = load_nvrtc(), folder / "libnvrtc.so.13"
    flags = ["-shared", "-fPIC", "-Wl,-soname,libnvrtc.so.13", "-xc++", "-", "-o", picky]
    command = [os.environ.get("CXX", "c++"), f'-DPATH="{real}"', f'-DWORD="{word}"', *flags]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return " ".join(map(str, (picky, *real.parent.glob("libnvrtc-builtins.so.*"))))
