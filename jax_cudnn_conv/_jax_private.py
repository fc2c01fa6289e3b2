"""Everything that we use of JAX's private API, so that a JAX upgrade breaks one file at most."""

from jax._src.core import auto_insert_reshard as align_varying_axes
from jax._src.dispatch import apply_primitive
from jax._src.interpreters.partial_eval import dce_jaxpr
from jax._src.lax.lax import canonicalize_precision

__all__ = ["align_varying_axes", "apply_primitive", "canonicalize_precision", "dce_jaxpr"]
