"""`accelerate`: traces a function, and runs the trace with our convolutions in place of lax's."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .._options import current_options
from .interpreter import Interpreter
from .nnx_state import call_with_state

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def accelerate(fn: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Returns `fn` with every `lax.conv_general_dilated` in it run by this library.

    A bias, a residual and an activation that follow a convolution are fused into it. The arguments
    reach `fn` as they are. Its body is traced on every call, so put `jax.jit` around the result.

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

    @functools.wraps(fn, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        return call_with_state(Interpreter(current_options()).call, fn, args, kwargs)

    return accelerated
