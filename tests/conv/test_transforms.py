"""The primitives under JAX's transformations."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax_cudnn_conv as jcc

from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, normal, on_cpu, run, tensors, three_passes
from ..helpers.sweeps import grid

pytestmark = [pytest.mark.usefixtures("exact"), pytest.mark.jax_range]

CASE = Conv((2, 7, 9, 6), (3, 2, 3, 4), (2, 1), ((1, 0), (1, 2)), (1, 2), groups=2)
conv = drop_in(CASE)


def lax_conv(x, w):
    layout = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(
        x, w, CASE.strides, CASE.padding, None, CASE.dilation, layout, 2
    )


def check_against_lax(program, *args):
    """`program` takes the convolution to use as its first argument."""
    with on_cpu():
        expected = jax.jit(partial(program, lax_conv))(*args)
    assert_close(run(partial(program, conv), *args), expected)


@pytest.mark.parametrize("disable_jit", [False, True])
def test_eager(rng, disable_jit):
    data = tensors(rng, CASE)
    with jcc.options(fallback="error"), jax.disable_jit(disable_jit):
        assert_close(three_passes(conv)(*data), CASE.passes(*data))


def test_gradients_are_our_own_passes(rng):
    report = jcc.explain(three_passes(conv), *tensors(rng, CASE))
    assert sorted(entry.pass_ for entry in report) == ["dgrad", "fprop", "wgrad"]


def test_forward_mode(rng):
    (x, w, _), (dx, dw, _) = tensors(rng, CASE), tensors(rng, CASE)
    _, tangent = run(lambda *a: jax.jvp(conv, a[:2], a[2:]), x, w, dx, dw)
    assert_close(tangent, CASE.forward(dx, w) + CASE.forward(x, dw))


@pytest.mark.parametrize("outer", ["reverse", "forward"])
def test_second_order(rng, outer):
    def program(conv, x, w):
        def penalty(x, w):
            dx, dw = jax.grad(lambda x, w: (conv(x, w) ** 2).sum(), (0, 1))(x, w)
            return (dx**2).sum() + (dw**2).sum()

        if outer == "forward":
            return jax.jvp(penalty, (x, w), (x, w))
        return jax.grad(penalty, (0, 1))(x, w)

    check_against_lax(program, *tensors(rng, CASE)[:2])


@grid(
    groups=[1, 2],
    mapped=list(itertools.product([False, True], repeat=3))[1:],
    axes=[(0, 0, 0), (2, 4, 1), (4, 3, 3)],
)
def test_vmap_of_every_pass(rng, groups, mapped, axes):
    case = Conv((2, 7, 9, 6), (3, 2, 6 // groups, 4), (2, 1), ((1, 0), (1, 2)), groups=groups)
    members = [tensors(rng, case) for _ in range(3)]
    members = [[m[i] if mapped[i] else members[0][i] for i in range(3)] for m in members]
    in_axes = [axis if is_mapped else None for axis, is_mapped in zip(axes, mapped, strict=True)]
    data = [
        members[0][i] if axis is None else np.stack([m[i] for m in members], axis)
        for i, axis in enumerate(in_axes)
    ]
    batched = jax.vmap(three_passes(drop_in(case)), in_axes)
    expected = [np.stack(r) for r in zip(*(case.passes(*m) for m in members), strict=True)]
    assert_close(run(batched, *data), expected)
    assert len(jcc.explain(batched, *data)) == 3


def test_nested_vmap_under_grad(rng):
    def program(conv, xs, ws):
        both = jax.vmap(jax.vmap(conv, (0, None)), (None, 0))
        return jax.grad(lambda xs, ws: (both(xs, ws) ** 2).sum(), (0, 1))(xs, ws)

    check_against_lax(program, normal(rng, (3, *CASE.x)), normal(rng, (2, *CASE.w)))


@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (0, 0)])
def test_vmap_over_nothing(in_axes):
    shapes = [s if a is None else (0, *s) for s, a in zip((CASE.x, CASE.w), in_axes, strict=True)]
    assert jax.vmap(conv, in_axes)(*map(jnp.ones, shapes)).shape == (0, *CASE.y)


def test_scan_and_checkpoint(rng):
    def program(conv, xs, w):
        @jax.checkpoint
        def step(w, x):
            y = conv(x, w)
            return w * 0.5, (y**2).sum()

        return jax.grad(lambda xs, w: lax.scan(step, w, xs)[1].sum(), (0, 1))(xs, w)

    check_against_lax(program, normal(rng, (3, *CASE.x)), normal(rng, CASE.w))


def test_cond_and_while(rng):
    def program(conv, x, w, steps):
        def body(i, total):
            return lax.cond(i % 2 == 0, lambda: total + conv(x * i, w), lambda: total * 2)

        return lax.fori_loop(0, steps, body, jnp.zeros(CASE.y))

    check_against_lax(program, *tensors(rng, CASE)[:2], np.int32(5))
