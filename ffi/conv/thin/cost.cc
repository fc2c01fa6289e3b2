#include <algorithm>
#include <cmath>

#include "conv/thin/schedules.h"

namespace jcc::thin {

void Work::AddCopy(const Patch& patch, int element_bytes, double times) {
  const double copies = times * patch.lines() * patch.row_vectors();
  const double bytes = copies * patch.vector * element_bytes;
  // The L2 cache sends whole sectors of 32 bytes.
  const int stretch = patch.channels * element_bytes;
  const bool is_contiguous = patch.channels == patch.pixel && patch.grain[2] == 1;
  l2_bytes += is_contiguous ? bytes : bytes * (Padded(stretch, 32) + 16) / stretch;
  if (!is_contiguous && stretch < kBankBytes) memory_factor = stretch < 64 ? 1.5 : 1.25;
  instructions += (patch.lines() > patch.extent[1] || patch.lines() == 1 ? 16 : 8) * copies / kWarp;
  wavefronts += 2 * std::max(bytes / kBankBytes, copies / kWarp);
}

int ResidentBlocks(int threads, int registers, int64_t shared_bytes, const Target& target) {
  return std::min<int64_t>({65536 / (threads * Padded(registers, 8)), 1536 / threads, 16,
                            (target.shared_bytes + 1024) / (shared_bytes + 1024)});
}

double Cycles(const Problem& p, const Gemm& gemm, const Work& work, double jobs, int resident,
              double setup, const Target& target) {
  constexpr double kCyclesPerMma = 0.9, kL2BytesPerCycle = 36, kMemoryBytesPerCycle = 17;
  constexpr double kLatency = 1200;
  auto soft_maximum = [](auto... cycles) {
    auto square = [](double x) { return x * x; };
    return std::sqrt(std::sqrt((square(square(cycles)) + ...)));
  };
  const double rounds = std::ceil(jobs / target.multiprocessors);
  const double blocks = std::min<double>(resident, rounds), warps = gemm.threads() / kWarp;
  const double busy = soft_maximum(work.mmas * kCyclesPerMma, work.instructions / 3.5,
                                   work.wavefronts, work.l2_bytes / kL2BytesPerCycle);
  // Alone, a warp issues an instruction every few cycles.
  const double computing = (2.5 * work.instructions + 4 * work.mmas) / warps;
  const double waiting = work.waits * kLatency;
  const double alone = gemm.stages == 1 ? computing + waiting + work.l2_bytes / kL2BytesPerCycle
                                        : std::max(computing, waiting / (gemm.stages - 1));
  const double memory = work.memory_factor * (p.bytes(kX) + p.bytes(kY)) / kMemoryBytesPerCycle /
                        target.multiprocessors;
  return setup + kLatency + soft_maximum(rounds * busy, std::ceil(rounds / blocks) * alone, memory);
}

int SharedLimit(const Target& target) { return std::min(target.shared_bytes, 113 << 10); }

}  // namespace jcc::thin
