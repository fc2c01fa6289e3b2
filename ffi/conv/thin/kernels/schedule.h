// Everything that the thin kernels are specialised to. im2col.h defines the terms.
//
//   pass           M                    N                        K
//   fprop, dgrad   a tile's positions   the result's channels    taps and the source's channels
//   wgrad          taps and channels    the other's channels     a tile's positions
#pragma once

#include "conv/thin/kernels/im2col.h"

namespace jcc::thin {

// How a block's warps cover M and N. Each of the block's groups has its own warps.
struct Warps {
  int m, n, k;           // Along each dimension. Only the weight gradient has several along K.
  int m_tiles, n_tiles;  // The MMAs of one warp.

  constexpr int rows() const { return m * m_tiles * kM; }
  constexpr int columns() const { return n * n_tiles * kN; }
  constexpr int accumulators() const { return 4 * m_tiles * n_tiles; }
};

// What the two kernels have in common.
struct Gemm {
  Im2col a;
  Warps warps;
  int element_bytes;
  int outputs, slice;  // The channels of one group along N: all of them, and a block's.
  int stages;          // Of the cp.async pipeline.

  constexpr int k() const { return kKBytes / element_bytes; }
  constexpr int threads() const { return kWarp * warps.m * warps.n * warps.k * a.block_groups; }
  constexpr int slices() const { return DivUp(outputs, slice); }
  constexpr int Bytes(const Patch& patch) const {
    // The last unit of a run may end beyond the patch.
    return Padded(patch.elements() * element_bytes, kVectorBytes) + kVectorBytes;
  }
};

// For one step along K, the offsets that the four lanes of a quad load from, and the masks that
// zero what only pads K.
struct alignas(16) KStep {
  unsigned offsets[2], masks[2];
};
constexpr int kKStepBytes = 4 * sizeof(KStep);
constexpr int kWeightTileBytes = kN * kKBytes;

// How much of K a part has.
struct alignas(16) PartSize {
  int planes, rows, row_length;  // Taps along the depth and the height, and RowLength.
};

struct FpropDgrad {
  Gemm gemm;
  int outputs_last;
  // Whether a warp's MMAs lie in adjacent rows of the image. An A fragment then serves several of
  // them, for one tap along the height after another.
  int reuses_rows;
  // Whether the accumulators leave through shared memory. col2im needs that, and it coalesces the
  // stores of few channels.
  int is_staged;
  int vector;       // Adjacent elements of the result that a thread stores at once.
  int is_resident;  // Whether a block keeps all of its weights in shared memory.
  int k_splits;     // This many blocks share the pieces of K, and a second kernel adds them up.
  int min_blocks;

  constexpr int own_pieces() const { return DivUp(gemm.a.pieces(), k_splits); }
  constexpr int columns() const { return gemm.a.group_sets() * gemm.slices() * k_splits; }
  constexpr int steps() const { return DivUp(gemm.a.longest(), gemm.k()); }
  // A part has its PartSize, and then for each step a KStep and the weights as B fragments.
  constexpr int step_bytes() const {
    return kKStepBytes + gemm.a.block_groups * gemm.warps.columns() / kN * kWeightTileBytes;
  }
  constexpr int part_bytes() const { return sizeof(PartSize) + steps() * step_bytes(); }

  // Staged partial results lie in planes that are laid out like the result, so col2im only adds the
  // planes up. Taps in N share a plane if they reach different phases.
  constexpr int n_taps() const { return gemm.a.axes[2].n_taps; }
  constexpr int staged_phases() const { return n_taps() > 1 ? gemm.a.axes[2].result_stride() : 1; }
  constexpr int taps_per_plane() const {
    return staged_phases() > 1 ? gemm.a.axes[2].axis.tap_step() : 1;
  }
  constexpr int planes() const { return DivUp(n_taps(), taps_per_plane()); }
  constexpr int staged_width() const { return staged_phases() * gemm.a.block_groups * gemm.slice; }
  // Whether a line of the tile is one stretch of the result.
  constexpr bool is_contiguous() const {
    return staged_width() == gemm.a.axes[2].result_stride() * gemm.a.groups * gemm.outputs &&
           gemm.a.block_groups == gemm.a.groups;
  }
  constexpr int staged_pitch() const { return staged_width() + (staged_width() % 8 ? 0 : 4); }
  constexpr int plane_margin() const { return Padded(gemm.a.axes[2].halo() * staged_pitch(), 4); }
  constexpr int plane_pitch() const {
    return Padded(plane_margin() + gemm.warps.rows() * staged_pitch(), 4);
  }

  constexpr int weights_at() const { return gemm.stages * gemm.Bytes(gemm.a.patch); }
  constexpr long long staged_at() const {
    return weights_at() + (is_resident ? 1LL * gemm.a.phases() * own_pieces() : 1) * part_bytes();
  }
  constexpr long long shared_bytes() const {
    return staged_at() + is_staged * planes() * plane_pitch() * 4;
  }
};

// The weight gradient reads x through the window and y plainly. With few outputs the adjoint is
// cheaper, which reads y backward through the window and x plainly.
struct Wgrad {
  Gemm gemm;
  Patch plain;
  int plain_unit;  // Adjacent channels that a lane loads at once.
  int is_direct;   // Whether there is one split and one run, whose sums are the result.
  int run;         // After this many tiles the accumulators go to memory, to keep their precision.
  int min_blocks;

  constexpr bool is_adjoint() const { return gemm.a.axes[2].backward; }
  constexpr int columns() const { return gemm.a.group_sets() * gemm.slices() * gemm.a.pieces(); }
  constexpr int positions() const { return Padded(gemm.a.rows(), gemm.k() * gemm.warps.k); }
  constexpr int sum_pitch() const { return gemm.a.block_groups * gemm.warps.columns() + 1; }

  // A stage has both patches and a mask for each position. Once the stages are done with, the
  // accumulators pass through the same memory, with the place in the result of each row after them.
  constexpr int plain_at() const { return gemm.Bytes(gemm.a.patch); }
  constexpr int masks_at() const { return plain_at() + gemm.Bytes(plain); }
  constexpr int stage_bytes() const { return masks_at() + positions() * gemm.element_bytes; }
  constexpr int places_at() const { return gemm.warps.k * gemm.warps.rows() * sum_pitch() * 4; }
  constexpr int offsets_at() const {
    return Max(gemm.stages * stage_bytes(), places_at() + gemm.warps.rows() * 4);
  }
  constexpr int shared_bytes() const { return offsets_at() + positions() * 4; }
};

}  // namespace jcc::thin
