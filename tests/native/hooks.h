// The submodule `_native.hooks`, which only an editable install builds. It is linked into
// `_native`, because several hooks read or change that module's state. Most need no GPU.
#pragma once

#include <nanobind/nanobind.h>

namespace jcc {

void DefineTestHooks(nanobind::module_& m);

// The tuner's search and the plan cache, on engines and plans that a test makes up.
void DefineStandIns(nanobind::module_& m);

}  // namespace jcc
