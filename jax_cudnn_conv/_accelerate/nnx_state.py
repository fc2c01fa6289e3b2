"""Lets a traced function change the `flax.nnx` objects among its arguments.

nnx forbids a change to an object from outside the current trace, as a batch norm would make. So the
function gets copies, and what it changes in them is written back.
"""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax


def call_with_state(
    run: Callable[[Callable[[], Any]], Any], fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """`fn(*args, **kwargs)`, inside of `run`."""
    nnx = sys.modules.get("flax.nnx")  # Without it, there can be no such objects.

    def is_object(value: Any) -> bool:
        return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)

    if inspect.ismethod(fn) and is_object(fn.__self__):
        fn, args = fn.__func__, (fn.__self__, *args)
    leaves, tree = jax.tree.flatten((fn, args, kwargs), is_object) if nnx else ([], None)
    objects = {i: leaf for i, leaf in enumerate(leaves) if is_object(leaf)}
    if nnx is None or tree is None or not objects:
        return run(lambda: fn(*args, **kwargs))
    graph, state = nnx.split(objects)

    def contents(copies: Any) -> dict[Any, Any]:
        return {path: (v, jax.tree.leaves(v)) for path, v in nnx.to_flat_state(nnx.state(copies))}

    def on_copies() -> Any:
        copies = nnx.merge(graph, state, copy=True)
        before = contents(copies)
        fn, args, kwargs = tree.unflatten(copies.get(i, leaf) for i, leaf in enumerate(leaves))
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
