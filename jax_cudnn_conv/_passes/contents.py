"""Tells quickly whether a jaxpr has anything for the pass."""

import enum
import functools
import operator
import weakref

from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from .._conv.primitives import is_convolution
from .._runtime.marks import KEYS, Mark, mark_of, options_of


class Has(enum.Flag):
    """What is in a jaxpr, or in its calls, loops and branches."""

    METADATA = enum.auto()  # Of ours, which must not reach XLA.
    CONVOLUTION = enum.auto()
    WRAPPED = enum.auto()
    INSTALLED_WORK = enum.auto()  # `install` marks every program, and most have nothing to gain.


_contents: weakref.WeakKeyDictionary[Jaxpr, Has] = weakref.WeakKeyDictionary()


def _of_equation(equation: JaxprEqn) -> Has:
    mark, found = mark_of(equation), Has.METADATA
    if is_convolution(equation.primitive):
        found |= Has.CONVOLUTION
    if mark is Mark.WRAPPED:
        found |= Has.WRAPPED
    elif mark is Mark.INSTALLED and (Has.CONVOLUTION in found or _is_mixed_product(equation)):
        found |= Has.INSTALLED_WORK
    return found


def _is_mixed_product(equation: JaxprEqn) -> bool:
    options = options_of(equation) if equation.primitive is lax.dot_general_p else None
    return bool(options and options.compute_dtype)


def contents_of(jaxpr: Jaxpr) -> Has:
    if jaxpr not in _contents:
        # Flags are slow to combine, and most equations differ in nothing that counts here.
        kinds = {(equation.primitive, equation.ctx): equation for equation in jaxpr.eqns}
        ours = (e for e in kinds.values() if not KEYS.isdisjoint(e.ctx.xla_metadata or ()))
        inner = (each for equation in jaxpr.eqns for each in jaxprs_in_params(equation.params))
        found = {*map(_of_equation, ours), *map(contents_of, inner)}
        _contents[jaxpr] = functools.reduce(operator.or_, found, Has(0))
    return _contents[jaxpr]
