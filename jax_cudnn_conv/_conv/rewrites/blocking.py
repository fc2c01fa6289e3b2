"""The ways to cut one spatial axis into blocks of positions, which `blocks` makes channels of.

One of x and y is the *target* and the other the *source*. The target is cut into adjacent blocks,
and becomes the inner problem's y. Each of its blocks reads the source at the same offsets, so a
kernel that has the taps in the right places, and zeros elsewhere, links the two. The source's
blocks are either adjacent too, or are whole windows, which may overlap.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ..problem import Axis

MAX_STRIDE = 8  # Of cuDNN's fast engines.
_MAX_LINKS = 1 << 16  # They become a table in the program.


@dataclasses.dataclass(frozen=True)
class Cut:
    """Element u of block i is position `i * pitch + picks[u]`, or zero if there is none such."""

    size: int
    count: int
    pitch: int
    picks: Sequence[int]

    @property
    def overlaps(self) -> bool:
        return not isinstance(self.picks, range)

    @property
    def is_reshape(self) -> bool:
        return self.picks == range(self.pitch) and self.size == self.count * self.pitch


@dataclasses.dataclass(frozen=True)
class Blocking:
    outer: Axis
    inner: Axis
    swaps: bool  # Whether the target is x.
    source: Cut
    target: Cut

    @property
    def repeats_taps(self) -> bool:
        """Whether a block of the target spans several of y's positions, each with every tap."""
        return self.target.pitch > (self.outer.stride if self.swaps else 1)

    def taps(self) -> np.ndarray:
        """By inner tap, source element and target element: the tap that links them, or -1."""
        inner, source = self.inner, self.source
        starts = (np.arange(inner.window) * inner.dilation - inner.low) * source.pitch
        reads = np.add.outer(starts, source.picks)[..., None]
        within = np.arange(self.target.pitch)
        in_x, in_y = (within, reads) if self.swaps else (reads, within)
        axis = self.outer
        tap, rest = np.divmod(in_x - in_y * axis.stride + axis.low, axis.dilation)
        return np.where((rest == 0) & (tap >= 0) & (tap < axis.window), tap, -1)


def _offsets(axis: Axis, swaps: bool, block: int) -> list[int]:
    """The positions of the source that the target's first block reads."""
    taps, stride = [tap * axis.dilation - axis.low for tap in range(axis.window)], axis.stride
    if not swaps:
        return sorted({i * stride + tap for i in range(block) for tap in taps})
    return sorted({(i - tap) // stride for tap in taps for i in range(tap % stride, block, stride)})


def _spanning(values: set[int]) -> range:
    """The shortest range that holds them all."""
    least = min(values)
    return range(least, max(values) + 1, math.gcd(*(value - least for value in values)) or 1)


@functools.lru_cache(1024)
def blockings(axis: Axis, swaps: bool, block: int) -> tuple[Blocking, ...]:
    """Those whose target has blocks of that size. For x, it must be a multiple of the stride."""
    target_size, size = (axis.size, axis.out) if swaps else (axis.out, axis.size)
    target = Cut(target_size, -(-target_size // block), block, range(block))
    advance = block // axis.stride if swaps else block * axis.stride
    if block * axis.window > _MAX_LINKS:
        return ()
    offsets, found = _offsets(axis, swaps, block), []
    first = offsets[0]

    for stride in {*range(1, MAX_STRIDE + 1), advance}:
        pitch, rest = divmod(advance, stride)
        if rest or pitch > size:
            continue
        # Blocks that start where the source does need no copy. Those that start where the first
        # window does need the fewest taps.
        for start in {first} if first > 0 else {0, -(-first % pitch)}:
            window = _spanning({(offset - start) // pitch for offset in offsets})
            picks = _spanning({(offset - start) % pitch + start for offset in offsets})
            count = min(-((start - size) // pitch), target.count * stride + window[-1])
            if count > 0:
                inner = Axis(count, len(window), target.count, stride, window.step, -window[0])
                found.append(Blocking(axis, inner, swaps, Cut(size, count, pitch, picks), target))
    if offsets[-1] - first >= advance:
        windows = Cut(size, target.count, advance, tuple(offsets))
        inner = Axis(target.count, 1, target.count, 1, 1, 0)
        found.append(Blocking(axis, inner, swaps, windows, target))
    return tuple(found)
