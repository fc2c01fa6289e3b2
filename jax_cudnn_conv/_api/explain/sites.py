"""Runs the pass on a jaxpr and those within it, and says where in the program each node is."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from ..._passes import optimise
from ..._passes.graph import Node
from ..._runtime.jax_private import scopes_of
from ..._sharding.mode import mode_by_types
from .names import Paths, layer_names, paths_within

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
    node: Node
    equations: tuple[JaxprEqn, ...]  # The calls around its equation, and then that.
    layer: str  # By the path to its weights, if that is known.

    @property
    def name(self) -> str:
        scopes = (scope for equation in self.equations for scope in scopes_of(equation))
        # Equinox names a scope after a layer's class, which does not tell its layers apart.
        own = (s for s in scopes if s not in _JAXS_SCOPES and not s.startswith("eqx."))
        return "/".join(own) or self.layer

    @property
    def source(self) -> str:
        """The innermost line of the user's, or else of a framework's."""
        own = _line_outside(_PLUMBING + _FRAMEWORKS, self.equations)
        return own or _line_outside(_PLUMBING, self.equations)

    @property
    def repeats(self) -> int:
        lengths = (e.params["length"] for e in self.equations if e.primitive.name == "scan")
        return math.prod(length for length in lengths if isinstance(length, int))

    @property
    def bytes(self) -> int:
        """The size of its equation's operands and results."""
        equation = self.equations[-1]
        avals: list[Any] = [atom.aval for atom in (*equation.invars, *equation.outvars)]
        return sum(a.size * a.dtype.itemsize for a in avals if isinstance(a.size, int))


def find_sites(jaxpr: Jaxpr, paths: Paths, calls: tuple[JaxprEqn, ...] = ()) -> Iterator[Site]:
    """Yields a site for each node, in program order."""
    nodes = [
        node for node in optimise(jaxpr, mode_by_types).nodes if node.inputs or node.is_original
    ]
    names = layer_names(jaxpr, paths)
    for node in sorted(nodes, key=lambda node: node.origin.position):
        equations = (*calls, *node.origin.calls, node.origin.equation)
        yield Site(node, equations, names.get(node.origin.position, ""))
        for inner in jaxprs_in_params(node.params) if node.is_original else ():
            yield from find_sites(inner, paths_within(inner, node.inputs, paths), equations)
