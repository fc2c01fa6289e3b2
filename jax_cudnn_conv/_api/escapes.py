"""Keeps `explain` and `compare` from changing objects that are no pytrees, such as a Keras model.

Tracing a call would leave tracers in them, wherever the function keeps its state.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

Store = Callable[[Any], None]

# Globals lie beyond these. As under `jit`, a function must not keep its values there.
_NOT_ENTERED = (
    types.ModuleType,
    type,
    str,
    bytes,
    int,
    float,
    np.ndarray,
    jax.Array,
    jax.core.Tracer,
)


@functools.lru_cache(1024)
def _slots(cls: type) -> list[Any]:
    every = (member for base in cls.__mro__ for member in vars(base).values())
    return [member for member in every if isinstance(member, types.MemberDescriptorType)]


def _places(holder: Any) -> Iterator[tuple[Hashable, Store, Any]]:
    """What it holds, with the name of each place and how to fill it."""
    if isinstance(holder, types.FunctionType):
        for cell in holder.__closure__ or ():
            if cell != types.CellType():  # Only an empty cell equals an empty one.
                yield id(cell), partial(setattr, cell, "cell_contents"), cell.cell_contents
        return
    if isinstance(holder, dict | list | collections.deque):
        items = dict.items(holder) if isinstance(holder, dict) else enumerate(holder)
        yield from (((id(holder), k), partial(holder.__setitem__, k), v) for k, v in list(items))
    with contextlib.suppress(AttributeError):  # Unlike `vars`, this runs none of its code.
        yield from _places(object.__getattribute__(holder, "__dict__"))
    cls: Any = type(holder)
    for slot in _slots(cls):
        with contextlib.suppress(AttributeError):  # It was never filled.
            yield (id(holder), slot), partial(slot.__set__, holder), slot.__get__(holder)


def _items(value: Any) -> list[Any]:
    """A tuple cannot change, so what it holds counts as held by its own holder."""
    if not isinstance(value, tuple):
        return [value]
    return [inner for item in value for inner in _items(item)]


def _reachable(roots: list[Any]) -> Iterator[tuple[Hashable, Store, Any]]:
    waiting = list(roots)
    seen: dict[int, Any] = {}  # Keeps each alive, so that no other gets its id.
    while waiting:
        holder = waiting.pop()
        if isinstance(holder, _NOT_ENTERED) or id(holder) in seen:
            continue
        seen[id(holder)] = holder
        for name, store, value in _places(holder):
            yield name, store, value
            waiting += _items(value)


def find_escapes(roots: list[Any], is_escaping: Callable[[Any], bool]) -> list[Any]:
    """The escaping values, and the tuples with one, that can be reached from `roots`."""
    return [value for *_, value in _reachable(roots) if any(map(is_escaping, _items(value)))]


@contextlib.contextmanager
def undoing_escapes(roots: list[Any]) -> Iterator[None]:
    """Afterwards, puts back what tracers have replaced, as in a Keras model's variables."""
    before = {name: (store, value) for name, store, value in _reachable(roots)}
    try:
        yield
    finally:
        for name, _, value in _reachable(roots):
            store, old = before.get(name, (None, value))
            if (
                store
                and old is not value
                and any(isinstance(v, jax.core.Tracer) for v in _items(value))
            ):
                store(old)
