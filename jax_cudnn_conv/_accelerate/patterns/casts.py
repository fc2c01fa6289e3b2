"""A cast of 16-bit sums to float32, as a float32 bias brings about, and the cast back."""

import jax.numpy as jnp
from jax import lax

from ..chain import Chain
from ..graph import Graph


def join(graph: Graph, chain: Chain) -> Chain | None:
    index = graph.only_user(chain.result)
    if index is None or graph.equations[index].primitive is not lax.convert_element_type_p:
        return None
    old, new = chain.aval, graph.equations[index].outvars[0].aval
    if chain.widened_from is not None:
        is_back = new == old.update(dtype=chain.widened_from) and chain.is_wide
        return chain.extended(graph, index, widened_from=None) if is_back else None
    # XLA applies an epilogue that is never cast back. What has joined already is spared that.
    is_bare = not chain.shifts and chain.residual is None
    widens = old.dtype in (jnp.float16, jnp.bfloat16) and new == old.update(
        dtype=jnp.dtype("float32")
    )
    if not widens or chain.activation:
        return None
    return chain.extended(
        graph, index, widened_from=old.dtype, must_narrow=not is_bare, has_gained=False
    )
