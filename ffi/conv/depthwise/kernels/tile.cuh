// Where a thread's tile lies, and the walk over the source elements that it needs.
#pragma once

#include "jit/kernels/vector.cuh"
#include "specialisation.h"  // Written by the host: Element, Index and kSchedule.

namespace jcc::depthwise {

constexpr Axis kD = kSchedule.axes[0], kH = kSchedule.axes[1], kW = kSchedule.axes[2];
constexpr int kVector = kSchedule.vector;
constexpr int kSourceVector = kSchedule.tiled_width > 1 ? 1 : kVector;
constexpr long long kSourceChannels = kSchedule.groups * kSchedule.source_width;
constexpr long long kTiledChannels = kSchedule.groups * kSchedule.tiled_width;
constexpr int kThreads = kSchedule.threads();
constexpr int kStep = kSchedule.step, kCarriedRows = kSchedule.carried_rows();

// A tile, and one chunk of its taps, along one axis.
template <int kAxis>
struct Place {
  static constexpr Axis kA = kSchedule.axes[kAxis];
  // The input gradient walks the tile and the source backwards, so that its taps run forwards.
  static constexpr Index kTiledStep = kSchedule.transposed ? -kA.spacing : kA.spacing;

  Index tiled, source;  // The first position in each.
  Index tap, taps;      // The first tap, and how many are left from it on.

  INLINE explicit Place(Index number) {
    constexpr Index spacing = kA.spacing, stride = kA.stride, low = kA.low, window = kA.window;
    tiled = number / spacing * spacing * kA.tile + number % spacing;
    if constexpr (kSchedule.transposed) {
      constexpr Index step = kA.tap_step, common = kA.common, dilation = kA.dilation;
      tiled += (kA.tile - 1) * spacing;
      tap = (tiled + low) / common % step * kA.inverse % step;
      taps = (tiled + low) % common ? 0 : (window - tap + step - 1) / step;
      source = (tiled + low - tap * dilation) / stride;
    } else {
      tap = 0;
      taps = window;
      source = tiled * stride - low;
    }
  }

  INLINE Place Chunk(Index number) const {
    Place place = *this;
    place.source += number * static_cast<Index>(kA.chunk * kA.source_step);
    place.tap += number * static_cast<Index>(kA.chunk * kA.tap_step);
    place.taps -= number * kA.chunk;
    return place;
  }

  INLINE bool HasTap(int j) const { return j < int{kA.sure_taps} || j < taps; }

  INLINE bool HasTiled(int t) const {
    return !kA.overhangs || tiled + t * kTiledStep < static_cast<Index>(kA.tiled_size);
  }

  INLINE static bool IsAlwaysPadding(int i) {
    constexpr Axis axis = kA;  // A local copy, as the constant has no address on the device.
    return axis.is_always_padding(i);
  }

  INLINE bool HasSource(int i) const {
    const long long offset = i * kA.source_step;
    return (kA.least_source + offset >= 0 || source >= static_cast<Index>(-offset)) &&
           (kA.most_source + offset < kA.source_size ||
            source < static_cast<Index>(kA.source_size - offset));
  }

  // Whether the chunk has any tap, and any source element that is not padding.
  INLINE bool HasWork() const {
    if constexpr (kA.chunks == 1) return taps > 0;  // Rarely all padding, so not worth a test.
    constexpr Index reach = (kA.span() - 1) * kA.source_step;
    return taps > 0 && source + (reach > 0 ? reach : 0) >= 0 &&
           source + (reach < 0 ? reach : 0) < static_cast<Index>(kA.source_size);
  }
};

// These two give a distance in elements: from a tile's first position, and from its first source
// element.
INLINE inline long long TiledDistance(long long td, long long th, long long tw) {
  constexpr long long row = kW.tiled_size, plane = kH.tiled_size * row;
  return (td * plane * Place<0>::kTiledStep + th * row * Place<1>::kTiledStep +
          tw * Place<2>::kTiledStep) *
         kTiledChannels;
}
INLINE inline long long SourceDistance(long long id, long long ih, long long iw) {
  constexpr long long row = kW.source_size, plane = kH.source_size * row;
  return (id * plane * kD.source_step + ih * row * kH.source_step + iw * kW.source_step) *
         kSourceChannels;
}

struct Tile {
  Index example;
  Place<0> d;
  Place<1> h;
  Place<2> w;

  INLINE static Tile Numbered(UnsignedIndex number) {
    auto take = [&](UnsignedIndex count) INLINE {
      const UnsignedIndex digit = number % count;
      number /= count;
      return static_cast<Index>(digit);
    };
    constexpr Index strip = kSchedule.strip;
    const Index column = take(strip), row = take(kH.tiles), strips = take(kW.tiles / strip);
    const Index plane = take(kD.tiles);
    return {static_cast<Index>(number), Place<0>(plane), Place<1>(row),
            Place<2>(strips * strip + column)};
  }

  INLINE Tile Chunk(Index number) const {
    return {example, d.Chunk(number / (kH.chunks * kW.chunks)),
            h.Chunk(number / kW.chunks % kH.chunks), w.Chunk(number % kW.chunks)};
  }

