"""Further steps for drawn programs and blocks: norms over the channels, pooling, padding and cached
frames, each in several spellings and with its near misses.

Each takes the drawing, a shape, and which of its axes are the channels and the spatial ones. It
returns a function of an array and the parameters.
"""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def _parameter(d, shape):
    d.parameter(shape)
    index = len(d.parameters) - 1
    return lambda parameters, like: parameters[index].astype(like.dtype)


def channel_norm(d, shape, channels, space):
    axis = d.pick(*[channels] * 7, space[-1])
    thin = [n if i == channels else 1 for i, n in enumerate(shape)]
    scale, shift = _parameter(d, thin), _parameter(d, d.pick(thin, [shape[0], *thin[1:]]))
    mean, total = (partial(f, axis=axis, keepdims=True) for f in (jnp.mean, jnp.sum))
    gains = d.rng.uniform(1, 2, [1 if i == axis else n for i, n in enumerate(shape)])
    normalise = d.pick(
        lambda x, s: x * (lax.rsqrt(mean(x * x) + 0.3) * s),
        lambda x, s: x / jnp.sqrt(total(x**2) + 0.3) * s,
        lambda x, s: (x - mean(x)) * (lax.rsqrt(abs(mean(x * x) - mean(x) ** 2) + 0.3) * s),
        lambda x, s: (x - mean(x)) / jnp.sqrt(x.var(axis, keepdims=True) + 0.3) * s,
        lambda x, s: jax.nn.softmax(x * s, axis),
        lambda x, s: x - jnp.expand_dims(jax.nn.logsumexp(x * s, axis), axis),
        lambda x, s: x * jnp.tanh(mean(x * s) * gains.astype(x.dtype)),
        lambda x, s: x * s - jnp.flip(mean(x), space[0]),
        lambda x, s: x * s + mean(x).mean(space, keepdims=True) * mean(x),
    )
    is_wide, after = d.rng.random() < 0.7, d.pick(lambda y: y, jax.nn.silu)

    def apply(x, parameters):
        wide = x.astype(jnp.promote_types(x.dtype, "float32")) if is_wide else x
        y = normalise(wide, scale(parameters, wide)) + shift(parameters, wide)
        return after(y.astype(x.dtype))

    return apply


def _along(axes, shape, values, others=1):
    own = dict(zip(axes, values, strict=False))
    return [own.get(axis, others) for axis in range(len(shape))]


