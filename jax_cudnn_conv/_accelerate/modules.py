"""An accelerated model stays a model to its framework.

It becomes an instance of a subclass that overrides `__call__` alone. So it has the same fields,
methods and paths to its parameters, and checkpoints load in both directions.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

# Takes a function, its arguments and its keywords.
Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_PLAIN = "_jax_cudnn_conv_plain"


def _is_instance(value: Any, module: str, name: str) -> bool:
    """A framework has no instances until its import ends, and the launcher may import us first."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_pytree(value: Any) -> bool:
    return not jax.tree_util.all_leaves([value])


def _view(cls: type, model: Any) -> Any:
    """The two share one dictionary, so a change to either, such as `eval()`, holds for both."""
    view: Any = object.__new__(cls)
    object.__setattr__(view, "__dict__", vars(model))
    return view


@functools.cache
def _subclass(cls: Any, run: Run, **keywords: Any) -> type:
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(cls.__call__, (self, *args), kwargs)

    def reduce(self: Any, protocol: int) -> Any:
        # pickle would find the plain class under our name.
        return keeping_parameters, (_view(cls, self), run)

    members = {
        "__call__": functools.wraps(cls.__call__)(call),
        "__reduce_ex__": reduce,
        "__hash__": object.__hash__,  # For `jax.jit`. Equinox's own fails on arrays.
        "__module__": cls.__module__,
        "__doc__": cls.__doc__,
        _PLAIN: cls,
    }
    return type(cls)(f"Accelerated{cls.__name__}", (cls,), members, **keywords)


def _call(run: Run, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return run(model, args, kwargs)


def keeping_parameters(model: Any, run: Run) -> Any:
    """`model` with its calls made through `run`, or None if it is a mere function."""
    cls: Any = type(model)
    if hasattr(cls, _PLAIN):
        return model
    if _is_instance(model, "equinox", "Module"):
        return _view(_subclass(cls, run), model)
    if _is_instance(model, "flax.nnx", "Pytree"):
        return _view(_subclass(cls, run, pytree=_is_pytree(model)), model)
    if _is_pytree(model):
        return jax.tree_util.Partial(_caller(run), model)
    return None


@functools.cache
def _caller(run: Run) -> Callable[..., Any]:
    """Returns the same object each time, as it is part of the pytree's structure."""
    return functools.partial(_call, run)
