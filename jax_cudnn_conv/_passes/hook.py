"""Runs the pass on each jaxpr that JAX lowers: a program's, and those of its loops and branches."""

import contextlib
import gc
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

from .._runtime.jax_private import wrap_jaxpr_lowering
from .._runtime.marks import KEYS, unmarked
from .._sharding.mode import mode_in_module
from . import optimise
from .emit import emit, without_marks

_has_marks: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def has_marks(jaxpr: Jaxpr) -> bool:
    """Also in its calls, loops and branches, so that the pass sees what is around them."""
    if jaxpr not in _has_marks:
        _has_marks[jaxpr] = any(
            not KEYS.isdisjoint(equation.ctx.xla_metadata or ())
            or any(map(has_marks, jaxprs_in_params(equation.params)))
            for equation in jaxpr.eqns
        )
    return _has_marks[jaxpr]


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


def _lower(plainly: Any, module: Any, jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
    if not has_marks(jaxpr):
        return plainly(module, jaxpr, *args, **kwargs)
    # JAX may be lowering from within the mark, and what its rules trace must not get that.
    with unmarked():
        if is_for_cuda(module):
            with _collector_paused():
                is_exported = module.lowering_parameters.for_export
                jaxpr = emit(optimise(jaxpr, partial(mode_in_module, module), is_exported), jaxpr)
        else:
            jaxpr = without_marks(jaxpr)
        return plainly(module, jaxpr, *args, **kwargs)


def install() -> None:
    wrap_jaxpr_lowering(_lower)
