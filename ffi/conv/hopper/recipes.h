// Dense layers on the H100 and H200.
#pragma once

#include "conv/family.h"

namespace jcc::hopper {

extern const Family kFamily;

}  // namespace jcc::hopper
