"""Tells quickly whether a jaxpr has anything for the pass."""

import enum
import functools
import weakref

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params

from .._conv.primitives import is_convolution
from .._runtime.marks import KEYS, Mark, mark_of, options_of
from .._runtime.options import Options


class Has(enum.IntFlag):
    """What is in a jaxpr, or in its calls, loops and branches."""

    METADATA = enum.auto()  # Of ours, which must not reach XLA.
    CONVOLUTION = enum.auto()
    WRAPPED = enum.auto()
    INSTALLED_WORK = enum.auto()  # `install` marks every program, and most have nothing to gain.


_contents: weakref.WeakKeyDictionary[Jaxpr, int] = weakref.WeakKeyDictionary()


def _of_equation(equation: JaxprEqn) -> int:
    if KEYS.isdisjoint(equation.ctx.xla_metadata or ()):
        return 0
    mark = mark_of(equation)
    return _flags(mark, equation.primitive, mark and options_of(equation))


@functools.lru_cache(1024)
def _flags(mark: Mark | None, primitive: Primitive, options: Options | None) -> int:
    found = Has.METADATA | (Has.CONVOLUTION if is_convolution(primitive) else 0)
    if mark is Mark.WRAPPED:
        found |= Has.WRAPPED
    is_narrowed = primitive is lax.dot_general_p and options and options.compute_dtype
    if mark is Mark.INSTALLED and (found & Has.CONVOLUTION or is_narrowed):
        found |= Has.INSTALLED_WORK
    return int(found)


def contents_of(jaxpr: Jaxpr) -> int:
    if jaxpr not in _contents:
        found = 0
        for equation in jaxpr.eqns:
            found |= _of_equation(equation)
            for inner in jaxprs_in_params(equation.params):
                found |= contents_of(inner)
        _contents[jaxpr] = found
    return _contents[jaxpr]
