"""The two ends of a norm, and the two linear maps that their derivatives are made of.

    GRADIENT_SUMS: values         ->  g = activation' * values,  and  (sum g, sum g * (x - centre))
    SPREAD:        values, small  ->  activation' * (values + small[0] + small[1] * (x - centre))

Each is the other's transpose. The moments' tangent is the first, and the affine map's the second.
"""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from .._fusion.activations import Fusable
from .._fusion.epilogue import cast
from .._runtime.jax_private import align_varying_axes
from .._runtime.options import Options
from .._runtime.slices import steady
from .._runtime.x64 import x64_for
from .._sharding.explicit import cuts_of, reshard_like, spec_of
from . import lowering
from .composite import composite
from .reduction import Reduction, small_dtype

# Returns the activation's cotangents and their sums from the call that makes the values, if it can.
Absorb = Callable[[Reduction, Options, jax.Array, Sequence[jax.Array]], Sequence[jax.Array] | None]


def _bind(primitive: Primitive, *operands: jax.Array, **params: Any) -> list[jax.Array]:
    return primitive.bind(*align_varying_axes(*steady(*operands)), **params)


def constant_moments(x: jax.Array, rows: int, options: Options) -> jax.Array:
    """As `Reduction.moments` stacks them. They have no derivative."""
    return _bind(MOMENTS, x, reduction=Reduction(rows), options=options)[0]


class Ends:
    """Of one norm. Both take their tangent from one wide copy of x, whose value is never computed.
    So the two parts of x's gradient, which largely cancel, are added up before they are rounded."""

    def __init__(self, x: jax.Array, rows: int, options: Options) -> None:
        self._x, self._wide = x, cast(x, small_dtype(x))
        self._rows, self._options = rows, options

    def moments(self) -> jax.Array:
        """The mean and the variance, stacked."""
        both = constant_moments(self._x, self._rows, self._options)
        params = {"reduction": Reduction(self._rows), "options": self._options}
        return _bind(AS_MOMENTS, self._x, self._wide, both, **params)[0]

    def affine(
        self,
        small: Sequence[jax.Array],
        activation: Fusable,
        residual: jax.Array | None,
        dtype: np.dtype,
    ) -> jax.Array:
        """From the centre, the scale and the shift. If the centre is far from x's mean, the mean
        follows, for the backward sums to be taken about. A residual is in `dtype`."""
        reduction, x = (
            Reduction(self._rows, activation, residual is not None and bool(activation)),
            jax.typeof(self._x),
        )
        stacked = reshard_like(jnp.stack(small, -2), small_type(reduction, x, len(small)))
        terms = [] if residual is None else [reshard_like(residual, x)]
        params = {"reduction": reduction, "options": self._options, "dtype": dtype, "absorb": None}
        return _bind(AFFINE, self._x, self._wide, stacked, *terms, **params)[0]


def small_type(reduction: Reduction, x: Any, stacked: int | None = None) -> Any:
    sharding = x.sharding.update(spec=spec_of(reduction.small(cuts_of(x), ())))
    shape = reduction.small(x.shape, stacked or reduction.results(x))
    return x.update(shape=shape, dtype=small_dtype(x), sharding=sharding, weak_type=False)


def _moments(x: jax.Array, *, reduction: Reduction, **_: Any) -> list[jax.Array]:
    return [reduction.moments(x)]


def _affine(
    x: jax.Array, _: Any, *rest: jax.Array, reduction: Reduction, dtype: np.dtype, **__: Any
) -> list[jax.Array]:
    return [reduction.affine(x, *rest).astype(dtype)]


def _lower_affine(ctx: Any, *operands: Any, **params: Any) -> Any:
    def apart(x: jax.Array, *rest: jax.Array, **params: Any) -> list[jax.Array]:
        # Or XLA shares float32 intermediates with the backward pass, and stores them.
        y = _affine(lax.optimization_barrier(x), *rest, **params)
        # Or it works out the whole chain of residuals anew for each block.
        return lax.optimization_barrier(y) if rest[2:] else y

    return lowering.lower_plainly(apart, ctx, *operands, **params)


def _gradient_sums(
    values: jax.Array, *known: jax.Array, reduction: Reduction, **_: Any
) -> list[jax.Array]:
    return [
        cast(reduction.times_derivative(values, *known), values.dtype),
        reduction.sums(values, *known),
    ]


def _spread(values: jax.Array, *rest: jax.Array, reduction: Reduction, **_: Any) -> list[jax.Array]:
    return [cast(reduction.spread(values, *rest), values.dtype)]


def _moments_jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    (both,) = MOMENTS.bind(*primals, **params)
    return [both], [ad.Zero(jax.typeof(both).to_tangent_aval())]


