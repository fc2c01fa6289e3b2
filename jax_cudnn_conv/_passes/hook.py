"""Runs the pass on each jaxpr that JAX lowers: a program's, and those of its loops and branches."""

import contextlib
import contextvars
import gc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from jax.extend.core import Jaxpr

from .._runtime.jax_private import wrap_jaxpr_lowering
from .._runtime.marks import unmarked
from .._sharding.mode import mode_in_module
from . import optimise
from .contents import Has, contents_of
from .emit import emit, without_marks

# Each gets every program with a convolution that is lowered, and whether that is for CUDA.
observers: list[Callable[[Jaxpr, bool], None]] = []
_is_nested = contextvars.ContextVar("is_nested", default=False)


def is_for_cuda(module: Any) -> bool:
    return "cuda" in module.platforms


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The pass makes many short-lived nodes. Each full collection that those set off would go over
    all of JAX's objects, for a third of the pass's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _observed(jaxpr: Jaxpr, module: Any) -> Iterator[None]:
    """An observer gets a program once, and not its loops and branches again."""
    is_program = not (_is_nested.get() or module.lowering_parameters.for_export)
    token = _is_nested.set(True)
    try:
        if is_program and contents_of(jaxpr) & Has.CONVOLUTION:
            for observer in observers:
                observer(jaxpr, is_for_cuda(module))
        yield
    finally:
        _is_nested.reset(token)


def _lower(plainly: Any, module: Any, jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
    if not (contents := contents_of(jaxpr)):
        return plainly(module, jaxpr, *args, **kwargs)
    is_exported = module.lowering_parameters.for_export
    has_work = contents & Has.WRAPPED or (contents & Has.INSTALLED_WORK and not is_exported)
    # JAX may be lowering from within the mark, and what its rules trace must not get that.
    with unmarked(), _observed(jaxpr, module):
        if has_work and is_for_cuda(module):
            with _collector_paused():
                jaxpr = emit(optimise(jaxpr, partial(mode_in_module, module), is_exported), jaxpr)
        else:
            jaxpr = without_marks(jaxpr)
        return plainly(module, jaxpr, *args, **kwargs)


def install() -> None:
    wrap_jaxpr_lowering(_lower)
