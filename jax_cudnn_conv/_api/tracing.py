"""Traces any call that a user could make, on copies of what it is given."""

import contextlib
import inspect
import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr

from .._accelerate import accelerate, accelerated_by
from .._runtime.jax_private import is_of_current_trace
from .._runtime.library import default_device
from .escapes import find_escapes, undoing_escapes


def _is_numeric(value: Any) -> bool:
    """Whether `jit` would trace it."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(
        value, jax.Array | jax.ShapeDtypeStruct | jax.core.Tracer | int | float | complex
    )


def _is_data(value: Any) -> bool:
    """Numbers and NumPy's integers are more likely to be flags and sizes."""
    if isinstance(value, np.ndarray):
        return _is_numeric(value) and value.dtype.kind not in "biu"
    return _is_numeric(value) and not isinstance(value, np.generic | int | float | complex)


class Place(NamedTuple):
    """Where an array is in a call."""

    owner: str  # "fn", "args[0]", a keyword, or "result"
    within: str

    def __str__(self) -> str:
        return f"{self.owner}/{self.within}" if self.within else self.owner


class TracedCall(NamedTuple):
    jaxpr: ClosedJaxpr  # Its results are the call's, and then the state that it changed.
    arrays: list[Any]
    places: list[Place]
    result_places: list[Place]


def _opened(tree: Any) -> tuple[list[tuple[Any, Any]], Callable[[Sequence[Any]], Any]]:
    """Its paths and leaves, with those of its nnx objects' state, and the way back to a copy.

    Not all nnx objects are pytrees, and two may share a part.
    """
    nnx: Any = sys.modules.get("flax.nnx")

    def is_object(value: Any) -> bool:
        return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)

    structure: Any
    state_structure: Any
    outer, structure = jax.tree.flatten_with_path(tree, is_object)
    if not (objects := [(path, leaf) for path, leaf in outer if is_object(leaf)]):
        return outer, structure.unflatten
    graph, state = nnx.split([leaf for _, leaf in objects])
    inner, state_structure = jax.tree.flatten_with_path(state)

    def close(leaves: Sequence[Any]) -> Any:
        copies = iter(nnx.merge(graph, state_structure.unflatten(leaves[: len(inner)])))
        others = iter(leaves[len(inner) :])
        return structure.unflatten(next(copies if is_object(x) else others) for _, x in outer)

    # A path in the state starts with its object's number, and ends with a variable's value.
    leaves = [((*objects[path[0].key][0], *path[1:-1]), leaf) for path, leaf in inner]
    return leaves + [(path, leaf) for path, leaf in outer if not is_object(leaf)], close


def _place(path: Sequence[Any], bound: int) -> Place:
    """The place of a path in a function, its arguments and its keywords. It has `bound` arguments
    itself."""
    part, *rest = path
    owner = "fn"
    if part.idx == 1 and (index := rest.pop(0).idx - bound) >= 0:
        owner = f"args[{index}]"
    elif part.idx == 2:
        owner = rest.pop(0).key
    return Place(owner, _text(rest))


def _text(path: Sequence[Any]) -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def _trace(call: Any, bound: int, is_traced: Callable[[Any], bool]) -> TracedCall:
    leaves, close = _opened(call)
    result_places: list[Place] = []

    def run(*arrays: Any) -> list[Any]:
        traced = iter(arrays)
        fn, args, kwargs = copies = close([next(traced) if is_traced(x) else x for _, x in leaves])
        result = fn(*args, **kwargs)
        made = [(Place("result", _text(path)), leaf) for path, leaf in _opened(result)[0]]
        # A step that only updates its model has no other result.
        given = set(map(id, arrays))
        made += [(_place(path, bound), x) for path, x in _opened(copies)[0] if id(x) not in given]
        escapes = find_escapes([leaf for _, leaf in made], is_of_current_trace)
        made += [(Place("state", ""), x) for x in jax.tree.leaves(escapes)]
        made = [
            (place, leaf) for place, leaf in made if is_of_current_trace(leaf) and _is_value(leaf)
        ]
        result_places[:] = [place for place, _ in made]
        return [leaf for _, leaf in made]

    arrays = [leaf for _, leaf in leaves if is_traced(leaf)]
    places = [_place(path, bound) for path, leaf in leaves if is_traced(leaf)]
    with undoing_escapes([leaf for _, leaf in leaves]):
        return TracedCall(jax.make_jaxpr(run)(*arrays), arrays, places, result_places)


def _unwrapped(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any, Any]:
    """The same call, with the arguments that `fn` has bound made explicit."""
    while True:
        if inspect.ismethod(fn):
            fn, args = fn.__func__, (fn.__self__, *args)
        elif type(fn) in (partial, jax.tree_util.Partial):
            fn, args, kwargs = fn.func, (*fn.args, *args), fn.keywords | kwargs
        elif (plain := accelerated_by(fn)) is not None and not inspect.isfunction(plain):
            inner, args, kwargs = _unwrapped(plain, args, kwargs)
            return accelerate(inner), args, kwargs
        else:
            return fn, args, kwargs


def trace_call(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TracedCall:
    """The call may work directly, or only under `jit`."""
    call = _unwrapped(fn, args, kwargs)
    bound = len(call[1]) - len(args)
    try:
        return _trace(call, bound, _is_data)
    except Exception:
        if any(_is_numeric(leaf) and not _is_data(leaf) for leaf in jax.tree.leaves(call)):
            with contextlib.suppress(Exception):  # The first error is the one to tell.
                return _trace(call, bound, _is_numeric)
        raise


def _is_value(tracer: Any) -> bool:
    """A reference cannot be a result."""
    return isinstance(jax.typeof(tracer), jax.core.ShapedArray)


def device_of(arguments: Any) -> Any:
    """Where jit would run: with its committed arguments, else on the default device."""
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer) and leaf.committed:
            return min(leaf.sharding.addressable_devices, key=operator.attrgetter("id"))
    return default_device()
