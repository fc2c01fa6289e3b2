#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "base/arithmetic.h"
#include "conv/thin/schedules.h"

namespace jcc::thin {
namespace {

constexpr int kMaxDenseBytes = 160, kMaxChunkBytes = 512;

int Channels(const Problem& p, bool backward) { return backward ? p.outputs() : p.inputs(); }

Walk MakeWalk(const Problem& p, int i, bool backward, int n_taps, int piece) {
  Walk w{p.axis(i), backward, i == 2 ? n_taps : 1, 1, piece, 0, 0, 1};
  if (w.axis.window == 1) w.axis.dilation = 1;
  int first = INT32_MAX, last = INT32_MIN;
  for (int phase = 0; phase < w.phases(); ++phase) {
    const Taps taps = w.TapsOf(phase);
    if (taps.count == 0) continue;
    first = std::min(first, taps.source);
    last = std::max(last, taps.source + (std::min(taps.count, piece) - 1) * w.source_step());
  }
  if (first <= last)
    w.first = first, w.reach = std::max(last - first, w.overlap() * w.axis.dilation);
  return w;
}

// The whole window, and then ever smaller pieces. The last axis is cut last, as its taps lie
// closest.
std::vector<std::array<int, 3>> WindowPieces(const Problem& p, bool backward, int n_taps) {
  std::array<int, 3> piece;
  for (int i = 0; i < 3; ++i) piece[i] = MakeWalk(p, i, backward, n_taps, 1).taps();
  std::vector pieces = {piece};
  for (int& taps : piece) {
    for (const int all = taps; taps > 1; pieces.push_back(piece)) {
      taps = CeilDiv(all, CeilDiv(all, CeilDiv(taps, 2)));
    }
  }
  return pieces;
}

// The lanes of one shared-memory access read 16 bytes of 8 positions in the forward pass, and 32
// bytes of 4 in the weight gradient. An odd multiple of that puts them all in different banks.
int SpreadOverBanks(int bytes, bool is_wgrad) {
  const int width = is_wgrad ? 2 * kVectorBytes : kVectorBytes;
  return bytes <= width ? bytes : (DivUp(bytes, width) | 1) * width;
}

// Completes a patch whose sizes are set. `alignment` divides every element at which its copy
// starts.
void LayOut(Patch& patch, int alignment, int tile_width, int element_bytes, bool is_wgrad) {
  const int widest = kVectorBytes / element_bytes;
  if (patch.is_dense) {
    patch.vector = std::gcd(std::gcd(widest, alignment), patch.size[2] * patch.pixel);
    patch.lead = (patch.lead % patch.vector + patch.vector) % patch.vector;
    patch.position_pitch = patch.stride * patch.channels;
    patch.row_pitch = Padded(patch.row_vectors() * patch.vector, widest);
    return;
  }
  patch.vector = std::gcd(std::gcd(widest, alignment), std::gcd(patch.channels, patch.pixel));
  patch.position_pitch =
      SpreadOverBanks(patch.stride * patch.channels * element_bytes, is_wgrad) / element_bytes;
  patch.row_pitch = Padded(DivUp(patch.extent[2], patch.stride) * patch.position_pitch, widest);
  // Where an MMA's rows go on in the next line, they should go on in the next banks too.
  const int gap =
      (tile_width * patch.position_pitch - patch.row_pitch) & (kBankBytes / element_bytes - 1);
  if (tile_width % kN && patch.lines() > 1 && gap % widest == 0) patch.row_pitch += gap;
}

// Lays out the patch of `a`, and returns false if it would be too large.
bool SetPatch(Im2col& a, bool is_dense, int element_bytes, bool is_wgrad) {
  Patch& patch = a.patch = {};
  double pixels = patch.images = a.images;
  for (int i = 0; i < 3; ++i) {
    patch.size[i] = a.axes[i].source_size();
    pixels *= patch.extent[i] = a.axes[i].extent();
    patch.grain[i] = a.axes[i].grain();
  }
  const Walk& w = a.axes[2];
  patch.pixel = a.groups * a.channels;
  patch.channels = a.block_groups * a.chunk;
  if (pixels * patch.channels * element_bytes > kMaxPatchBytes) return false;
  patch.is_dense = is_dense;
  patch.stride = w.stride() / w.grain();
  int alignment = a.block_groups * a.channels;
  if (is_dense) {
    const int step =
        std::gcd(w.tiles() > 1 ? w.advance() : 0, w.pieces() > 1 ? w.piece * w.source_step() : 0);
    alignment = step % kVectorBytes * patch.pixel;
    patch.lead = w.first * patch.pixel;
  }
  LayOut(patch, alignment, w.rows(), element_bytes, is_wgrad);
  a.joins_taps = a.block_groups == 1 && is_dense && w.source_step() == 1;
  return patch.elements() * element_bytes <= kMaxPatchBytes;
}

int Even(int length, int limit) { return CeilDiv(length, CeilDiv(length, limit)); }

}  // namespace

void EachReading(const Problem& p, bool backward, int n_taps,
                 const std::function<bool(const Reading&)>& fits) {
  const int channels = Channels(p, backward), width = ByteWidth(p.dtype);
  const int vector = kVectorBytes / width, groups = p.groups();
  std::vector<Reading> layouts;
  auto add = [&](int block_groups, int chunk) {
    const int bytes = block_groups * chunk * width;
    const bool is_whole = block_groups == groups && chunk == channels;
    const bool is_dense = is_whole && bytes % kVectorBytes && bytes <= kMaxDenseBytes;
    layouts.push_back({backward, n_taps, {}, block_groups, chunk, is_dense});
  };
  for (int count : EvenPieces(groups, {2, 4, kMaxWarps})) {
    if (count > 1 && int64_t{count} * channels * width <= kMaxChunkBytes) add(count, channels);
  }
  if (channels % vector && channels * width <= kMaxDenseBytes) add(1, channels);
  if (channels >= vector) {
    const int vectors = DivUp(channels, vector);
    for (int count : EvenPieces(vectors, {2, 4, 8, 16, kMaxChunkBytes / kVectorBytes})) {
      add(1, count * vector);
    }
  }
  const auto pieces = WindowPieces(p, backward, n_taps);
  for (Reading reading : layouts) {
    const bool may_be_dense = reading.is_dense;
    int fitting = 0;
    for (size_t i = 0; i < pieces.size() && fitting < 4; ++i) {
      reading.piece = pieces[i];
      reading.is_dense =
          may_be_dense && MakeWalk(p, 2, backward, n_taps, pieces[i][2]).grain() == 1;
      fitting += fits(reading);
    }
  }
}

std::optional<Im2col> BestTile(const Problem& p, const Reading& reading, int rows, int row_tiles) {
  Im2col a{};
  for (int i = 0; i < 3; ++i) {
    a.axes[i] = MakeWalk(p, i, reading.backward, reading.n_taps, reading.piece[i]);
  }
  a.batch = p.x.front();
  a.groups = p.groups(), a.block_groups = reading.block_groups;
  a.channels = Channels(p, reading.backward), a.chunk = reading.chunk;
  auto& [d, h, w] = a.axes;
  a.k_multiple = row_tiles > 1 ? kKBytes / ByteWidth(p.dtype) : 1;
  w.row_multiple = row_tiles > 1 ? kM : 1;
  const int element_bytes = ByteWidth(p.dtype),
            chunk_bytes = a.block_groups * a.chunk * element_bytes;
  std::optional<Im2col> best;
  double least = INFINITY;
  auto consider = [&](int width, int depth) {
    w.tile = width, d.tile = Even(d.positions(), depth);
    const int room = rows / w.rows() / d.tile;
    if (room < row_tiles) return;
    h.tile = row_tiles * Even(DivUp(h.positions(), row_tiles), room / row_tiles);
    a.images = Even(a.batch, room / h.tile);
    if (!SetPatch(a, reading.is_dense, element_bytes, p.pass == Pass::kWgrad)) return;
    // The cost counts copies, as a row of MMAs costs about as much as those for its own pixel.
    const double multiplying = rows * (1 + std::min(a.axes[2].piece * chunk_bytes / 16.0, 8.0));
    const double cost = (width % 4 && w.tiles() > 1 ? 1.05 : 1) * a.tiles() *
                        (multiplying + a.patch.lines() * (a.patch.row_vectors() + 2.0));
    if (cost < least) least = cost, best = a;
  };
  const bool is_line = 1LL * a.batch * d.positions() * h.positions() == 1;
  int last = 0;
  for (int limit = rows / row_tiles; limit >= w.row_multiple; limit = is_line ? 0 : limit / 2) {
    const int longest = std::min(limit - w.halo(), w.positions());
    if (longest <= 0 || longest == last) continue;
    last = longest;
    // A round width keeps the copies and the stores of a dense row aligned.
    const int even = Even(w.positions(), longest), aligned = Padded(even, kN);
    for (int width : {even, aligned <= longest ? aligned : longest / 4 * 4}) {
      for (int depth = 1; width > 0 && depth <= std::min(2 * d.positions() - 1, 8); depth *= 2) {
        consider(width, depth);
      }
    }
  }
  return best;
}

bool SetUnit(Im2col& a, int unit) {
  const Patch& patch = a.patch;
  if (patch.position_pitch % unit || (a.block_groups > 1 && a.chunk % unit)) return false;
  const bool taps_align = patch.channels % unit == 0;
  a.unit = unit;
  a.slack = taps_align && patch.lead % unit == 0 ? 0 : unit - 1;
  // With a single phase, a row of taps starts where the patch's row does.
  if (a.joins_taps && a.axes[2].phases() == 1) a.slack = patch.lead % unit;
  return true;
}

Patch PlainPatch(const Gemm& gemm) {
  const Im2col& a = gemm.a;
  Patch patch{};
  for (int i = 0; i < 3; ++i) {
    patch.size[i] = a.axes[i].result_size();
    patch.extent[i] = a.axes[i].tile;
    patch.grain[i] = 1;
  }
  patch.pixel = a.groups * gemm.outputs;
  patch.images = a.images;
  patch.channels = a.block_groups * gemm.slice;
  patch.stride = 1;
  const int bytes = patch.channels * gemm.element_bytes;
  patch.is_dense = patch.channels == patch.pixel && bytes % kVectorBytes && bytes <= kMaxDenseBytes;
  const int alignment = !patch.is_dense         ? a.block_groups * gemm.outputs
                        : a.axes[2].tiles() > 1 ? a.axes[2].tile * patch.pixel
                                                : 0;
  LayOut(patch, alignment, a.axes[2].tile, gemm.element_bytes, true);
  return patch;
}

}  // namespace jcc::thin