def _tiles(d, shape, space):
    factors = _along(
        space, shape, (d.pick(*(f for f in (1, 2, 2, 2, 3) if shape[i] % f == 0)) for i in space)
    )
    return factors, [n for size, f in zip(shape, factors, strict=True) for n in (size // f, f)]


def average_pooling(d, shape, channels, space):
    factors, split = _tiles(d, shape, space)
    inside = tuple(range(1, len(split), 2))

    def window_sum(x, strides, padding="VALID"):
        return lax.reduce_window(x, 0.0, lax.add, factors, strides, padding) / math.prod(factors)

    def pool(x):
        return x.reshape(split).mean(inside)

    def unpool(y):
        return jnp.broadcast_to(jnp.expand_dims(y, inside), split).reshape(shape)

    function = d.pick(
        pool,
        *[partial(window_sum, strides=factors)] * 2,
        lambda x: x * jnp.tanh(unpool(pool(x * x))),
        lambda x: x.reshape([n for i in inside for n in (split[i], split[i - 1])]).mean(
            [i - 1 for i in inside]
        ),
        partial(window_sum, strides=[1] * len(shape), padding="SAME"),
    )
    return lambda x, _: function(x)


def max_pooling(d, shape, channels, space):
    factors, split = _tiles(d, shape, space)
    window = _along(space, shape, (min(d.pick(2, 3, 3), shape[i]) for i in space[:2]))
    strides = _along(space, shape, (d.pick(1, 2, 2, 2, 3) for _ in space[:2]))
    padding = d.pick("SAME", "VALID")

    def in_windows(x, window=window, strides=strides, padding=padding):
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)

    def in_tiles(x):
        # Unoptimised, XLA's CPU backend rounds x in two ways, and no tap then equals the maximum.
        return lax.optimization_barrier(x).reshape(split).max(range(1, len(split), 2))

    function = d.pick(
        in_windows,
        in_windows,
        in_tiles,
        in_tiles,
        lambda x: -in_tiles(-x),
        partial(in_windows, window=factors, strides=factors, padding="VALID"),
    )
    # The gradient jumps where two taps tie. With these levels, no rounding brings any that near.
    levels = 0
    for axis in space:
        steps = np.stack([d.rng.permutation(3) for _ in range(shape[channels])], -1)
        own = steps[np.arange(shape[axis]) % 3] - 1.0
        own = own if axis < channels else own.T
        levels = 3 * levels + own.reshape(
            [n if i in (axis, channels) else 1 for i, n in enumerate(shape)]
        )
    return lambda x, _: function(levels.astype(x.dtype) + 0.3 * jnp.tanh(x)) / 3 ** (len(space) - 1)


def halos(d, shape, channels, space):
    axes = d.pick(space, space, space, space[-1:], (channels,))
    widths = _along(axes, shape, ((d.pick(0, 1, 1, 2), d.pick(1, 1, 2, 4)) for _ in axes), (0, 0))
    mode, axis = d.pick("wrap", "wrap", "reflect", "symmetric", "edge"), axes[-1]
    first, last = (
        partial(lax.slice_in_dim, start_index=a, limit_index=b, axis=axis)
        for a, b in [(0, 1), (-1, None)]
    )
    function = d.pick(
        *[partial(jnp.pad, pad_width=widths, mode=mode)] * 8,
        lambda x: jnp.concatenate([last(x), x, first(x)], axis),
        lambda x: jnp.concatenate([-first(x), x, last(x)], axis),
        lambda x: jnp.concatenate([last(x), jnp.flip(x, axis), first(x)], axis),
        lambda x: jnp.pad(jnp.roll(x, 1, space[0]), widths, mode),
        lambda x: jnp.pad(jnp.pad(x, widths, mode), widths, "edge"),
    )
    return lambda x, _: function(x)


def cached_frames(d, shape, channels, space):
    """The next call's frames are added to the first few, so that they show."""
    axis = d.pick(*space[:1] * 3, space[-1])
    count = min(d.pick(1, 2), shape[axis])
    cache = _parameter(d, [count if i == axis else n for i, n in enumerate(shape)])
    order, gives_frames = d.pick(1, 1, 1, -1), d.rng.random() < 0.6
    edges = _along([axis], shape, [(0, shape[axis])], (0, 0))

    def apply(x, parameters):
        frames, x = cache(parameters, x), jnp.tanh(x)
        kept = lax.slice_in_dim(x, -count, None, axis=axis)
        joined = jnp.concatenate([frames, x][::order], axis)
        return joined + jnp.pad(kept, edges) if gives_frames else joined

    return apply


_WEIGHTS = {channel_norm: 6, average_pooling: 3, max_pooling: 4, halos: 4, cached_frames: 2}


def _in_a_program(draw):
    def step(p, shape):
        last = len(shape) - 1
        channels, space = p.pick(*[(last, range(1, last))] * 2, (1, range(2, last + 1)))
        function = draw(p, shape, channels, tuple(space)[:3])
        return lambda x, parameters, _: function(x, parameters)

    step.__name__ = draw.__name__
    return step


def _in_a_block(draw):
    def step(b, shape):
        channels, space = (1, (2, 3)) if b.is_first else (3, (1, 2))
        function = draw(b, b.placed(shape), channels, space)
        new = jax.eval_shape(function, np.zeros(b.placed(shape), "f"), b.parameters).shape
        last = (new[0], *new[2:], new[1]) if b.is_first else new
        return lambda x, r: function(x, r.parameters), last

    step.__name__ = draw.__name__
    return step


PROGRAM_STEPS = {_in_a_program(draw): weight for draw, weight in _WEIGHTS.items()}
BLOCK_STEPS = {_in_a_block(draw): weight for draw, weight in _WEIGHTS.items()}
