"""What follows the sums: activation(y + bias + residual), in the widest of the dtypes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from .._conv.call import Term
from .._runtime.custom_call import Attributes
from .activations import Fusable

# The terms in the order of a call's operands, and whether each has the result's shape.
_IS_WHOLE = {"bias": False, "residual": True}


def widest(*typed: jax.typing.DTypeLike | jax.Array) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*typed)


def cast(array: jax.Array, dtype: np.dtype) -> jax.Array:
    """Unlike `astype`, it leaves a weak type alone."""
    return array if array.dtype == dtype else array.astype(dtype)


def named(array: jax.Array, names: Sequence[str]) -> jax.Array:
    return functools.reduce(checkpoint_name, names, array)


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """The bias is a vector or one for each example, and the residual is like y."""

    bias: jax.Array | None = None
    residual: jax.Array | None = None
    activation: Fusable = dataclasses.field(default_factory=Fusable)
    dtype: np.dtype | None = None  # Of the result, if it is cast to one.
    left_out: tuple[str, ...] | None = None  # Why no more joined, if somebody has looked.
    taken: tuple[str, ...] = ()  # What else has become part of the call, in words.
    names: tuple[str, ...] = ()  # For `jax.checkpoint`, of what the backward pass needs of it.
    # Binds one of the `CARRIERS` in the convolution's place, if nothing stays outside the call.
    carrier: Callable[..., jax.Array] | None = None

    @property
    def arrays(self) -> dict[str, jax.Array]:
        return {name: array for name in _IS_WHOLE if (array := getattr(self, name)) is not None}

    def __bool__(self) -> bool:
        return bool(self.arrays or self.activation)

    def form(self, dtype: np.dtype) -> "Form":
        """After sums of that dtype."""
        terms = tuple(
            Term(name, array.dtype, _IS_WHOLE[name], name == "bias" and array.ndim == 2)
            for name, array in self.arrays.items()
        )
        result = widest(dtype, *self.arrays.values()) if self.dtype is None else self.dtype
        return Form(terms, self.activation, result, self.names)

    def apply(
        self, y: jax.Array, channel_axis: int = -1, batch_axis: int = 0, keeping_sign: bool = False
    ) -> jax.Array:
        """As plain JAX operations."""
        wide = widest(y, *self.arrays.values()) if self.arrays else y.dtype
        y = cast(named(y, self.names), wide)

        def spread(term: jax.Array) -> jax.Array:
            axes = (batch_axis, channel_axis % y.ndim)[-term.ndim :]
            others = [axis for axis in range(y.ndim) if axis not in axes]
            return jnp.expand_dims(cast(term.T if axes[0] > axes[-1] else term, wide), others)

        if self.bias is not None:
            y = y + spread(self.bias)
        if self.residual is not None:
            y = y + cast(self.residual, wide)
        y = self.activation.keeping_sign(y) if keeping_sign else self.activation(y)
        return y if self.dtype is None else cast(y, self.dtype)

    def map_residual(self, function: Callable[[jax.Array], jax.Array]) -> "Epilogue":
        if self.residual is None:
            return self
        return dataclasses.replace(self, residual=function(self.residual))


@dataclasses.dataclass(frozen=True)
class Form:
    """An epilogue without its arrays, as a primitive's parameter."""

    terms: tuple[Term, ...]
    activation: Fusable
    dtype: np.dtype
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        names = [f"{t.name} for each example" if t.by_example else t.name for t in self.terms]
        return ", ".join(names + [str(self.activation)] * bool(self.activation))

    def fill(self, arrays: Sequence[jax.Array]) -> Epilogue:
        given = {term.name: array for term, array in zip(self.terms, arrays, strict=True)}
        return Epilogue(
            given.get("bias"), given.get("residual"), self.activation, self.dtype, names=self.names
        )

    def finish(self, y: jax.Array, terms: Sequence[jax.Array]) -> jax.Array:
        """In a lowering of the fused primitive, whose derivative looks at the result."""
        return self.fill(terms).apply(y, keeping_sign=True)

    def attributes(self, batch: int) -> Attributes:
        """ffi/fusion/epilogue.cc reads them."""
        wide = widest(self.dtype, *(term.dtype for term in self.terms))
        return {
            **{term.name: 1 for term in self.terms},
            **{f"{term.name}_dtype": term.dtype.name for term in self.terms},
            "bias_rows": batch if self.terms[0].by_example else 1,
            "activation": self.activation.name,
            "slope": float(np.asarray(self.activation.slope, wide)),  # Rounded as in `jax.nn`.
        }
