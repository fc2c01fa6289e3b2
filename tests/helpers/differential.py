"""A random layer under a random transformation, and lax in float64 to compare it with."""

import dataclasses
import math
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_cudnn_conv as jcc

from .random_cases import random_case, random_depthwise_case, random_narrow_case
from .reference import Conv
from .support import ACTIVATIONS, TOLERANCE, channels_last, on_cpu

MEMBERS = 3
KINKS = (0, 6)


@dataclasses.dataclass(frozen=True)
class Trial:
    case: Conv
    dtype: str = "float32"
    layout: tuple = None  # the axes of x, w and y, as letters; channels-last if None
    entry: str = "drop-in"  # or "function", "accelerate the layer", "accelerate it all"
    terms: int = 0  # 1 adds a bias, and 2 a residual too
    activation: str = None
    derivative: str = "vjp"  # or "none", "jvp", "remat", "second"
    loop: str = None  # "vmap" or "scan" ...
    mapped: tuple = ()  # ... over these of x, w, the bias and the residual
    loop_outside: bool = False  # ... around the derivative rather than within it
    autotune: bool = False
    rewrite: int = None  # a seed that draws the rewrites, in place of the cost model

    @property
    def real_dtype(self):
        return jnp.dtype("float32" if self.dtype == "tf32" else self.dtype)

    @property
    def layouts(self):
        return self.layout or channels_last(self.case.rank)

    def shapes(self):
        """The shapes of x, w and y in this layout."""
        tensors = (self.case.x, self.case.w, self.case.y)
        return [
            tuple(shape[usual.index(letter)] for letter in layout)
            for shape, usual, layout in zip(
                tensors, channels_last(self.case.rank), self.layouts, strict=True
            )
        ]

    def layer(self, conv, x, w, *terms):
        case, out = self.case, self.layouts[2]
        spatial = "DHW"[3 - case.rank :]
        orders = zip(self.layouts, ("NC" + spatial, "OI" + spatial, "NC" + spatial), strict=True)
        numbers = lax.ConvDimensionNumbers(*(tuple(map(s.index, order)) for s, order in orders))
        y = conv(x, w, case.strides, case.padding, case.spread, case.dilation, numbers, case.groups)
        if terms:
            y += terms[0].reshape([case.y[-1] if letter == "C" else 1 for letter in out])
        y = sum(terms[1:], y)
        return ACTIVATIONS[self.activation](y) if self.activation else y

    def function(self, x, w, bias=None, residual=None):
        case = self.case
        return getattr(jcc, f"cudnn_conv{case.rank}d")(
            x, w, bias, strides=case.strides, padding=case.padding, dilation=case.dilation,
            groups=case.groups, activation=ACTIVATIONS.get(self.activation), residual=residual,
            layout=self.layouts[0],
        )  # fmt: skip

    def ours(self):
        plain = partial(self.layer, lax.conv_general_dilated)
        if self.entry == "accelerate it all":
            return jcc.accelerate(self.transformed(plain))
        layers = {
            "drop-in": partial(self.layer, jcc.conv_general_dilated),
            "function": self.function,
            "accelerate the layer": jcc.accelerate(plain),
        }
        return self.transformed(layers[self.entry])

    def transformed(self, layer):
        """A function of the operands, a direction for each, a cotangent and a mask."""
        axes = tuple(0 if i in self.mapped else None for i in range(2 + self.terms))
        if self.loop_outside:
            return looped(self.loop, partial(derive, self.derivative, layer), (axes, axes, 0, 0))
        return partial(derive, self.derivative, looped(self.loop, layer, axes))


def looped(loop, fn, axes):
    if loop is None:
        return fn
    if loop == "vmap":
        return jax.vmap(fn, axes)

    def member(arguments, i):
        def pick(axis, array):
            return array if axis is None else array[i]

        return fn(*jax.tree.map(pick, axes, arguments, is_leaf=lambda axis: axis is None))

    return lambda *arguments: lax.map(partial(member, arguments), jnp.arange(MEMBERS))


def derive(derivative, layer, operands, directions, cotangent, mask):
    def masked(*operands):
        return layer(*operands) * mask

    def gradients(*operands):
        return jax.vjp(masked, *operands)[1](cotangent)

    if derivative == "none":
        return layer(*operands)
    if derivative == "jvp":
        return jax.jvp(masked, operands, directions)
    if derivative == "second":
        return jax.vjp(gradients, *operands)[1](directions)
    y, pullback = jax.vjp(jax.checkpoint(masked) if derivative == "remat" else masked, *operands)
    return y, pullback(cotangent)


def _emptied(rng, case):
    """With a batch, an axis or channels of size 0, or a window that fits nowhere."""
    x, w = list(case.x), list(case.w)
    kind = rng.integers(5)
    if kind < 2:
        x[kind] = 0
    elif kind == 2:
        x[-1] = w[-2] = 0
    elif kind == 3:
        w[-1] = 0
    else:
        w[0] = x[1] * case.spread[0] + sum(map(abs, case.padding[0])) + 1
    padding = tuple((abs(low), abs(high)) for low, high in case.padding)
    return dataclasses.replace(case, x=tuple(x), w=tuple(w), padding=padding)


