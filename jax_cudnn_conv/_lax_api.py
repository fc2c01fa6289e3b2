"""Drop-in replacements for `lax.conv_general_dilated` and `lax.conv_transpose`.

Each traces lax's own function and reads the equation that it binds. So defaults, padding rules and
errors are lax's, in whichever version is installed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from ._arguments import per_axis, resolve_precision
from ._geometry import make_problem
from ._primitives import bind
from ._problem import Pass, extent
from ._sharding import reshard_like
from ._xla import adjoint_kernel

DimensionNumbers = tuple[str, str, str] | lax.ConvDimensionNumbers | None


def conv_general_dilated(
    lhs: jax.Array,
    rhs: jax.Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: DimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with the same arguments and results.

    It fits the `conv_general_dilated=` hook of Flax's own layers.
    """
    _check_steps(
        "conv_general_dilated",
        window_strides=window_strides, lhs_dilation=lhs_dilation, rhs_dilation=rhs_dilation,
    )  # fmt: skip

    def reference(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(
            lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
            feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding,
        )  # fmt: skip

    return _run_equation(_equation(reference, lhs, rhs), lhs, rhs)


def conv_transpose(
    lhs: jax.Array,
    rhs: jax.Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: DimensionNumbers = None,
    transpose_kernel: bool = False,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    use_consistent_padding: bool = False,
) -> jax.Array:
    """`jax.lax.conv_transpose`, with the same arguments and results."""
    _check_steps("conv_transpose", strides=strides, rhs_dilation=rhs_dilation)

    def reference(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return lax.conv_transpose(
            lhs, rhs, strides, padding, rhs_dilation, dimension_numbers, transpose_kernel,
            precision, preferred_element_type, use_consistent_padding,
        )  # fmt: skip

    equation = _equation(reference, lhs, rhs)
    if transpose_kernel:
        outputs, inputs, *spatial = equation.params["dimension_numbers"].rhs_spec
        rhs = jnp.swapaxes(lax.rev(rhs, spatial), outputs, inputs)
    return _run_equation(equation, lhs, rhs)


def _check_steps(caller: str, **steps: Sequence[int] | None) -> None:
    """lax lets a zero stride through to a division, or to the compiler."""
    for name, values in steps.items():
        if values is not None and np.ndim(values) == 1:
            per_axis(caller, name, values, len(values))


def _equation(reference: Callable[..., jax.Array], lhs: jax.Array, rhs: jax.Array) -> JaxprEqn:
    equations = jax.make_jaxpr(reference)(lhs, rhs).eqns
    (equation,) = (e for e in equations if e.primitive is lax.conv_general_dilated_p)
    return equation


def _run_equation(equation: JaxprEqn, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    params = equation.params
    result: Any = equation.outvars[0].aval
    x_order, y_order = (
        (batch, *spatial, feature) for batch, feature, *spatial in params["dimension_numbers"][::2]
    )
    outputs, inputs, *window = params["dimension_numbers"].rhs_spec
    x, w = jnp.transpose(lhs, x_order), jnp.transpose(rhs, (*window, inputs, outputs))

    groups = params["feature_group_count"]
    if (count := params["batch_group_count"]) > 1:
        # Groups of the batch become groups of channels.
        batch, *sizes, channels = x.shape
        x = jnp.moveaxis(x.reshape(count, batch // count, *sizes, channels), 0, -2)
        x, groups = x.reshape(batch // count, *sizes, count * channels), count

    out = [result.shape[axis] for axis in y_order[1:-1]]
    y = _convolve(x, w, out, groups, result.dtype, params)
    return reshard_like(jnp.transpose(y, np.argsort(y_order).tolist()), result)


def _convolve(
    x: jax.Array, w: jax.Array, out: list[int], groups: int, dtype: np.dtype, params: dict[str, Any]
) -> jax.Array:
    strides, spread, dilation = (
        tuple(map(int, params[name])) for name in ("window_strides", "lhs_dilation", "rhs_dilation")
    )
    low = [low for low, _ in params["padding"]]
    precision = resolve_precision(params["precision"] or lax.Precision.DEFAULT)
    if set(spread) <= {1}:
        problem = make_problem(
            x.shape[0], w.shape, groups, precision,
            size=x.shape[1:-1], out=out, stride=strides, dilation=dilation, low=low,
        )  # fmt: skip
        return bind(Pass.FPROP, problem, dtype, x=x, w=w)

    # Convolving a spread-out input is the input gradient of a strided convolution, which never
    # multiplies the zeros in between. A stride on top of that picks from its result.
    w = adjoint_kernel(w, groups)
    problem = make_problem(
        x.shape[0], w.shape, groups, precision,
        size=[extent(n, stride) for n, stride in zip(out, strides, strict=True)],
        out=x.shape[1:-1], stride=spread, dilation=dilation,
        low=[extent(k, d) - 1 - lo for k, d, lo in zip(w.shape, dilation, low, strict=False)],
    )  # fmt: skip
    y = bind(Pass.DGRAD, problem, dtype, y=x, w=w)
    return y if set(strides) == {1} else lax.slice(y, (0,) * y.ndim, y.shape, (1, *strides, 1))
