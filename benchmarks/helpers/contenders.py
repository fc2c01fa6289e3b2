"""A layer's three passes as this library, XLA and PyTorch run them."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax

import jax_cudnn_conv

from .reference import Tensors
from .workload import Layer


@dataclasses.dataclass(frozen=True)
class Pass:
    call: Callable[[], Any]
    # From the call's result to a tensor in lax's layout. It is not timed.
    convert: Callable[[Any], torch.Tensor]


def jax_passes(function: Callable[..., jax.Array], layer: Layer, tensors: Tensors) -> list[Pass]:
    """Takes and returns HWIO kernels, so any change of their layout is part of the time."""
    x, w, dy = (jnp.from_dlpack(tensor) for tensor in tensors)
    conv = partial(layer.apply, function)

    def gradient(index: int, x: jax.Array, w: jax.Array, dy: jax.Array) -> jax.Array:
        return jax.vjp(conv, x, w)[1](dy)[index]

    calls = [partial(jax.jit(conv), x, w)]
    calls += [partial(jax.jit(partial(gradient, index)), x, w, dy) for index in (0, 1)]
    return [Pass(call, torch.from_dlpack) for call in calls]


def with_even_padding(layer: Layer) -> Layer:
    """PyTorch has no uneven padding. Rounding it up spares PyTorch a padded copy."""
    return dataclasses.replace(layer, padding=tuple((max(p), max(p)) for p in layer.padding))


def torch_passes(layer: Layer, tensors: Tensors) -> list[Pass]:
    """Everything is channels-last already, and 1-D runs as 2-D, where PyTorch has that layout."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = True
    x, w, dy = tensors
    window = tuple(range(layer.rank))

    def flip(w: torch.Tensor) -> torch.Tensor:
        """Between lax's kernel for a transposed layer and PyTorch's. Undoes itself."""
        if not layer.transposed:
            return w
        return w.flip(window).unflatten(-1, (layer.groups, -1)).transpose(-1, -3).flatten(-2)

    def enter(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor.unsqueeze(1) if layer.rank == 1 else tensor).contiguous().movedim(-1, 1)

    def leave(tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.movedim(1, -1)
        return tensor.squeeze(1) if layer.rank == 1 else tensor

    def per_axis(values: Any, fill: int) -> list[int]:
        return [fill, *values] if layer.rank == 1 else [*values]

    padding = [low for low, _ in layer.padding]
    if layer.transposed:
        padding = [reach - low for reach, low in zip(layer.reach, padding, strict=True)]
    geometry = (
        per_axis(layer.input_dilation if layer.transposed else layer.strides, 1),
        per_axis(padding, 0),
        per_axis(layer.kernel_dilation, 1),
        layer.transposed,
        per_axis([0] * layer.rank, 0),
        layer.groups,
    )
    x, w, dy = enter(x), enter(flip(w).movedim(-1, 0)), enter(dy)
    backward = partial(torch.ops.aten.convolution_backward, dy, x, w, None, *geometry)
    return [
        Pass(partial(torch.convolution, x, w, None, *geometry), leave),
        Pass(lambda: backward([True, False, False])[0], leave),
        Pass(lambda: backward([False, True, False])[1], lambda dw: flip(leave(dw).movedim(0, -1))),
    ]


CONTENDERS: dict[str, Callable[[Layer, Tensors], list[Pass]]] = {
    "ours": partial(jax_passes, jax_cudnn_conv.conv_general_dilated),
    "XLA": partial(jax_passes, lax.conv_general_dilated),
    "PyTorch": torch_passes,
}