  INLINE bool HasWork() const { return d.HasWork() && h.HasWork() && w.HasWork(); }
  INLINE bool HasTap(int jd, int jh, int jw) const {
    return d.HasTap(jd) && h.HasTap(jh) && w.HasTap(jw);
  }
  INLINE bool HasTiled(int td, int th, int tw) const {
    return d.HasTiled(td) && h.HasTiled(th) && w.HasTiled(tw);
  }

  // Each offset is a part that the thread computes once, plus a constant for the instruction.
  INLINE long long TiledOffset(int td, int th, int tw) const {
    constexpr long long row = kW.tiled_size, plane = kH.tiled_size * row;
    return (example * (kD.tiled_size * plane) + d.tiled * plane + h.tiled * row + w.tiled) *
               kTiledChannels +
           TiledDistance(td, th, tw);
  }
  INLINE long long SourceOffset(int id, int ih, int iw) const {
    constexpr long long row = kW.source_size, plane = kH.source_size * row;
    return (example * (kD.source_size * plane) + d.source * plane + h.source * row + w.source) *
               kSourceChannels +
           SourceDistance(id, ih, iw);
  }
  INLINE long long WeightOffset(int jd, int jh, int jw) const {
    constexpr long long row = kW.window, plane = kH.window * row, tap = kSchedule.tap_weights();
    return (d.tap * plane + h.tap * row + w.tap) * tap +
           (jd * plane * kD.tap_step + jh * row * kH.tap_step + jw * kW.tap_step) * tap;
  }
};

INLINE inline long long WeightChannel(Index group, Index member) {
  return group * kSchedule.weight_group_step + member * kSchedule.weight_member_step;
}

// The first of the calling thread's channels; past the last if the thread has none.
INLINE inline Index FirstChannel(unsigned lane_block, unsigned lane) {
  return (static_cast<Index>(lane_block) * kSchedule.lanes + lane) * kVector;
}

// Calls `visit(td, row, tw)` for the positions of `kRows` rows of the tile.
template <int kRows, typename Visit>
INLINE inline void ForEachPosition(Visit visit) {
#pragma unroll
  for (int i = 0; i < kRows * kD.tile * kW.tile; ++i) {
    visit(i / kW.tile % kD.tile, i / (kD.tile * kW.tile), i % kW.tile);
  }
}

constexpr int kSpanD = kD.span(), kSpanW = kW.span();
using SourceRow = Vector<kSourceVector>[kSpanW];

// For each row of the tile (td, th) that a row of taps (jd, jh) links with the source's row (id,
// ih), calls `begin(td, th, jd, jh)`, and then `product(td, th, tw, jd, jh, jw, source element)`
// for every link along the row. In a sweep, rows count from the step's first, so carried ones are
// negative.
template <typename Begin, typename Product>
INLINE inline void ForEachProductOfRow(int id, int ih, const SourceRow& row, Begin begin,
                                       Product product) {
  constexpr int kSlideD = kD.slide, kSlideH = kH.slide, kSlideW = kW.slide;
#pragma unroll
  for (int td = 0; td < kD.tile; ++td) {
#pragma unroll
    for (int th = -kCarriedRows; th < kStep; ++th) {
      const int jd = id - td * kSlideD, jh = ih - th * kSlideH;
      if (jd < 0 || jd >= kD.chunk || jh < 0 || jh >= kH.chunk) continue;
      begin(td, th, jd, jh);
      if (Place<0>::IsAlwaysPadding(id)) continue;
      if (!kSchedule.sweeps && Place<1>::IsAlwaysPadding(ih)) continue;
#pragma unroll
      for (int jw = 0; jw < kW.chunk; ++jw) {
#pragma unroll
        for (int tw = 0; tw < kW.tile; ++tw) {
          const int iw = tw * kSlideW + jw;
          if (!Place<2>::IsAlwaysPadding(iw)) product(td, th, tw, jd, jh, jw, row[iw]);
        }
      }
    }
  }
}

// Does that for all of the chunk's source, loading one row at a time. A row of taps first comes up
// with td = th = 0, and a row of the tile with jd = jh = 0, which lets callers load them no sooner
// than they are needed.
template <typename Begin, typename Product>
INLINE inline void ForEachProduct(const Element* source, const Tile& tile, Begin begin,
                                  Product product) {
  constexpr int kSpanH = kH.span();
#pragma unroll
  for (int id = 0; id < kSpanD; ++id) {
#pragma unroll
    for (int ih = 0; ih < kSpanH; ++ih) {
      const bool has_row = tile.d.HasSource(id) && tile.h.HasSource(ih);
      SourceRow row;
#pragma unroll
      for (int iw = 0; iw < kSpanW; ++iw) {
        row[iw] = Load<kSourceVector>(source + tile.SourceOffset(id, ih, iw),
                                      has_row && tile.w.HasSource(iw));
      }
      ForEachProductOfRow(id, ih, row, begin, product);
    }
  }
}

}  // namespace jcc::depthwise
