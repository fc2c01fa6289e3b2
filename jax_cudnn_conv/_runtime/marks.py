"""The mark that asks for an equation to be accelerated, and the options that go with it.

Both are XLA metadata, which an equation keeps through every transformation, and which is part of
`jit`'s cache key. They never reach XLA: `_passes/hook.py` takes them off.
"""

import contextlib
from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from .options import OPTIONS_KEY, Options, current_options

_MARK_KEY = "jax_cudnn_conv"
KEYS = frozenset((_MARK_KEY, OPTIONS_KEY))


def marked() -> contextlib.AbstractContextManager[Any]:
    return set_xla_metadata(**{_MARK_KEY: True, OPTIONS_KEY: current_options()})


def unmarked() -> contextlib.AbstractContextManager[Any]:
    return set_xla_metadata(**dict.fromkeys(KEYS))


def options_of(equation: JaxprEqn) -> Options | None:
    """Those under which it was traced, if it is marked."""
    metadata = equation.ctx.xla_metadata or {}
    return metadata[OPTIONS_KEY] if _MARK_KEY in metadata else None
