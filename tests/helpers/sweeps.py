"""How many cases a test takes: a few by default, and many under `--long`."""

import itertools
import os

import pytest

from .support import on_gpu

LONG = "JAX_CUDNN_CONV_LONG_TESTS"  # conftest.py sets it.


def seeds(few, many, variable=None):
    """An environment variable of that name overrides both."""
    return range(int(os.environ.get(variable or "", many if os.environ.get(LONG) else few)))


def grid(**axes):
    """Parametrises a test with every combination, on a GPU or under `--long`. Otherwise the values
    take turns until each has had one, as a combination can take seconds to compile."""
    if on_gpu() or os.environ.get(LONG):
        cases = itertools.product(*axes.values())
    else:
        turns = zip(*map(itertools.cycle, axes.values()), strict=True)
        cases = itertools.islice(turns, max(map(len, axes.values())))
    return pytest.mark.parametrize(tuple(axes), list(cases))
