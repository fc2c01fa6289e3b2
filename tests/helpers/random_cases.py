"""Layers drawn at random."""

from functools import partial

import numpy as np

from .reference import Conv


def _pick_per_axis(rng, rank, *values):
    return tuple(int(value) for value in rng.choice(values, rank))


def random_case(rng, rank=None):
    """Any geometry that lax takes, small enough to check quickly."""
    rank = rank or int(rng.integers(1, 4))
    pick = partial(_pick_per_axis, rng, rank)

    while True:
        groups = int(rng.choice([1, 1, 1, 2, 3, 8]))
        inputs, outputs = (int(n) for n in rng.choice([1, 2, 3, 4, 8, 16, 24], 2))
        sizes = tuple(int(n) for n in rng.choice(np.arange(1, 14), rank, replace=False))
        ends = (-2, -1, 0, 0, 0, 1, 1, 1, 2, 3, 6)
        case = Conv(
            x=(int(rng.integers(1, 4)), *sizes, groups * inputs),
            w=(*pick(1, 2, 3, 3, 4, 5), inputs, groups * outputs),
            strides=pick(1, 1, 2, 2, 3, 5),
            padding=tuple(zip(pick(*ends), pick(*ends), strict=True)),
            dilation=pick(1, 1, 1, 2, 3),
            spread=pick(1, 2, 2, 3) if rng.random() < 0.25 else None,
            groups=groups,
        )
        if all(case.y):
            return case


def random_narrow_case(rng):
    """Groups of 2 to 32 channels, without input dilation or negative padding."""
    rank = int(rng.integers(1, 3))
    longest, windows = {1: (700, (7, 11, 25)), 2: (40, (3, 3, 5))}[rank]
    pick = partial(_pick_per_axis, rng, rank)

    while True:
        groups, batch = int(rng.choice([1, 2, 3, 4, 5, 12])), int(rng.choice([1, 2, 3, 40, 301]))
        inputs, outputs = (int(n) for n in rng.choice([16, 16, 32], 2))
        if rng.random() < 0.4:  # The kernel merges these.
            inputs = outputs = int(rng.choice([2, 4, 8]))
            groups *= 16 // inputs
        sizes = tuple(int(n) for n in np.geomspace(1, longest)[rng.integers(50, size=rank)])
        window = pick(1, 2, 3, 4, *windows)
        case = Conv(
            x=(batch, *sizes, groups * inputs),
            w=(*window, inputs, groups * outputs),
            strides=pick(1, 1, 1, 1, 1, 2, 3),
            padding=tuple(tuple(int(n) for n in rng.integers(0, k + 2, 2)) for k in window),
            dilation=pick(1, 1, 1, 2, 3),
            groups=groups,
        )
        fits = np.prod(window) * max(inputs, outputs, 16) <= 400
        if fits and all(case.y) and 2e4 < np.prod(case.y) * np.prod(window) < 1e6:
            return case