def _as_moments_jvp(primals: Any, tangents: Any, *, reduction: Reduction, options: Options) -> Any:
    (both,), x = AS_MOMENTS.bind(*primals, reduction=reduction, options=options), primals[0]
    with x64_for(x):
        coefficients = jnp.stack([both[..., 0, :]] * 3, -2)
        plain, dx = Reduction(reduction.rows, Fusable()), ad.instantiate_zeros(tangents[1])
        _, sums = _bind(GRADIENT_SUMS, dx, x, coefficients, reduction=plain, options=options)
        first, second = jnp.unstack(sums, axis=-2)
        # The variance is about the true mean, and `second` about the rounded one.
        for remainder in jnp.unstack(primals[2], axis=-2)[2:]:
            second -= remainder * first
        return [both], [
            jnp.stack([first / reduction.count(x), 2 * second / reduction.count(x)], -2)
        ]


def _affine_jvp(
    primals: Any, tangents: Any, *, reduction: Reduction, dtype: np.dtype, **params: Any
) -> Any:
    (y,) = AFFINE.bind(*primals, reduction=reduction, dtype=dtype, **params)
    (x, _, coefficients, *_), (_, dx, small, *terms) = primals, tangents
    with x64_for(x, y):
        centre, scale, shift, *mean = jnp.unstack(coefficients, axis=-2)
        terms = [term for term in terms if not isinstance(term, ad.Zero)]
        if not isinstance(dx, ad.Zero):
            terms.append(cast(dx * jnp.expand_dims(scale, reduction.positions(x)), dtype))
        values = sum(terms[1:], terms[0]) if terms else jnp.zeros_like(y)
        d_centre, d_scale, d_shift, *_ = jnp.unstack(ad.instantiate_zeros(small), axis=-2)
        if mean:
            distance = mean[0] - centre
            coefficients = jnp.stack([mean[0], scale, distance * scale + shift], -2)
            d_shift += distance * d_scale
        small = jnp.stack([d_shift - scale * d_centre, d_scale], -2)
        known = (x, coefficients, y)[: reduction.known]
        return [y], _bind(SPREAD, values, small, *known, reduction=reduction, **params)


def _gradient_sums_transpose(cotangents: Any, values: Any, *known: Any, **params: Any) -> list[Any]:
    with x64_for(values.aval):
        dense = map(ad.instantiate_zeros, cotangents)
        (result,) = _bind(SPREAD, *dense, *known, absorb=None, **params)
    return [reshard_like(result, values.aval.to_ct_aval()), *[None] * len(known)]


def _spread_transpose(
    cotangents: Any, *operands: Any, reduction: Reduction, options: Options, absorb: Absorb | None
) -> list[Any]:
    (cotangent,), known = cotangents, operands[2:]
    if isinstance(cotangent, ad.Zero):
        return [None] * len(operands)
    results = (absorb and absorb(reduction, options, cotangent, known)) or _bind(
        GRADIENT_SUMS, cotangent, *known, reduction=reduction, options=options
    )
    return [
        reshard_like(result, operand.aval.to_ct_aval()) if ad.is_undefined_primal(operand) else None
        for result, operand in zip(results, operands[:2], strict=True)
    ] + [None] * len(known)


def _batch(
    primitive: Primitive, operands: Any, axes: Any, *, reduction: Reduction, **params: Any
) -> Any:
    """The mapped axis makes more rows."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(array.shape[axis] for array, axis in pairs if axis is not None)
    fronted = [batching.bdim_at_front(array, axis, size) for array, axis in pairs]
    results = primitive.bind(
        *fronted, reduction=dataclasses.replace(reduction, rows=reduction.rows + 1), **params
    )
    return results, [0] * len(results)


MOMENTS = composite("norm_moments", _moments, lambda x, reduction, **_: [small_type(reduction, x)])
AS_MOMENTS = composite(
    "norm_as_moments",
    lambda *a, **_: [a[2][..., :2, :]],
    lambda x, *_, reduction, **__: [small_type(reduction, x, 2)],
)
AFFINE = composite(
    "norm_affine", _affine, lambda x, *_, dtype, **__: [x.update(dtype=dtype, weak_type=False)]
)
GRADIENT_SUMS = composite(
    "norm_gradient_sums",
    _gradient_sums,
    lambda values, x, *_, reduction, **__: [x.update(dtype=values.dtype), small_type(reduction, x)],
)
SPREAD = composite(
    "norm_spread", _spread, lambda values, _, x, *__, **___: [x.update(dtype=values.dtype)]
)

ad.primitive_jvps[MOMENTS] = _moments_jvp
ad.primitive_jvps[AS_MOMENTS] = _as_moments_jvp
ad.primitive_jvps[AFFINE] = _affine_jvp
ad.primitive_transposes[GRADIENT_SUMS] = _gradient_sums_transpose
ad.primitive_transposes[SPREAD] = _spread_transpose
for _primitive in MOMENTS, AS_MOMENTS, AFFINE, GRADIENT_SUMS, SPREAD:
    batching.primitive_batchers[_primitive] = partial(_batch, _primitive)
mlir.register_lowering(AFFINE, _lower_affine)
mlir.register_lowering(MOMENTS, partial(lowering.lower_for_cuda, _moments), platform="cuda")
mlir.register_lowering(
    GRADIENT_SUMS, partial(lowering.lower_for_cuda, _gradient_sums), platform="cuda"
)
