"""A mask in a bit for each element. Channel c is bit c % 8 of byte c // 8."""

import jax
import jax.numpy as jnp
import numpy as np

BYTE = np.dtype(np.int8)


def pack_bits(mask: jax.Array) -> jax.Array:
    return jnp.packbits(mask.astype(bool), -1, "little").view(BYTE)


def unpack_bits(packed: jax.Array) -> jax.Array:
    return jnp.unpackbits(packed.view(np.uint8), -1, bitorder="little").astype(bool)