def draw_trial(rng):
    def pick(*values):
        return values[rng.integers(len(values))]

    family = pick(*[random_case] * 5, random_depthwise_case, random_narrow_case)
    # XLA's convolutions in float64 are slow on the CPU.
    while math.prod((case := family(rng)).y) * math.prod(case.w[:-1]) > 4e6:
        pass
    if rng.random() < 0.06:
        case = _emptied(rng, case)
    entries = ["drop-in", "accelerate the layer", "accelerate it all"]
    entry = pick(*entries, *["function"] * 2 * (max(case.spread) == 1 and all(case.y)))
    spatial = "DHW"[3 - case.rank :]
    layouts = [None, (f"NC{spatial}", f"OI{spatial}", f"NC{spatial}")]
    if entry != "function":
        layouts.append(tuple("".join(rng.permutation(list(s))) for s in channels_last(case.rank)))
    terms, loop = pick(0, 0, 1, 2), pick(None, None, None, "vmap", "vmap", "scan")
    dtypes = ["float16", "bfloat16"]
    if family is not random_narrow_case:
        dtypes += ["float16", "float32", "float32", "tf32", "float64"]
    mapped = {int(i) for i in rng.integers(2 + terms, size=3)}
    return Trial(
        case, pick(*dtypes), pick(*layouts), entry, terms,
        activation=pick(None, "relu", *ACTIVATIONS) if terms or rng.random() < 0.2 else None,
        derivative=pick("none", "vjp", "vjp", "vjp", "jvp", "remat", "second"),
        loop=loop, mapped=tuple(sorted(mapped)) if loop else (), loop_outside=pick(False, True),
        autotune=bool(rng.random() < 0.25),
        rewrite=int(rng.integers(1000)) if family is random_case and rng.random() < 0.5 else None,
    )  # fmt: skip


def draw_arguments(rng, trial):
    """Draws the arguments of `Trial.transformed`. The mask hides results so near an activation's
    kink that rounding could put them on its other side."""
    x, w, y = trial.shapes()
    shapes = (x, w, trial.case.y[-1:], y)[: 2 + trial.terms]
    scales = (1, max(math.prod(trial.case.w[:-1]), 1) ** -0.5, 1, 1)

    def draw(shape, scale, mapped):
        return (scale * rng.standard_normal((MEMBERS,) * mapped + shape)).astype(trial.real_dtype)

    operands, directions = (
        tuple(draw(shape, scales[i], i in trial.mapped) for i, shape in enumerate(shapes))
        for _ in range(2)
    )
    cotangent = draw(y, 1, trial.loop is not None)
    arguments = (operands, directions, cotangent, np.ones_like(cotangent))
    if trial.activation and "elu" in trial.activation and "gelu" not in trial.activation:
        linear = dataclasses.replace(trial, activation=None, derivative="none")
        (z,) = _with_lax(linear)(arguments)
        margin = 4 * TOLERANCE[trial.dtype]
        clear = [abs(z - kink) > margin * (1 + kink) for kink in KINKS]
        arguments = (*arguments[:3], np.all(clear, 0).astype(trial.real_dtype))
    return arguments


def _padded_first(case, x, w, strides, padding, spread, dilation, numbers, groups):
    """Keeps negative padding, on which XLA's CPU convolution can crash, out of every pass."""
    edges = [(0, 0, 0)] * x.ndim
    for i, axis in enumerate(numbers.lhs_spec[2:]):
        size, out, low = x.shape[axis], case.y[i + 1], padding[i][0]
        reach = (out - 1) * strides[i] + (case.w[i] - 1) * dilation[i] + 1 if out else 0
        edges[axis] = (low, reach - low - max((size - 1) * spread[i] + 1, 0), spread[i] - 1)
    x = lax.pad(x, np.zeros((), x.dtype), edges)
    return lax.conv_general_dilated(x, w, strides, "VALID", None, dilation, numbers, groups)


def _with_lax(trial, dtype="float64"):
    fn = jax.jit(trial.transformed(partial(trial.layer, partial(_padded_first, trial.case))))

    def run(arguments):
        with on_cpu(), jax.enable_x64(True):
            results = fn(*jax.tree.map(lambda a: a.astype(dtype), arguments))
        return [np.asarray(result, np.float64) for result in jax.tree.leaves(results)]

    return run


def assert_agrees_with_lax(rng, trial, arguments, results):
    """Beside the usual tolerance, it allows for two errors that are no convolution's fault.

    A sum that cancels magnifies the rounding between passes, which is measured by disturbing the
    reference's inputs by as much. And JAX's own 16-bit activations and bias gradients lose digits,
    which is measured by running lax in that dtype.
    """
    reference, bound = _with_lax(trial), TOLERANCE[trial.dtype]
    plain = cache(partial(_with_lax(trial, trial.real_dtype), arguments))

    def disturb(array):
        return array.astype(np.float64) * (1 + bound / 4 * rng.standard_normal(array.shape))

    disturbed = [reference(jax.tree.map(disturb, arguments)) for _ in range(4)]
    tensors = zip(jax.tree.leaves(results), reference(arguments), *disturbed, strict=True)
    for index, (got, want, *others) in enumerate(tensors):
        assert (got.shape, got.dtype) == (want.shape, trial.real_dtype)
        got, count = np.asarray(got, np.float64), max(np.count_nonzero(want), 1)
        typical = np.sqrt(np.sum(want**2) / count)
        drift = np.sqrt(np.sum((np.stack(others) - want) ** 2) / len(others) / count)
        slack = bound * typical + 4 * drift
        has_epilogue = trial.terms or trial.activation
        if has_epilogue and not np.allclose(got, want, bound, slack):
            slack += np.abs(plain()[index] - want).max()
        np.testing.assert_allclose(got, want, bound, slack, equal_nan=False, err_msg=str(index))
