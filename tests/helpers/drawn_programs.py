"""Small programs drawn at random: convolutions among whatever `accelerate` could mistake for a part
of one. A new rule joins as a step in `STEPS`, together with its near misses.

Sizes are small and repeat, so that a wrong axis still gives the right shape.
"""

import dataclasses
import math
from functools import partial, reduce

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax

from .drawn_blocks import KINKED
from .support import ACTIVATIONS

MOST_ELEMENTS = 1500
# Without a kink, at which a rounding could turn a whole gradient.
SMOOTH = [ACTIVATIONS[name] for name in ("elu", "sigmoid", "tanh", "silu", "gelu")]
# In the story of a program that JAX itself cannot differentiate.
NO_GRADIENT = "a broadcast that permutes axes of unequal sizes"


@dataclasses.dataclass
class Program:
    """A function of its input and a list of parameters. Each step adds a value."""

    rng: np.random.Generator
    parameters: list  # Shared with the programs that are nested in this one.
    shapes: list
    depth: int = 0
    more_kinds: dict = dataclasses.field(default_factory=dict)  # Beside `STEPS`.
    steps: list = dataclasses.field(default_factory=list)
    story: list = dataclasses.field(default_factory=list)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def parameter(self, shape, scale=1.0):
        """Returns a function from the list of parameters to a new one."""
        self.parameters.append(scale * self.rng.standard_normal(shape))
        index = len(self.parameters) - 1
        return lambda parameters: parameters[index]

    def add(self, draw):
        """Mostly on the latest value. Any earlier one is then used twice."""
        latest = len(self.shapes) - 1
        source = latest if self.rng.random() < 0.88 else int(self.rng.integers(latest + 1))
        step = draw(self, self.shapes[source])
        if step is None:
            return
        values = [jax.ShapeDtypeStruct(shape, "float64") for shape in self.shapes]
        shape = jax.eval_shape(step, values[source], self.parameters, values).shape
        if 0 < math.prod(shape) <= MOST_ELEMENTS and 3 <= len(shape) <= 6:
            self.steps.append((step, source))
            self.shapes.append(shape)
            self.story.append(f"{draw.__name__}({source}): {shape}")

    def grow(self, count):
        kinds = STEPS | self.more_kinds
        weights = np.array(list(kinds.values()), float)
        for _ in range(count):
            self.add(list(kinds)[self.rng.choice(len(kinds), p=weights / weights.sum())])

    def values(self, x, parameters):
        values = [x]
        for step, source in self.steps:
            values.append(step(values[source], parameters, values))
        return values


def _order(p, count):
    return tuple(p.rng.permutation(count).tolist())


