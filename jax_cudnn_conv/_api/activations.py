"""The activations that can be asked for by name."""

import re
from collections.abc import Callable
from functools import partial

import jax

from .._region.region import wide_dtype

Function = Callable[[jax.Array], jax.Array]
Activation = str | Function | None


@partial(jax.jit, static_argnames="approximate")
def _gelu(z: jax.Array, approximate: bool) -> jax.Array:
    """In 16 bits, `jax.nn.gelu` would round its constants."""
    return jax.nn.gelu(z.astype(wide_dtype(z.dtype)), approximate).astype(z.dtype)


_FUNCTIONS: dict[str, Function] = {
    "relu": jax.nn.relu,
    "relu6": jax.nn.relu6,
    "leaky_relu": jax.nn.leaky_relu,
    "elu": jax.nn.elu,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jax.nn.tanh,
    "silu": jax.nn.silu,
    "gelu": partial(_gelu, approximate=True),
    "gelu_exact": partial(_gelu, approximate=False),
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_swish": jax.nn.hard_swish,
}
ALIASES = {"swish": "silu", "hard_silu": "hard_swish"}
NAMES = tuple(_FUNCTIONS)


def _bare(name: str) -> str:
    """Drops case and separators, so that PyTorch's "Hardswish" and "LeakyReLU" are understood."""
    return re.sub(r"[\s_-]", "", name).lower()


def resolve_activation(caller: str, activation: Activation) -> Function:
    if activation is None:
        return lambda z: z
    if callable(activation):
        return activation
    if isinstance(activation, str):
        spellings = {name: name for name in NAMES} | ALIASES
        known = {_bare(spelling): name for spelling, name in spellings.items()}
        if _bare(activation) in known:
            return _FUNCTIONS[known[_bare(activation)]]
    raise ValueError(
        f"{caller}: activation must be None, a function, or one of {', '.join(NAMES)}. "
        f"Got {activation!r}."
    )
