"""Blocks drawn at random, in the dtypes and channel counts that our kernels take: layers, with
arbitrary pointwise graphs and reductions between them."""

import dataclasses
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

SMOOTH = (
    jax.nn.silu, jax.nn.gelu, jax.nn.mish, jnp.tanh, jax.nn.sigmoid, jnp.negative, jnp.sin,
    partial(jax.nn.gelu, approximate=False), jax.nn.elu,
    lambda z: z + jnp.sin(z) ** 2, lambda z: z * lax.rsqrt(1 + z * z),
    lambda z: jnp.log1p(z * z), lambda z: jax.nn.relu(z) ** 2 / (1 + abs(z)), lambda z: 0.7 * z,
)  # fmt: skip
# With the inputs at which their slopes jump.
KINKED = (
    (jax.nn.relu, [0]), (jax.nn.relu6, [0, 6]), (jax.nn.leaky_relu, [0]), (jnp.abs, [0]),
    (lambda z: jnp.maximum(z, 0.2 * z), [0]), (lambda z: jnp.clip(z, -1, 0.5), [-1, 0.5]),
    (lambda z: jnp.where(z > 0.5, z, jnp.tanh(z - 0.5) + 0.5), [0.5]), (jax.nn.hard_swish, [-3, 3]),
)  # fmt: skip


@dataclasses.dataclass
class Block:
    """Each step adds a value. `run` is given the input, the parameters and a record to fill."""

    rng: np.random.Generator
    is_first: bool  # Whether the channels are.
    has_kinks: bool
    shapes: list  # Channels last.
    parameters: list = dataclasses.field(default_factory=list)
    steps: list = dataclasses.field(default_factory=list)
    story: list = dataclasses.field(default_factory=list)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def parameter(self, shape, scale=1.0):
        self.parameters.append(scale * self.rng.standard_normal(shape))
        return len(self.parameters) - 1

    def placed(self, axes):
        return (axes[0], axes[3], axes[1], axes[2]) if self.is_first else tuple(axes)

    def spread(self, *kept):
        return self.placed([n if i in kept else 1 for i, n in enumerate(self.shapes[-1])])

    def add(self, draw):
        step, shape = draw(self, self.shapes[-1])
        self.steps.append(step)
        self.shapes.append(shape)
        self.story.append(f"{draw.__name__}: {shape}")


@dataclasses.dataclass
class Record:
    values: list
    parameters: list
    sums: list = dataclasses.field(default_factory=list)  # They are results too.
    margins: list = dataclasses.field(default_factory=list)  # From the kinks.


