"""Random operands, and the three passes from their definition in float64, without cuDNN."""

import itertools
import math

import torch

from .workload import Layer

Tensors = tuple[torch.Tensor, ...]

# The test suite's bounds on `error`. float32 runs as TF32.
TOLERANCE = {"bfloat16": 1.6e-2, "float16": 2e-3, "float32": 4e-3, "float64": 1e-12}
_PART = 1 << 24  # Elements to compare at once, in float64.


def random_tensors(layer: Layer, *leading: int) -> Tensors:
    """x, w and the cotangent of y, with any `leading` axes."""
    torch.manual_seed(0)
    dtype = getattr(torch, layer.dtype)
    shapes = (layer.x, layer.w, layer.y)
    return tuple(torch.randn(*leading, *s, dtype=dtype, device="cuda") for s in shapes)


def three_passes(layer: Layer, tensors: Tensors) -> Tensors:
    x, w, dy = (tensor.double().unflatten(-1, (layer.groups, -1)) for tensor in tensors)
    spans = [(n - 1) * s + 1 for n, s in zip(layer.x[1:-1], layer.input_dilation, strict=True)]
    sizes = [span + sum(pads) for span, pads in zip(spans, layer.padding, strict=True)]
    real = (
        slice(None),
        *(
            slice(low, low + span, step)
            for (low, _), span, step in zip(layer.padding, spans, layer.input_dilation, strict=True)
        ),
    )
    padded = x.new_zeros((layer.x[0], *sizes, *x.shape[-2:]))
    padded[real] = x
    y, dx, dw = torch.zeros_like(dy), torch.zeros_like(padded), torch.zeros_like(w)
    for tap in itertools.product(*map(range, layer.w[:-2])):
        axes = zip(tap, layer.kernel_dilation, layer.y[1:-1], layer.strides, strict=True)
        seen = (slice(None), *(slice(r * d, r * d + (n - 1) * s + 1, s) for r, d, n, s in axes))
        if layer.w[-2] == 1:  # Matrix products with a side of 1 are slow.
            y.addcmul_(padded[seen], w[tap][0])
            dx[seen] += (dy * w[tap][0]).sum(-1, keepdim=True)
            dw[tap][0] = (padded[seen] * dy).flatten(0, -3).sum(0)
        else:
            y += torch.einsum("...gc,cgk->...gk", padded[seen], w[tap])
            dx[seen] += torch.einsum("...gk,cgk->...gc", dy, w[tap])
            dw[tap] = torch.einsum("ngc,ngk->cgk", padded[seen].flatten(0, -3), dy.flatten(0, -3))
    return y.flatten(-2), dx[real].flatten(-2), dw.flatten(-2)


def error(actual: torch.Tensor, expected: torch.Tensor, least_size: float = 0) -> float:
    """The largest error of any element, as a share of its own size plus the typical size."""
    parts = [tensor.flatten().split(_PART) for tensor in (actual, expected)]
    typical = math.sqrt(sum(part.double().square().sum() for part in parts[1]) / expected.numel())
    typical = max(typical, least_size)
    shares = (
        (a.double() - e).abs() / (e.double().abs() + typical) for a, e in zip(*parts, strict=True)
    )
    return max(float(share.nan_to_num(torch.inf).max()) for share in shares)