def random_thin_case(rng, most=3e6):
    """Thin on either side or both, in narrow groups, with a long window, or with large weights and
    few positions. It has up to `most` products, and no input dilation or negative padding."""
    thin, narrow, wide = [1, 2, 3, 3, 4, 5, 6], [4, 6, 8, 12, 16], [16, 24, 35, 64, 96, 200, 520]
    kind = rng.choice(["input", "input", "output", "output", "both", "groups", "long", "large"])
    sides = {"input": (thin, wide), "output": (wide, thin), "both": (thin + narrow,) * 2}
    sides |= {"groups": ([1, 3, *narrow],) * 2, "long": (thin + narrow,) * 2, "large": (wide, wide)}

    while True:
        rank = 1 if kind == "long" else int(rng.choice([1, 2, 2, 3]))
        longest, windows = {1: (3000, (7, 10, 16)), 2: (90, (3, 5, 7)), 3: (24, (3, 3))}[rank]
        pick = partial(_pick_per_axis, rng, rank)
        groups = int(rng.choice([2, 3, 4, 9, 32])) if kind == "groups" else 1
        inputs, outputs = (int(rng.choice(side)) for side in sides[kind])
        window = pick(64, 251, 600, 1024, 2100) if kind == "long" else pick(1, 2, 3, 3, 4, *windows)
        dilation = pick(1, 1, 1, 1, 1, 2, 3, 12)
        reaches = [(k - 1) * d for k, d in zip(window, dilation, strict=True)]
        sizes = np.geomspace(1, 6 if kind == "large" else longest)[rng.integers(50, size=rank)]
        case = Conv(
            x=(
                int(rng.choice([1, 2, 3, 17])),
                *(int(n + rng.integers(r + 1)) for n, r in zip(sizes, reaches, strict=True)),
                groups * inputs,
            ),
            w=(*window, inputs, groups * outputs),
            strides=pick(1, 1, 1, 1, 1, 2, 2, 3, 4, 5, 16),
            padding=tuple(tuple(int(n) for n in rng.integers(0, r // 2 + 2, 2)) for r in reaches),
            dilation=dilation,
            groups=groups,
        )
        products = np.prod(case.y, dtype=float) * np.prod(case.w[:-1])
        if all(case.y) and most / 300 < products < most and np.prod(case.x) < most / 15:
            return case


def random_direct_case(rng):
    """Thin, ragged or grouped, without input dilation or negative padding."""
    rank = int(rng.integers(1, 4))
    longest, windows = {1: (400, (7, 16)), 2: (30, (3, 7)), 3: (10, (3, 3))}[rank]
    pick = partial(_pick_per_axis, rng, rank)

    while True:
        groups = int(rng.choice([1, 1, 1, 2, 3, 12]))
        inputs, outputs = (int(n) for n in rng.choice([2, 3, 4, 6, 8, 10, 21, 24, 50, 128], 2))
        sizes = tuple(int(n) for n in np.geomspace(1, longest)[rng.integers(50, size=rank)])
        window = pick(1, 2, 3, 3, 4, *windows)
        case = Conv(
            x=(int(rng.choice([1, 2, 3, 17])), *sizes, groups * inputs),
            w=(*window, inputs, groups * outputs),
            strides=pick(1, 1, 1, 2, 2, 3, 4, 6),
            padding=tuple(tuple(int(n) for n in rng.integers(0, k + 2, 2)) for k in window),
            dilation=pick(1, 1, 1, 2, 3, 4),
            groups=groups,
        )
        products = np.prod(case.y) * np.prod(case.w[:-1])
        is_wide = groups == 1 and min(inputs, outputs) >= 24
        if all(case.y) and not is_wide and 1e3 < products < 4e6 and np.prod(case.x) < 1e5:
            return case


def random_depthwise_case(rng, for_handler=False):
    """`for_handler` leaves out what the lowering removes: input dilation and negative padding."""
    rank = int(rng.integers(1, 4))
    longest, windows = {1: (300, (31, 67, 130)), 2: (40, (7, 13, 31)), 3: (12, (3, 4, 5))}[rank]
    pick = partial(_pick_per_axis, rng, rank)

    while True:
        groups = int(rng.choice([1, 2, 3, 4, 7, 8, 20, 32, 67, 144]))
        multiplier = int(rng.choice([1, 1, 1, 1, 2, 3, 8]))
        inputs, outputs = (multiplier, 1) if groups > 1 and rng.random() < 0.3 else (1, multiplier)
        sizes = tuple(int(n) for n in rng.choice(np.arange(1, longest), rank, replace=False))
        window = pick(1, 2, 3, 3, 4, 5, *windows)
        least = 0 if for_handler else -1
        case = Conv(
            x=(int(rng.integers(1, 4)), *sizes, groups * inputs),
            w=(*window, inputs, groups * outputs),
            strides=pick(1, 1, 1, 2, 2, 3, 4, 6),
            padding=tuple(tuple(int(n) for n in rng.integers(least, k + 2, 2)) for k in window),
            dilation=pick(1, 1, 1, 1, 2, 3, 4),
            spread=pick(1, 2, 2, 4) if not for_handler and rng.random() < 0.2 else None,
            groups=groups,
        )
        if all(case.y) and max(np.prod(case.x), np.prod(case.y)) * np.prod(window) < 5e6:
            return case


def random_hopper_case(rng, least, most):
    """Dense, with 16 or more channels in whole vectors, and about so many products."""
    rank = int(rng.choice([1, 2, 2, 3]))
    longest, windows = {1: (900, (7, 11, 16)), 2: (70, (3, 5, 7)), 3: (20, (3, 3, 5))}[rank]
    pick = partial(_pick_per_axis, rng, rank)
    widths = [16, 24, 32, 32, 40, 48, 64, 64, 64, 72, 96, 128, 128, 160, 256, 320, 520, 2048]

    while True:
        inputs, outputs = (int(n) for n in rng.choice(widths, 2))
        sizes = [int(n) for n in np.geomspace(1, longest)[rng.integers(50, size=rank)]]
        window, dilation = pick(1, 2, 3, 3, 3, 4, *windows), pick(1, 1, 1, 1, 1, 1, 2, 3, 12)
        reaches = [(k - 1) * d for k, d in zip(window, dilation, strict=True)]
        strides = list(pick(1, 1, 1, 1, 1, 2, 2, 2, 3, 8))
        if rank < 3 and rng.random() < 0.3:  # One stride may be longer, if it divides its axis.
            axis = rng.integers(rank)
            strides[axis] = int(rng.choice([9, 10, 16, 64]))
            sizes[axis] += -sizes[axis] % strides[axis]
        case = Conv(
            x=(int(rng.choice([1, 2, 3, 8, 21, 130])), *sizes, inputs),
            w=(*window, inputs, outputs),
            strides=tuple(strides),
            padding=tuple(tuple(int(n) for n in rng.integers(0, r + 2, 2)) for r in reaches),
            dilation=dilation,
        )
        products = np.prod(case.y, dtype=float) * np.prod(case.w[:-1])
        if all(case.y) and least < products < most and np.prod(case.x) < most / 20:
            return case
