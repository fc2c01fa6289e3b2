"""A policy for `jax.checkpoint`, whose own do not know our primitives."""

from typing import Any

from jax.extend.core import Primitive

from .._conv.primitives import is_convolution


def convs_saveable(primitive: Primitive, *avals: Any, **params: Any) -> bool:
    """A `jax.checkpoint` policy that saves the results of convolutions, ours and lax's.

    To save matrix products too, combine it with `dots_saveable` by `save_from_both_policies`.

    Example:
      >>> block = jax.checkpoint(lambda x, w: jnp.sin(cudnn_conv2d(x, w)), policy=convs_saveable)
      >>> x, w = jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 16, 32))
      >>> report = explain(jax.value_and_grad(lambda w: block(x, w).sum()), w)
      >>> [conv.pass_ for conv in report]
      ['fprop', 'wgrad']
    """
    return is_convolution(primitive)