def layer(b, shape):
    n, h, w, c = shape
    window, stride, is_depthwise = b.pick(1, 3, 3), b.pick(1, 1, 1, 2), b.rng.random() < 0.15
    outputs = c if is_depthwise else b.pick(c, c, 16, 32, 24, 4)
    inputs, factor = (
        1 if is_depthwise else c,
        b.pick(1, 1, 1, 1, 2) if stride == 1 and h * w < 100 else 1,
    )
    kernel = b.parameter((window, window, inputs, outputs), (window**2 * inputs) ** -0.5)
    layout = "NCHW" if b.is_first else "NHWC"

    def convolve(x, r):
        x = x.repeat(factor, layout.index("H")).repeat(factor, layout.index("W"))
        return lax.conv_general_dilated(
            x, r.parameters[kernel].astype(x.dtype), (stride,) * 2, "SAME", None, None,
            (layout, "HWIO", layout), c // inputs,
        )  # fmt: skip

    return convolve, (n, -(-h * factor // stride), -(-w * factor // stride), outputs)


def unary(b, shape):
    function, kinks = b.pick(*KINKED) if b.has_kinks and b.pick(0, 1) else (b.pick(*SMOOTH), [])

    def apply(x, r):
        # An exact zero, as from a mask, is on the same side in every precision.
        r.margins += [jnp.where(x == kink, 1, abs(x - kink)).min() for kink in kinks]
        return function(x)

    return apply, shape


def binary(b, shape):
    """An operation with a parameter that varies along any axes, or with an earlier value."""
    kept = b.pick(
        (3,), (3,), (3,), (0, 3), (0, 3), (0,), (), (1, 2), (0, 1, 2, 3), None, None, None
    )
    earlier = b.pick(*(i for i, other in enumerate(b.shapes) if other == shape))
    index = None if kept is None else b.parameter(b.spread(*kept))
    combine = b.pick(
        *[jnp.add] * 4, lambda x, t: t - x / 2, lambda x, t: x * jnp.tanh(t),
        lambda x, t: x / (1 + t * t), lambda x, t: x * (1 + t / 4),
    )  # fmt: skip
    is_joined, axis = 3 in (kept or ()) and b.rng.random() < 0.25, 1 if b.is_first else 3

    def apply(x, r):
        term = r.values[earlier] if kept is None else r.parameters[index].astype(x.dtype)
        if is_joined:
            term = jnp.concatenate(jnp.split(term, [shape[3] // 2], axis)[::-1], axis)
        return combine(x, term)

    return apply, shape


def dropout(b, shape):
    draws = b.rng.random(b.pick(b.placed(shape), b.spread(0, 3))).astype("float32")
    keeps = b.pick(lambda: draws < 0.8, lambda: 2 * jnp.asarray(draws) < 1.6)
    return lambda x, r: jnp.where(keeps(), x / 0.8, 0), shape


def _axes(b):
    axes = b.pick((0, 1, 2), (0, 1, 2), (1, 2), (1, 2), (1, 2, 3), (3,), (0, 1), (0, 1, 2, 3))
    return tuple(i for i, axis in enumerate(b.placed(range(4))) if axis in axes)


def norm(b, shape):
    axes, split, is_wide = _axes(b), b.placed(shape), b.rng.random() < 0.8
    if b.rng.random() < 0.35 and shape[3] % 2 == 0:
        n, h, w, c = shape
        split, axes = (
            ((n, 2, c // 2, h, w), (2, 3, 4)) if b.is_first else ((n, h, w, 2, c // 2), (1, 2, 4))
        )
    mean = partial(jnp.mean, axis=axes, keepdims=True)
    standardise = b.pick(
        lambda x: (x - mean(x)) * lax.rsqrt(abs(mean(x * x) - mean(x) ** 2) + 0.3),
        lambda x: (x - mean(x)) * lax.rsqrt(x.var(axes, keepdims=True) + 0.3),
        lambda x: (d := mean(x) - x) / jnp.sqrt(mean(d * d) + 0.3),
        lambda x: x * lax.rsqrt(mean(x**2) + 0.3),
        lambda x: x * jax.nn.sigmoid(mean(x)),
        lambda x: x - mean(jnp.tanh(x) * (x - mean(x))),
    )

    def normalise(x, r):
        wide = x.astype(jnp.promote_types(x.dtype, "float32")) if is_wide else x
        return standardise(wide.reshape(split)).reshape(x.shape).astype(x.dtype)

    return normalise, shape


def statistic(b, shape):
    axes, terms = _axes(b), b.pick(jnp.square, jnp.tanh, lambda x: 3 * x, lambda x: x)
    return lambda x, r: (r.sums.append(terms(x).mean(axes)), x)[1], shape


def concatenation(b, shape):
    earlier = b.pick(*(i for i, other in enumerate(b.shapes) if other[:3] == shape[:3]))
    new, axis = (*shape[:3], shape[3] + b.shapes[earlier][3]), 1 if b.is_first else 3
    return lambda x, r: jnp.concatenate([x, r.values[earlier]], axis), new


def skip(b, shape):
    """A U-Net's block, on a concatenation whose first piece is whole rows of the Hopper kernels."""
    axis, layout = (1, "NCHW") if b.is_first else (3, "NHWC")
    first, outputs = b.pick(32, 64, 64), b.pick(16, 32)
    both = (*shape[:3], first + shape[3])
    sizes = (1, shape[3], first), (3, both[3], outputs), (1, both[3], outputs)
    kernels = [b.parameter((k, k, c, n), (k * k * c) ** -0.5) for k, c, n in sizes]
    bias = b.parameter(b.placed((1, 1, 1, first)))
    between, has_projection = b.pick(norm, norm, unary)(b, both)[0], b.rng.random() < 0.7

    def block(x, r):
        def convolve(x, i):
            w = r.parameters[kernels[i]].astype(x.dtype)
            return lax.conv_general_dilated(
                x, w, (1, 1), "SAME", None, None, (layout, "HWIO", layout)
            )

        x = jnp.concatenate([convolve(x, 0) + r.parameters[bias].astype(x.dtype), x], axis)
        return convolve(between(x, r), 1) + convolve(x, 2) if has_projection else convolve(x, 1)

    return block, (*shape[:3], outputs)


STEPS = {
    unary: 4, binary: 5, dropout: 0.7, norm: 2.5, statistic: 1, concatenation: 0.5, skip: 0.8,
}  # fmt: skip


def draw_block(rng, has_kinks, more_kinds=()):
    """Returns a function of a wrapper for its parts, its arguments in float64, and what it does.

    That function's own last result is how near it comes to a kink."""
    shape = (
        int(rng.integers(1, 4)),
        *rng.integers(5, 13, 2).tolist(),
        int(rng.choice([4, 16, 32])),
    )
    kinds = STEPS | dict(more_kinds)
    block, weights = Block(rng, rng.random() < 0.3, has_kinks, [shape]), np.array([*kinds.values()])
    for part in range(rng.integers(2, 5)):
        if part or rng.random() < 0.8:
            block.add(layer)
        for _ in range(rng.integers(5)):
            block.add(list(kinds)[rng.choice(len(kinds), p=weights / weights.sum())])
    kept = [i for i in range(1, len(block.steps)) if rng.random() < 0.08]

    def function(wrap, x, parameters):
        record = Record([x], parameters)
        for step in block.steps:
            record.values.append(wrap(step)(record.values[-1], record))
        results = [*(record.values[i] for i in (*kept, -1)), *record.sums]
        return results, jnp.array([math.inf, *record.margins]).min()

    return function, (rng.standard_normal(block.placed(shape)), block.parameters), block.story
