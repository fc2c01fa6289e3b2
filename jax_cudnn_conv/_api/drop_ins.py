"""lax's own convolutions under the mark, with their signatures and results."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from .._runtime.marks import marked
from .arguments import per_axis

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
    with marked():
        return lax.conv_general_dilated(
            lhs, rhs, window_strides, padding, lhs_dilation, rhs_dilation, dimension_numbers,
            feature_group_count, batch_group_count, precision, preferred_element_type, out_sharding,
        )  # fmt: skip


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
    with marked():
        return lax.conv_transpose(
            lhs, rhs, strides, padding, rhs_dilation, dimension_numbers, transpose_kernel,
            precision, preferred_element_type, use_consistent_padding,
        )  # fmt: skip


def _check_steps(caller: str, **steps: Sequence[int] | None) -> None:
    """lax lets a zero stride through to a division, or to the compiler."""
    for name, values in steps.items():
        if values is not None and np.ndim(values) == 1:
            per_axis(caller, name, values, len(values))
