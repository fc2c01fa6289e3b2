"""The mark that asks for an equation to be accelerated, and the options that go with it.

Both are XLA metadata, which an equation keeps through every transformation, and which is part of
`jit`'s cache key. They never reach XLA: `_passes/hook.py` takes them off.
"""

import contextlib
import enum
from typing import Any

from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import JaxprEqn

from .jax_private import set_process_metadata
from .options import OPTIONS_KEY, Options, current_options, process_options

_MARK_KEY = "jax_cudnn_conv"
KEYS = frozenset((_MARK_KEY, OPTIONS_KEY))


class Mark(enum.StrEnum):
    """Where several are around an equation, the innermost holds."""

    WRAPPED = enum.auto()  # By `accelerate`, or by one of our own functions.
    INSTALLED = enum.auto()
    DISABLED = enum.auto()


def marked(mark: Mark = Mark.WRAPPED) -> contextlib.AbstractContextManager[Any]:
    return set_xla_metadata(**{_MARK_KEY: mark, OPTIONS_KEY: current_options()})


def unmarked() -> contextlib.AbstractContextManager[Any]:
    return set_xla_metadata(**dict.fromkeys(KEYS))


def mark_the_process(is_installed: bool) -> None:
    """That mark has no options with it, as `set_options` may yet change them."""
    set_process_metadata({_MARK_KEY: Mark.INSTALLED} if is_installed else {})


def mark_of(equation: JaxprEqn) -> Mark | None:
    return (equation.ctx.xla_metadata or {}).get(_MARK_KEY)


def options_of(equation: JaxprEqn) -> Options | None:
    """The options under which it was traced, if it is to be accelerated."""
    metadata = equation.ctx.xla_metadata or {}
    if metadata.get(_MARK_KEY, Mark.DISABLED) is Mark.DISABLED:
        return None
    return metadata.get(OPTIONS_KEY) or process_options()
