// Compiles kernels in the background, on most of the cores.
#pragma once

#include <functional>
#include <future>
#include <string>

#include "jit/recipe.h"

namespace jcc::jit {

// Stands for kernels that nobody waits for yet. They compile when no others do, on half the cores.
class HeadStart {
 public:
  HeadStart() = default;
  HeadStart(const HeadStart&) = delete;
  HeadStart& operator=(const HeadStart&) = delete;
  // Drops the kernels that have neither begun to compile nor been hurried.
  ~HeadStart();

  // Moves these kernels to the ordinary queue.
  void Hurry() const;
};

// The machine code, or the compiler's failure.
std::future<std::string> CompileLater(const Recipe& recipe, int capability,
                                      const HeadStart* head_start = nullptr);

// Runs a short job in a compiling thread, ahead of all early kernels. It is skipped at exit.
void RunSoon(std::function<void()> job);

// Must be called before the process exits, which would pull the compiler from under its threads.
// From then on, only callers compile.
void StopCompiling();

}  // namespace jcc::jit
