"""Puts NaNs and infinities into operands, and checks where they arrive."""

import dataclasses

import numpy as np

from .support import assert_close


def spoil(rng, array):
    """A copy with a few of them. Corners are likely, since ragged tiles go wrong there."""
    array = array.copy()
    for _ in range(rng.integers(1, 4)):
        index = tuple(
            rng.choice([0, n - 1, n - 1, rng.integers(n), rng.integers(n)]) for n in array.shape
        )
        array[index] = rng.choice([np.nan, np.nan, np.inf, -np.inf])
    return array


def references(case, x, w, dy):
    """For each pass: its result, and where it may be non-finite if zero padding counts."""
    unpadded = dataclasses.replace(case, padding=None)
    edges = ((0, 0), *case.padding, (0, 0))
    padded = np.pad(np.float64(x), edges)
    with np.errstate(invalid="ignore"):
        exact = case.passes(x, w, dy)
        counted = dataclasses.replace(unpadded, x=padded.shape).passes(padded, w, dy)[2]
    return list(zip(exact, (~np.isfinite(a) for a in (*exact[:2], counted)), strict=True))


def check_non_finite(actual, expected, allowed, tolerance=None):
    is_bad = ~np.isfinite(np.float64(actual))
    np.testing.assert_array_equal(is_bad | ~np.isfinite(expected), is_bad, "one was lost")
    np.testing.assert_array_equal(is_bad & allowed, is_bad, "one has spread")
    assert_close(
        np.where(is_bad, 0, actual).astype(actual.dtype), np.where(is_bad, 0, expected), tolerance
    )
