// A region that goes by cells. schedule.h defines the terms.
#include "region/cells/kernels/access.cuh"

namespace jcc::region {

using namespace cells;

// The cells that a thread takes at a time.
struct Step {
  Fetched cells[s.cells];
};

// A block takes a column of a row's channels, and every `splits`-th step along its cells.
extern "C" __global__ void __launch_bounds__(kThreads, s.blocks)
    region_cells(Result* result, JCC_REGION_PARAMETERS, unsigned splits) {
  const unsigned part = blockIdx.x / s.columns(), row = part / splits;
  const unsigned lane = threadIdx.x % s.lanes, slot = threadIdx.x / s.lanes;
  const unsigned first = blockIdx.x % s.columns() * s.width();
  const Tensors tensors{JCC_REGION_OPERANDS, {result, second_result}};
  auto cell_at = [&](unsigned number) INLINE { return Cell(row, number, first + lane * s.vector); };
  auto fetch = [&](unsigned start) INLINE {
    Step step;
#pragma unroll
    for (int i = 0; i < s.cells; ++i)
      step.cells[i] = {tensors, cell_at(start + i * s.slots() + slot)};
    return step;
  };

  unsigned start = part % splits * s.step();
  Step next;
  if constexpr (s.prefetches) next = fetch(start);
  Kept kept;
  ForEachBit<kSmall>([&]<int j>() INLINE {
#pragma unroll
    for (int chunk = 0; chunk < s.chunks; ++chunk) {
      const unsigned index = (kByRow >> j & 1) * row * g.channels + cell_at(0).SafeChannel(chunk);
      const Vector<s.vector> own = Load<s.vector>(tensors.operand<j>() + index, true);
#pragma unroll
      for (int i = 0; i < s.vector; ++i) kept.small[j].at[0][chunk * s.vector + i] = own.at[i];
    }
  });

#pragma unroll 1
  for (bool is_first = true; start < s.cells_in_a_row; is_first = false) {
    const Step step = s.prefetches ? next : fetch(start);
    start += splits * s.step();
    // The next cells are then on their way while these are worked on.
    if (s.prefetches && start < s.cells_in_a_row) next = fetch(start);
#pragma unroll
    for (int i = 0; i < s.cells; ++i) Run(Access(step.cells[i], tensors, kept), is_first && i == 0);
  }

#if JCC_HAS_SUMS
#pragma unroll
  for (int chunk = 0; chunk < s.chunks; ++chunk) {
    if (chunk > 0) __syncthreads();
    kept.sums[chunk].Merge<kThreads>(parts + 1ull * part * g.channels,
                                     first + chunk * s.lanes * s.vector, g.channels, lane, s.lanes,
                                     slot, s.slots());
  }
#endif
}

}  // namespace jcc::region