def convolution(p, shape):
    mapped = len(shape) == 6 or (len(shape) > 3 and p.rng.random() < 0.2)
    inner = shape[mapped:]
    rank, usual = len(inner) - 2, (0, len(inner) - 1, *range(1, len(inner) - 1))
    lhs, rhs, out = (p.pick(usual, tuple(range(rank + 2)), _order(p, rank + 2)) for _ in range(3))
    groups = p.pick(1, 1, 1, inner[lhs[1]])
    batch_groups = inner[lhs[0]] if groups == 1 and p.rng.random() < 0.1 else 1
    window = [p.pick(1, 2, 3) for _ in range(rank)]
    count = groups * batch_groups
    sizes = [count * (p.pick(1, 2, 3, 3) if count < 3 else 1), inner[lhs[1]] // groups, *window]
    own_kernels = mapped and p.pick(False, True)
    stack = shape[:1] if own_kernels else ()
    kernel = p.parameter((*stack, *np.take(sizes, np.argsort(rhs))), math.prod(sizes[1:]) ** -0.5)
    strides, spread, dilation = ([p.pick(1, 1, 1, 1, 2) for _ in window] for _ in range(3))
    reach = [(k - 1) * d for k, d in zip(window, dilation, strict=True)]
    padding = [(low := p.pick(0, r // 2, r), r - low) for r in reach]
    flips, narrows = p.rng.random(2) < (0.2, 0.1)

    def convolve(x, w):
        w = lax.rev(w, rhs[2:]) if flips else w
        x, w = (a.astype("float32") if narrows else a for a in (x, w))
        return lax.conv_general_dilated(
            x, w, strides, padding, spread, dilation, lax.ConvDimensionNumbers(lhs, rhs, out),
            groups, batch_groups, preferred_element_type="float64",
        )  # fmt: skip

    convolve = jax.vmap(convolve, (0, 0 if own_kernels else None)) if mapped else convolve
    return lambda x, parameters, _: convolve(x, kernel(parameters))


def transpose(p, shape):
    order = _order(p, len(shape))
    return lambda x, *_: x.transpose(order)


def reshape(p, shape):
    i = int(p.rng.integers(len(shape) - 1))
    new = p.pick(
        (*shape[:i], shape[i] * shape[i + 1], *shape[i + 2 :]),
        (*shape[:i], 1, *shape[i:]),
        (*shape[:i], shape[i + 1], shape[i], *shape[i + 2 :]),
        tuple(np.take(shape, _order(p, len(shape))).tolist()),
    )
    dimensions = p.pick(None, None, _order(p, len(shape)))
    return lambda x, *_: lax.reshape(x, new, dimensions)


def squeeze(p, shape):
    return lambda x, *_: jnp.squeeze(x)


def broadcast(p, shape):
    """It may add an axis, repeat along that, and move the others."""
    rank = len(shape) + p.pick(0, 1, 1)
    places = _order(p, rank)[: len(shape)]
    places = p.pick(places, tuple(sorted(places)))
    new = [p.pick(1, 1, 2)] * rank
    for place, size in zip(places, shape, strict=True):
        new[place] = size
    if tuple(new[place] for place in sorted(places)) != shape:
        p.story.append(NO_GRADIENT)
    return lambda x, *_: lax.broadcast_in_dim(x, new, places)


def _combine(p):
    add = p.pick(jnp.add, lambda y, t: t + y)
    return p.pick(*[add] * 6, jnp.subtract, lambda y, t: t - y, jnp.multiply, jnp.multiply)


def bias(p, shape):
    """Along any axis or two, and so often not along the channels."""
    axes = sorted({int(p.rng.integers(len(shape))) for _ in range(p.pick(1, 1, 1, 2))})
    term, combine = p.parameter(np.take(shape, axes)), _combine(p)
    thin = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    spread = p.pick(
        lambda b: b.reshape(thin),
        lambda b: jnp.broadcast_to(b.reshape(thin), shape),
        lambda b: lax.broadcast_in_dim(b, shape, axes),
    )
    return lambda x, parameters, _: combine(x, spread(term(parameters)))


def norm_in_inference(p, shape):
    """Along any axis, with lone numbers among its steps."""
    thin = _thin(p, shape)
    mean, scale, shift = (p.parameter(thin) for _ in range(3))
    divide, gain = p.pick(False, True), p.pick(lambda z: z, lambda z: 1.5 * z + 1)

    def normalise(x, parameters, _):
        x, factor = x - mean(parameters), 1 + scale(parameters) ** 2
        return gain(x / factor if divide else x * factor) + shift(parameters)

    return normalise


def norm(p, shape):
    """A norm over any axes, perhaps in groups, in any of the usual ways, and with what may follow
    it."""
    axis = p.pick(len(shape) - 1, len(shape) - 1, 1)
    groups = p.pick(*(n for n in range(1, 5) if shape[axis] % n == 0))
    split = p.pick(shape, (*shape[:axis], groups, shape[axis] // groups, *shape[axis + 1 :]))
    usual = [i for i in range(p.pick(0, 1), len(split)) if i != axis]
    axes = tuple(p.pick(usual, usual, usual, _order(p, len(split))[: p.pick(1, 2, 3)]))
    thin = [n if i == axis or p.rng.random() < 0.1 else 1 for i, n in enumerate(shape)]
    before, scale, shift = (p.parameter(thin) for _ in range(3))
    mean = partial(jnp.mean, axis=axes, keepdims=True)
    standardise = p.pick(
        lambda x: (x - mean(x)) * lax.rsqrt(mean(x * x) - mean(x) ** 2 + 0.1),
        lambda x: (d := x - mean(x)) / jnp.sqrt(mean(d**2) + 0.1),
        lambda x: x * (r := lax.rsqrt(x.var(axes, keepdims=True) + 0.1)) - mean(x) * r,
        lambda x: (mean(x) - x) / (1 + mean((x - 1) * (2 * x + mean(x))) ** 2),
        lambda x: (d := x - mean(x)) / (1 + mean(d**2)) + 0.5 * d,
    )
    is_shifted = p.pick(False, True)
    after = p.pick(
        lambda y, x: y, lambda y, x: jax.nn.silu(y), lambda y, x: jax.nn.leaky_relu(x + y)
    )

    def normalise(x, parameters, _):
        shifted = x + before(parameters) if is_shifted else x
        y = standardise(shifted.reshape(split)).reshape(shape)
        return after(y * scale(parameters) + shift(parameters), x)

    return normalise


def _thin(p, shape):
    """A shape that varies along one axis, which is mostly the channels of a usual layout."""
    axis = p.pick(-1, -1, 1, int(p.rng.integers(len(shape)))) % len(shape)
    return [size if i == axis else 1 for i, size in enumerate(shape)]


def _untied(p, shape):
    """Moves each element a little, so that none is a zero or a neighbour's twin by chance."""
    return partial(jnp.add, 1e-3 * p.rng.standard_normal(shape))


def mask(p, shape):
    """Exact zeros, for whatever follows."""
    kept = p.rng.random(p.pick(shape, _thin(p, shape))) < 0.7
    return p.pick(lambda x, *_: x * kept, lambda x, *_: jnp.where(kept, x, 0))


def uncentred_norm(p, shape):
    """A norm of an input with exact zeros. The result shows each zero and each sign."""
    axes = p.pick(tuple(range(p.pick(0, 1), len(shape) - 1)), tuple(range(2, len(shape))))
    mean, untie = partial(jnp.mean, axis=axes, keepdims=True), _untied(p, shape)
    clear, gain = p.pick(jax.nn.relu, mask(p, shape)), p.parameter(_thin(p, shape))
    divide = p.pick(
        lambda z: z / jnp.sqrt(mean(z * z) + 0.1),
        lambda z: z * lax.rsqrt((z**2).sum(axes, keepdims=True) + 0.1),
        lambda z: z * lax.rsqrt(z.var(axes, keepdims=True) + 0.1),
    )

    def normalise(x, parameters, _):
        y = divide(clear(untie(x))) * gain(parameters)
        return y + jnp.sign(y)

    return normalise


def _along_an_axis(x, w):
    """A channels-last layer, along the last spatial axis and without padding."""
    rows = x.reshape(-1, *x.shape[-2:])
    groups, layout = x.shape[-1] // w.shape[1], ("NWC", "WIO", "NWC")
    y = lax.conv_general_dilated(rows, w, (1,), "VALID", None, None, layout, groups)
    return y.reshape(*x.shape[:-2], *y.shape[1:])


def masked_weight_norm(p, shape):
    """The last position is huge, and only a tap that is masked reads it."""
    kernel = p.parameter((3, shape[-1], 3))
    causal, edges = np.array([1, 1, 0])[:, None, None], [(0, 0)] * (len(shape) - 2)

    def layer(x, parameters, _):
        v = kernel(parameters) * causal
        w = v / jnp.sqrt((v * v).sum((0, 1), keepdims=True))
        x = jnp.pad(x, [*edges, (1, 1), (0, 0)], constant_values=(0, 1e14))
        return _along_an_axis(x, lax.stop_gradient(w))

    return layer


def stencil(p, shape):
    """Its taps cancel a level that dwarfs the signal. All is exact up to the spacing's division."""
    taps = np.array(p.pick([-1.0, 1], [1.0, -2, 1], [-1.0, 16, -30, 16, -1]))
    w, untie = np.tile(taps[:, None, None], (1, 1, shape[-1])), _untied(p, shape)
    spacing = p.parameter([1] * (len(shape) - 1) + [shape[-1]])
    factor = max(p.pick(1, 2), -(-len(taps) // shape[-2]))
    scale = p.pick(jnp.divide, jnp.multiply)

    def differentiate(x, parameters, _):
        field = 2.0**40 + jnp.round(8 * jnp.tanh(untie(x))) / 8
        return scale(_along_an_axis(field.repeat(factor, -2), w), 9 + spacing(parameters) ** 2)

    return differentiate


def extreme_scale(p, shape):
    """Zero, infinite, huge or tiny, after a layer or a norm. Where there is a NaN shows as a 2."""
    untie, space = _untied(p, shape), tuple(range(len(shape) - 1))
    thin = [1] * len(space) + [shape[-1]]
    kernel, shift = p.parameter((1, shape[-1], shape[-1])), p.parameter(thin)
    before = p.pick(
        lambda x, parameters: _along_an_axis(x, kernel(parameters)),
        lambda x, _: jax.nn.standardize(x, space, epsilon=0.1, algorithm="stable"),
    )
    scales = p.rng.choice([0, np.inf, -np.inf, 1e300, 1e-300, 1], (p.pick(1, 2), *thin))
    combine, is_shifted = p.pick(jnp.multiply, jnp.divide), p.pick(False, True)

    def scale(x, parameters, _):
        y = before(untie(x), parameters)
        y = reduce(combine, scales, y + shift(parameters) if is_shifted else y)
        return lax.stop_gradient(jnp.nan_to_num(jnp.tanh(y), nan=2))

    return scale


def _some_axes(p, shape):
    """Mostly those that are spatial in one of the usual layouts."""
    usual = p.pick(range(1, len(shape) - 1), range(2, len(shape)), range(len(shape)))
    return [axis for axis in usual if p.rng.random() < 0.7]


def pad(p, shape):
    edges = [(0, 0, 0)] * len(shape)
    for axis in _some_axes(p, shape):
        edges[axis] = (p.pick(0, 1, 1, 2), p.pick(0, 1, 1, 1, 1, -1), int(p.rng.random() < 0.08))
    fill = p.pick(0.0, 0.0, 0.0, 0.0, 0.5)
    if all(min(ends) >= 0 and not ends[2] for ends in edges):
        kind = p.pick({"constant_values": fill}, {"constant_values": fill}, {"mode": "edge"})
        return lambda x, *_: jnp.pad(x, [ends[:2] for ends in edges], **kind)
    return lambda x, *_: lax.pad(x, fill, edges)


def upsample(p, shape):
    grown = _some_axes(p, shape)
    factors = [p.pick(2, 2, 3) if axis in grown else 1 for axis in range(len(shape))]
    new = tuple(np.multiply(shape, factors).tolist())

    def broadcast(x, repeats_inside):
        order = 1 if repeats_inside else -1
        thin, wide = (
            [n for pair in zip(shape, counts, strict=True) for n in pair[::order]]
            for counts in ([1] * len(shape), factors)
        )
        return jnp.broadcast_to(x.reshape(thin), wide).reshape(new)

    def repeat(x):
        for axis in grown:
            x = jnp.repeat(x, factors[axis], axis)
        return x

    uneven = tuple(n + (axis in grown) for axis, n in enumerate(new))
    function = p.pick(
        *[partial(jax.image.resize, shape=new, method="nearest"), repeat] * 2,
        *[partial(broadcast, repeats_inside=inside) for inside in (True, True, False)],
        partial(jax.image.resize, shape=new, method="bilinear"),
        partial(jax.image.resize, shape=uneven, method="nearest"),
    )
    return lambda x, *_: function(x)


def pool(p, shape):
    pooled = _some_axes(p, shape)[:2]
    window, strides = (
        [p.pick(1, 2, 2, 3) if axis in pooled else 1 for axis in range(len(shape))]
        for _ in range(2)
    )
    padding, start, combine = (
        p.pick("SAME", "VALID"),
        *p.pick(*[(-np.inf, lax.max)] * 4, (np.inf, lax.min)),
    )
    # Neighbours that are equal but for a rounding must not tie, or either could win.
    untie = _untied(p, shape)
    return lambda x, *_: lax.reduce_window(untie(x), start, combine, window, strides, padding)


def residual(p, shape):
    earlier = p.pick(*(i for i, other in enumerate(p.shapes) if other == shape))
    fresh, combine = p.pick(None, p.parameter(shape)), _combine(p)
    return lambda x, parameters, values: combine(x, fresh(parameters) if fresh else values[earlier])


def activation(p, shape):
    function = p.pick(*ACTIVATIONS.values(), *(function for function, _ in KINKED))
    return lambda x, *_: function(x)


@jax.custom_jvp
def _straight_through_relu(z):
    return jnp.maximum(z, 0)


_straight_through_relu.defjvp(lambda z, dz: (_straight_through_relu(*z), dz[0]))


def almost_an_activation(p, shape):
    function = p.pick(
        _straight_through_relu,
        lambda z: z * lax.stop_gradient(jax.nn.sigmoid(z)),
        lambda z: z * jax.nn.sigmoid(1.702 * z),
        lambda z: jnp.where(z >= 0, z, 0.2 * z + 0.1),
        lambda z: jnp.where(z >= 0.5, z, 0.2 * z),
        lambda z: jnp.tanh(z) * z,
        lambda z: jax.nn.relu(jnp.flip(z, 0)),
        lambda z: jax.nn.relu(ad_checkpoint.checkpoint_name(z, "z")),
        lambda z: jnp.clip(z, -0.5, 1),
        lambda z: jnp.sin(z) + 1,
        lambda z: jnp.maximum(z, 1.5 * z),
        lambda z: z * jax.nn.relu6(z + 3) / 5,
    )
    return lambda x, *_: function(x)


def reduction(p, shape):
    """Along any axes, perhaps in two steps, of terms with factors that may or may not move out."""
    usual = tuple(range(p.pick(0, 1), len(shape) - 1))
    axes = p.pick(usual, usual, usual, tuple(_order(p, len(shape))[: p.pick(1, 2)]))
    scale, untie = p.parameter(_thin(p, shape)), _untied(p, shape)
    mean = partial(jnp.mean, axis=axes, keepdims=True)
    total = p.pick(mean, lambda t: mean(t.mean(axes[0], keepdims=True)))
    terms = p.pick(
        lambda x, s: -(x * s), lambda x, s: (x / (1 + s * s)) ** 2, lambda x, s: (x - s) ** 2,
        lambda x, s: (mean(x) - x) * s, lambda x, s: (s * (x - mean(x))) ** 2,
        lambda x, s: (x * mean(x)) * (s * jnp.tanh(x)), lambda x, s: s / (1 + x * x),
        lambda x, s: (x - mean(jnp.sin(x))) ** 2, lambda x, s: x == x.max(axes, keepdims=True),
    )  # fmt: skip
    return lambda x, parameters, _: x + mean(x) * total(terms(untie(x), scale(parameters)) * 1.0)


def concatenate(p, shape):
    axis = p.pick(-1, -1, 1, 0)
    return lambda x, *_: jnp.concatenate([x, jnp.sin(x[..., ::-1])], axis)


def skip(p, shape):
    """Layers beside a concatenation or a split, which may be along their channels."""
    axis, channels, letters = p.pick(-1, -1, -1, 1), shape[-1], "abcd"[: len(shape) - 2]
    inputs = 2 * channels if axis == -1 else channels
    sizes = (channels, channels), (inputs, 2 * channels), (inputs, 2 * channels)
    kernels = [p.parameter((*[1] * len(letters), *size), 0.5) for size in sizes]
    numbers, bias = (f"N{letters}C", f"{letters}IO", f"N{letters}C"), p.parameter((channels,))
    others = tuple(range(p.pick(0, 1), len(shape) - 1))
    between = p.pick(jnp.tanh, lambda x: x * jnp.cos(x.mean(others, keepdims=True)), jnp.negative)
    has_projection = p.pick(True, True, False)

    def block(x, parameters, _):
        def layer(x, i):
            w, ones = kernels[i](parameters), (1,) * len(letters)
            return lax.conv_general_dilated(x, w, ones, "SAME", None, None, numbers)

        own = jnp.broadcast_to(bias(parameters), shape)
        x = jnp.concatenate([layer(x, 0) + own, x], axis)
        y = layer(between(x), 1) + layer(x, 2) if has_projection else layer(x, 1)
        value, gate = jnp.split(y, 2, -1)
        return value * jnp.cos(gate) + gate.mean(others, keepdims=True)

    return block


def crop(p, shape):
    axes = [axis for axis in _some_axes(p, shape) if shape[axis] > 1]
    ends = [p.pick(slice(1, None), slice(-1), slice(None, None, 2)) for _ in shape]
    return lambda x, *_: x[tuple(end if i in axes else slice(None) for i, end in enumerate(ends))]


def cast(p, shape):
    dtype = p.pick("float32", "float16", "bfloat16")
    between = p.pick(lambda z: z, jax.nn.relu, jnp.negative)
    return lambda x, *_: between(x.astype(dtype)).astype("float64")


def _with_custom_vjp(body):
    """Not the true derivative, so that a lost rule shows."""
    function = jax.custom_vjp(body)
    function.defvjp(lambda *a: (body(*a), a), lambda a, g: jax.vjp(body, *a)[1](2 * g))
    return function


def _with_custom_jvp(body):
    function = jax.custom_jvp(body)
    function.defjvp(lambda a, t: (body(*a), 3 * jax.jvp(body, a, t)[1]))
    return function


def control_flow(p, shape):
    if p.depth == 2:
        return None
    inner = Program(p.rng, p.parameters, [shape], p.depth + 1)
    inner.grow(p.pick(1, 2, 3))
    count, flag = len(p.parameters), p.parameter(())

    def body(x, parameters):
        return inner.values(x, parameters)[-1]

    def branch(x, parameters):
        other = lambda *a: jnp.cos(body(*a))  # noqa: E731
        return lax.cond(flag(parameters) > 0, body, other, x, parameters)

    def loop(x, parameters):
        if inner.shapes[-1] == shape:
            return lax.fori_loop(0, 2, lambda _, x: body(x, parameters), x)
        return lax.map(partial(body, parameters=parameters), jnp.stack([x, -x])).sum(0)

    forms = {
        "jit": jax.jit(body), "checkpoint": jax.checkpoint(body), "cond": branch, "scan": loop,
        "custom_vjp": _with_custom_vjp(body), "custom_jvp": _with_custom_jvp(body),
    }  # fmt: skip
    name = p.pick(*forms)
    p.story.append(f"{name}{inner.story}")
    return lambda x, parameters, _: forms[name](x, parameters[: count + 1])


# With their weights.
STEPS = {
    convolution: 3, transpose: 2, reshape: 2, squeeze: 0.5, broadcast: 2, bias: 3, residual: 2,
    activation: 3, almost_an_activation: 1, cast: 0.7, control_flow: 1.5,
    norm_in_inference: 1.5, norm: 2.5, pad: 0.7, upsample: 0.7, pool: 0.7,
    mask: 1, uncentred_norm: 1, masked_weight_norm: 0.5, stencil: 0.7, extreme_scale: 0.7,
    reduction: 2.5, concatenate: 0.7, crop: 0.7, skip: 0.8,
}  # fmt: skip


def draw_program(rng, more_kinds=()):
    """Returns a function with several results, its arguments in float64, and what it does."""
    size = int(rng.choice([2, 3]))
    shape = tuple(int(n) for n in rng.choice([size, size, size, 1, 4], rng.integers(3, 6)))
    program = Program(rng, [], [shape], more_kinds=dict(more_kinds))
    for _ in range(rng.choice(4, p=(0.4, 0.3, 0.2, 0.1))):
        program.add(program.pick(pad, pad, upsample, upsample, transpose, reshape, cast))
    first = len(program.steps)
    while len(program.steps) == first:
        program.add(convolution)
    program.grow(int(rng.integers(2, 8)))
    kept = [i for i in range(1, len(program.steps)) if rng.random() < 0.1]

    def function(x, parameters):
        values = program.values(x, parameters)
        return [values[i] for i in (*kept, -1)]

    return function, (rng.standard_normal(shape), program.parameters), program.story


def draw_mixed_precision(rng):
    """A 16-bit layer and what may follow it, in any order and in dtypes of their own.

    Such a program rounds otherwise when its terms are reordered, so it has looser bounds.
    """
    narrow, other = rng.permutation(["bfloat16", "float16"]).tolist()
    shape, p = (2, 4, 4, 4), Program(rng, [], [])
    layer = partial(
        lax.conv_general_dilated,
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    kinds = [
        kind for kind in ("norm", "bias", "residual", "activation", "flip") if rng.random() < 0.7
    ]
    kinds = [*p.pick(kinds, kinds, rng.permutation(kinds).tolist())]
    kinds.insert(p.pick(0, 0, 0, len(kinds) // 2), "widen")
    dtypes = {kind: p.pick(narrow, "float32") for kind in ("bias", "residual")}
    last, function = p.pick(narrow, narrow, narrow, other, "float32"), p.pick(*SMOOTH)
    is_shared, flip = (
        rng.random() < 0.15,
        p.pick(lambda y: y, lambda y: y, lambda y: y.swapaxes(1, 2)),
    )

    def program(x, w, terms):
        y = first = layer(x, w)
        steps = {
            "widen": lambda y: y.astype("float32"),
            "bias": lambda y: y + terms["bias"][None, None, None],
            "norm": lambda y: ((y - (b := terms["bias"][None, None, None])) * jnp.cos(b)).astype(
                narrow
            ),
            "residual": lambda y: terms["residual"] + y,
            "activation": function,
            "flip": flip,
        }
        for kind in kinds:
            y = steps[kind](y)
        return [y.astype(last), first][: 1 + is_shared]

    def draw(shape, dtype, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(jnp.dtype(dtype))

    terms = {"bias": draw(4, dtypes["bias"]), "residual": draw(shape, dtypes["residual"])}
    arguments = draw(shape, narrow), draw((3, 3, 4, 4), narrow, 1 / 6), terms
    return program, arguments, [narrow, *kinds, dtypes, last]
