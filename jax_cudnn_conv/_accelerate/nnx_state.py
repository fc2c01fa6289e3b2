"""Lets a traced function change the `flax.nnx` objects among its arguments.

nnx forbids a change to an object from outside the current trace, as a batch norm would make. So the
function gets copies, and what it changes in them is written back.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import jax


def call_with_state(
    run: Callable[[Callable[[], Any]], Any], fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`fn(*args, **kwargs)`, inside of `run`."""
    plain = partial(fn, *args, **kwargs)
    if (nnx := sys.modules.get("flax.nnx")) is None:  # Then there can be no such objects.
        return run(plain)

    def is_object(value: Any) -> bool:
        return isinstance(value, nnx.Pytree | nnx.Variable)

    if inspect.ismethod(fn) and is_object(fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    leaves, tree = jax.tree.flatten((fn, args, kwargs), is_object)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    if not objects:
        return run(plain)
    graph, state = nnx.split(objects)

    def contents(copies: Any) -> dict[Any, Any]:
        return {path: (v, jax.tree.leaves(v)) for path, v in nnx.to_flat_state(nnx.state(copies))}

    def on_copies() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        before = contents(copies)
        fn, args, kwargs = jax.tree.unflatten(
            tree, [copies.get(i, x) for i, x in enumerate(leaves)]
        )
        result = fn(*args, **kwargs)
        changed = [
            (path, variable)
            for path, (variable, arrays) in contents(copies).items()
            if path not in before or list(map(id, arrays)) != list(map(id, before[path][1]))
        ]
        return result, changed

    result, changed = run(on_copies)
    if changed:
        nnx.update(objects, nnx.from_flat_state(dict(changed)))
    return result
