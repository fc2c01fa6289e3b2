"""Finds the convolutions of a jaxpr, and where in the user's program each comes from."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ..._accelerate.graph import Graph
from ..._accelerate.joining import find_chains
from ..._fusion.primitive import is_convolution
from ..._runtime.findings import Finding, findings_of
from ..._runtime.jax_private import is_backward, scopes_of
from ..._runtime.options import current_options

_PLUMBING = ("jax", "jax_cudnn_conv")
_FRAMEWORKS = ("flax", "equinox", "haiku", "keras", "optax")
_JAXS_SCOPES = ("checkpoint", "rematted_computation")
_STANDARD_FOLDER = os.path.dirname(functools.__file__)


def _line_outside(packages: tuple[str, ...], equations: tuple[JaxprEqn, ...]) -> str:
    files = (getattr(sys.modules.get(name), "__file__", None) for name in packages)
    folders = tuple(os.path.dirname(file) + os.sep for file in files if file)
    # A traceback ends where its jaxpr's function was called.
    for equation in reversed(equations):
        traceback: Any = equation.source_info.traceback
        for frame in traceback.frames if traceback else []:
            path: str = frame.file_name
            if not path.startswith(folders) and os.path.dirname(path) != _STANDARD_FOLDER:
                return f"{os.path.basename(path)}:{frame.line_num}"
    return ""


@dataclasses.dataclass(frozen=True)
class Site:
    equations: tuple[JaxprEqn, ...]  # The calls around an equation, and then that.
    could_join: str = ""  # What `accelerate` would take in, of the equations after it.

    @property
    def name(self) -> str:
        scopes = (scope for equation in self.equations for scope in scopes_of(equation))
        # Equinox names a scope after a layer's class, which does not tell its layers apart.
        return "/".join(s for s in scopes if s not in _JAXS_SCOPES and not s.startswith("eqx."))

    @property
    def source(self) -> str:
        """The innermost line of the user's, or else of a framework's."""
        own = _line_outside(_PLUMBING + _FRAMEWORKS, self.equations)
        return own or _line_outside(_PLUMBING, self.equations)

    @property
    def repeats(self) -> int:
        lengths = (e.params["length"] for e in self.equations if e.primitive.name == "scan")
        return math.prod(length for length in lengths if isinstance(length, int))


def _could_join(jaxpr: Jaxpr) -> dict[int, str]:
    found = {}
    for chain in find_chains(Graph(jaxpr.eqns, jaxpr.outvars), current_options()):
        equation = jaxpr.eqns[chain.indices[0]]
        terms = [("a bias", shift.term.atom) for shift in chain.shifts]
        terms += [("a residual", chain.residual)] * (chain.residual is not None)
        new = [name for name, atom in terms if not any(atom is a for a in equation.invars[2:])]
        form = equation.params.get("epilogue")
        new += [str(chain.activation)] * bool(chain.activation and not (form and form.activation))
        found[chain.indices[0]] = ", ".join(dict.fromkeys(new))
    return found


def find_sites(jaxpr: Jaxpr, calls: tuple[JaxprEqn, ...] = ()) -> Iterator[Site]:
    could_join = _could_join(jaxpr)
    for index, equation in enumerate(jaxpr.eqns):
        equations = (*calls, equation)
        if is_convolution(equation.primitive):
            is_gradient = any(map(is_backward, equations))
            yield Site(equations, "" if is_gradient else could_join.get(index, ""))
        for inner in jaxprs_in_params(equation.params):
            yield from find_sites(inner, equations)


def find_findings(jaxpr: Jaxpr, calls: tuple[JaxprEqn, ...] = ()) -> Iterator[tuple[Finding, Site]]:
    """Once for each equation that has come of one."""
    for equation in jaxpr.eqns:
        equations = (*calls, equation)
        if found := findings_of(equation):
            yield found[-1], Site(equations)
            continue
        for inner in jaxprs_in_params(equation.params):
            yield from find_findings(inner, equations)
