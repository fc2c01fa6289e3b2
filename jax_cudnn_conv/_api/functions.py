"""`cudnn_conv1d/2d/3d` and their transposes. Each is spelled out, for editors and type checkers."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from .._conv.problem import resolve_precision
from .._runtime.marks import marked
from . import geometry
from .activations import Activation
from .arguments import Sizes, per_axis, result_dtype
from .layout import Layout
from .padding import PaddingLike, parse_padding
from .terms import check_and_finish


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Arguments:
    x: ArrayLike
    w: ArrayLike
    bias: ArrayLike | None
    strides: Sizes
    padding: PaddingLike
    output_padding: Sizes | None = None
    dilation: Sizes
    groups: int
    upsample: Sizes = 1
    activation: Activation
    residual: ArrayLike | None
    layout: str
    precision: lax.PrecisionLike
    preferred_element_type: DTypeLike | None
    out_sharding: NamedSharding | PartitionSpec | None

    def convolve(self, rank: int, transposed: bool = False) -> jax.Array:
        with marked():
            return self._convolve(rank, transposed)

    def _convolve(self, rank: int, transposed: bool) -> jax.Array:
        caller = f"cudnn_conv{'_transpose' if transposed else ''}{rank}d"
        extra = self.output_padding
        if extra is not None:
            extra = per_axis(caller, "output_padding", extra, rank, least=0)
        x, w = jnp.asarray(self.x), jnp.asarray(self.w)
        arrays = Layout(caller, rank, self.layout, x, w, self.groups, transposed)
        layer = geometry.Layer(
            caller=caller,
            padding=parse_padding(caller, self.padding, rank),
            strides=per_axis(caller, "strides", self.strides, rank),
            dilation=per_axis(caller, "dilation", self.dilation, rank),
            groups=int(self.groups),
            precision=resolve_precision(self.precision),
            dtype=result_dtype(caller, x, w, self.preferred_element_type),
        )
        run = partial(geometry.adjoint, output_padding=extra)
        if not transposed:
            run = partial(
                geometry.forward, factors=per_axis(caller, "upsample", self.upsample, rank)
            )
        y = arrays.activations_out(run(layer, arrays.activations_in(x), arrays.kernel_in(w)))
        # Nothing is fused across a change of sharding, so none is asked for in vain.
        reshard = partial(jax.sharding.reshard, out_shardings=self.out_sharding)
        if (
            self.out_sharding is not None
            and jax.eval_shape(reshard, y).sharding != jax.typeof(y).sharding
        ):
            y = reshard(y)
        return check_and_finish(
            caller, y, self.bias, self.residual, self.activation,
            channel_axis=arrays.channel_axis, operand_dtype=x.dtype,
        )  # fmt: skip


def cudnn_conv1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: PaddingLike = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    upsample: Sizes = 1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """A 1-D convolution. The arguments are as in `cudnn_conv2d`.

    Example:
      >>> x, w = jnp.ones((2, 8, 16)), jnp.ones((3, 16, 32))
      >>> cudnn_conv1d(x, w, strides=2, activation="relu").shape
      (2, 4, 32)
    """
    return _Arguments(**locals()).convolve(1)


def cudnn_conv2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: PaddingLike = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    upsample: Sizes = 1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """A 2-D convolution: `activation(conv(x, w) + bias + residual)`.

    Args:
      x: Any number of batch axes, including none, then the spatial and channel axes in the
        order of `layout`.
      w: The kernel, of x's dtype. Its I axis is x's channels divided by `groups`.
      bias: One value for each output channel. That of a 16-bit layer may be float32.
      strides: An int, or one for each spatial axis.
      padding: "SAME", "SAME_LOWER", "VALID", "CAUSAL", "CIRCULAR", "REFLECT" or "EDGE" in any
        letter case; an int; or an int or a (low, high) pair for each spatial axis. Negative
        amounts crop. "CAUSAL" is for the first axis, and the others get "SAME".
      dilation: The spacing of the kernel's taps: an int, or one for each spatial axis.
      groups: How many independent groups the channels fall into.
      upsample: How often each position of x is repeated first, before any padding: an int, or one
        for each spatial axis. Where that pays, the repeats are never made.
      activation: "relu", "relu6", "leaky_relu", "elu", "sigmoid", "tanh", "silu", "gelu" (the
        tanh form), "gelu_exact", "hard_sigmoid", "hard_swish", or a function.
      residual: An array of the result's shape.
      layout: "NHWC" for channels last with an HWIO kernel, as in Flax, or "NCHW" for channels
        first with an OIHW kernel, as in PyTorch and Equinox.
      precision: As in `jax.lax`. float32 may use TF32 unless this is "highest" or the layer
        has few channels.
      preferred_element_type: The result's dtype, if wider than x's.
      out_sharding: The result's sharding, under explicit mesh axes.

    Example:
      >>> x, w = jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 16, 32))
      >>> cudnn_conv2d(x, w, strides=2, activation="relu").shape
      (2, 4, 4, 32)
    """
    return _Arguments(**locals()).convolve(2)


def cudnn_conv3d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: PaddingLike = "SAME",
    dilation: Sizes = 1,
    groups: int = 1,
    upsample: Sizes = 1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """A 3-D convolution. The arguments are as in `cudnn_conv2d`.

    Example:
      >>> x, w = jnp.ones((2, 8, 8, 8, 16)), jnp.ones((3, 3, 3, 16, 32))
      >>> cudnn_conv3d(x, w, strides=2, activation="relu").shape
      (2, 4, 4, 4, 32)
    """
    return _Arguments(**locals()).convolve(3)


def cudnn_conv_transpose1d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: PaddingLike = "SAME",
    output_padding: Sizes | None = None,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """The adjoint of `cudnn_conv1d`. The arguments are as in `cudnn_conv_transpose2d`.

    Example:
      >>> x, w = jnp.ones((2, 4, 32)), jnp.ones((3, 16, 32))
      >>> cudnn_conv_transpose1d(x, w, strides=2).shape
      (2, 8, 16)
    """
    return _Arguments(**locals()).convolve(1, transposed=True)


def cudnn_conv_transpose2d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: PaddingLike = "SAME",
    output_padding: Sizes | None = None,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """The adjoint of `cudnn_conv2d` with the same kernel and arguments, as in PyTorch.

    So w's O axis is x's channels, and the result has `groups` times I channels. For Flax's
    convention, use `conv_transpose` or the `ConvTranspose` layers.

    Args:
      output_padding: A strided convolution maps several sizes to x's. This picks the result's
        size among them, counting from the smallest. By default it is 0 for "VALID" and for
        explicit padding, and the other padding names give x's size times the stride.

    Example:
      >>> x, w = jnp.ones((2, 4, 4, 32)), jnp.ones((3, 3, 16, 32))
      >>> cudnn_conv_transpose2d(x, w, strides=2).shape
      (2, 8, 8, 16)
    """
    return _Arguments(**locals()).convolve(2, transposed=True)


def cudnn_conv_transpose3d(
    x: ArrayLike,
    w: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: Sizes = 1,
    padding: PaddingLike = "SAME",
    output_padding: Sizes | None = None,
    dilation: Sizes = 1,
    groups: int = 1,
    activation: Activation = None,
    residual: ArrayLike | None = None,
    layout: str = "NHWC",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """The adjoint of `cudnn_conv3d`. The arguments are as in `cudnn_conv_transpose2d`.

    Example:
      >>> x, w = jnp.ones((2, 4, 4, 4, 32)), jnp.ones((3, 3, 3, 16, 32))
      >>> cudnn_conv_transpose3d(x, w, strides=2).shape
      (2, 8, 8, 8, 16)
    """
    return _Arguments(**locals()).convolve(3, transposed=True)
