"""`accelerate`: runs a function under the mark that `_passes` looks for, and does nothing else."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from .._runtime.marks import marked
from .modules import keeping_parameters

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

# One for each function, or whatever holds a new one would be traced again. A wrapper keeps its
# function alive, and so its key unique.
_wrappers: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


def _run(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with marked():
        return fn(*args, **kwargs)


class _Calls:
    """A model that is no pytree, or any other object that can be called."""

    def __init__(self, model: Any) -> None:
        functools.update_wrapper(self, model, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _run(vars(self)["__wrapped__"], args, kwargs)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"accelerate(model) can only be called, and has no attribute {name!r}. Keep the model "
            f"as it is, and wrap the method that runs it: accelerate(model.apply) in linen, or "
            f"accelerate(model.fit) in Keras."
        )


def _wrap(fn: Any) -> Any:
    if not inspect.isroutine(fn) and not hasattr(fn, "__wrapped__"):
        return _Calls(fn)

    # Frameworks tell a method by its being a function, and keep their flags in its dictionary.
    @functools.wraps(fn, updated=("__dict__",) if inspect.isfunction(fn) else ())
    def accelerated(*args: Any, **kwargs: Any) -> Any:
        return _run(fn, args, kwargs)

    return accelerated


def _key(fn: Any) -> Any:
    return (id(fn.__self__), id(fn.__func__)) if inspect.ismethod(fn) else id(fn)


def accelerated_by(wrapper: Any) -> Any:
    """The function that it was made from, or None if it is no wrapper of ours."""
    fn = getattr(wrapper, "__wrapped__", None)
    return fn if _wrappers.get(_key(fn)) is wrapper else None


def accelerate(fn: _Callable) -> _Callable:
    """Returns `fn` with every `lax.conv_general_dilated` in it run by this library.

    The pointwise operations, sums, padding, upsampling and pooling around them are taken in too.
    It may stand inside or outside of `jax.jit`, `jax.grad` and `jax.vmap`, and calls `fn` just as
    its caller would. An Equinox or nnx module comes back as a module with the same parameters.

    Example:
      >>> def model(x, w):
      ...     return jax.nn.relu(jax.lax.conv(x, w, (1, 1), "SAME"))
      >>> x, w = jnp.ones((2, 16, 8, 8)), jnp.ones((32, 16, 3, 3))
      >>> jax.jit(accelerate(model))(x, w).shape
      (2, 32, 8, 8)
      >>> [conv.pass_ for conv in explain(accelerate(model), x, w)]
      ['fprop']
    """
    if not callable(fn):
        raise TypeError(
            f"accelerate: expected a function or a callable model, got {type(fn).__name__}. "
            f"For a model with an `apply` method, pass that."
        )
    if (model := keeping_parameters(fn, _run)) is not None:
        return model
    return cast(_Callable, _wrappers.setdefault(_key(fn), _wrap(fn)))
