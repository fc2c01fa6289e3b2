"""`accelerate(fn)` against `fn`, on drawn programs. DRAWN_PROGRAMS sets their number."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import accelerate
from jax_cudnn_conv._passes import (
    cells,
    concatenations,
    fuse,
    groups,
    layout,
    optimise,
    steps,
    storage,
    sums,
    upsampling,
)
from jax_cudnn_conv._region import select
from jax_cudnn_conv._region.primitive import FUSED
from jax_cudnn_conv._sharding.mode import mode_by_types

from ..helpers.cuda_on_cpu import stand_in
from ..helpers.drawn_blocks import draw_block
from ..helpers.drawn_cell_steps import BLOCK_STEPS, PROGRAM_STEPS
from ..helpers.drawn_programs import NO_GRADIENT, draw_mixed_precision, draw_program
from ..helpers.imagined import planned_for
from ..helpers.support import TOLERANCE, channels_last, on_cpu, on_gpu, run
from ..helpers.sweeps import seeds


def with_gradients(function):
    def loss(*arguments):
        results = function(*arguments)
        # Each element has a weight of its own, so that one in the wrong place shows.
        weighed = (y * np.cos(np.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in results)
        return sum(jnp.sum(y, dtype=jnp.promote_types(y.dtype, "f")) for y in weighed), results

    return jax.grad(loss, (0, 1), has_aux=True)


def call_in_float32(region, *others, separate_call=select.separate_call):
    code = tuple(
        step._replace(text=step.text.replace("float64", "float32")) for step in region.code
    )
    with mock.patch.object(select, "DTYPES", ("float32",)):
        return separate_call(dataclasses.replace(region, code=code, dtype=np.dtype("f")), *others)


@contextlib.contextmanager
def regions_in_float64():
    """The pass makes them as it would in float32, and XLA runs them. So any change that it makes
    to the arithmetic shows far above the rounding."""
    with contextlib.ExitStack() as stack:
        for module in (cells, fuse, layout, select, sums, upsampling):
            stack.enter_context(mock.patch.object(module, "DTYPES", ("float64",)))
        floats = {np.dtype("float64")}
        stack.enter_context(
            mock.patch.multiple(steps, _FLOATS=floats, _FLOATS_AND_BOOL={*floats, np.dtype(bool)})
        )
        stack.enter_context(mock.patch.object(groups, "separate_call", call_in_float32))
        for name in ("plan_in_call", "separate_call"):
            stack.enter_context(mock.patch.object(select, name, return_value="it is a test"))
        stack.enter_context(
            mock.patch("jax_cudnn_conv._conv.plan._why_xla_is_faster", return_value="")
        )
        for module in (concatenations, sums):
            stack.enter_context(mock.patch.object(module, "plan_in_pieces", return_value=True))
        stack.enter_context(mock.patch.object(storage, "has_fast_epilogue", return_value=True))
        stack.enter_context(mock.patch.multiple(select, _LEAST_ELEMENTS=0, _LEAST_POSITIONS=0))
        yield stack.enter_context(stand_in())


def test_the_programs_in_float64_get_regions_of_every_kind():
    def model(x, w):
        y = jnp.tanh(jax.lax.conv_general_dilated(x, w, (1,), "SAME", None, None, channels_last(1)))
        return jax.nn.standardize(jax.nn.softmax(jax.nn.standardize(y, 1)), 1)

    with on_cpu(), jax.enable_x64(True), regions_in_float64():
        passes = optimise(
            jax.make_jaxpr(accelerate(model))(np.ones((2, 5, 4)), np.ones((3, 4, 4))).jaxpr,
            mode_by_types,
        )
    first, second, *_ = (node.params["fused"].region for node in passes.nodes if node.op is FUSED)
    assert "tanh" in [step.name for step in first.code]
    assert first.sums
    assert second.goes_by_cells


# Unoptimised, as the other tests run it, XLA's CPU backend gets a few plain programs wrong.
jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 2})
KEPT = (213, 337, 848, 992, 1089, 2259, 3500, 4173)  # Each of these has found a fault.
KEPT_CELLS, KEPT_CELL_BLOCKS = (73,), (49,)


@pytest.mark.parametrize(
    ("mix", "seed"),
    [("plain", seed) for seed in sorted({*seeds(10, 2500, "DRAWN_PROGRAMS"), *KEPT})]
    + [("cells", seed) for seed in sorted({*seeds(10, 2500, "DRAWN_PROGRAMS"), *KEPT_CELLS})],
)
def test_values_and_gradients_are_the_plain_functions(mix, seed):
    rng = np.random.default_rng([15, seed])
    with on_cpu(), jax.enable_x64(True):
        function, arguments, story = draw_program(rng, PROGRAM_STEPS if mix == "cells" else ())
        print(*story, sep="\n")
        transform = (lambda f: f) if NO_GRADIENT in str(story) else with_gradients
        expected = jit(transform(function))(*arguments)
        with regions_in_float64():
            fast = transform(accelerate(function)) if seed % 3 else accelerate(transform(function))
            results = jit(fast)(*arguments)
    for got, want in zip(*map(jax.tree.leaves, (results, expected)), strict=True):
        # A cast rounds a gradient to float32 at the least.
        np.testing.assert_allclose(got, want, 1e-6, 1e-6, equal_nan=False, strict=True)


# From a block to its training step.
PLACES = {
    "inside grad": lambda f: with_gradients(accelerate(partial(f, lambda step: step))),
    "outside grad": lambda f: accelerate(with_gradients(partial(f, lambda step: step))),
    "outside jit": lambda f: accelerate(jax.jit(with_gradients(partial(f, lambda step: step)))),
    "around each step": lambda f: with_gradients(partial(f, accelerate)),
    "around a checkpoint": lambda f: with_gradients(
        accelerate(jax.checkpoint(partial(f, lambda step: step), policy=jcc.convs_saveable))
    ),
}


@pytest.fixture
def optimised():
    """Otherwise JAX 0.10's CPU backend gives NaNs for the gradients of some plain blocks."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.mark.usefixtures("optimised")
@pytest.mark.parametrize(
    ("mix", "seed"),
    [("plain", seed) for seed in seeds(7, 2500, "DRAWN_PROGRAMS")]
    + [("cells", seed) for seed in sorted({*seeds(7, 2500, "DRAWN_PROGRAMS"), *KEPT_CELL_BLOCKS})],
)
def test_a_block_is_as_near_to_float64_as_plain_jax_is(mix, seed):
    """The block runs through the handler, or without a GPU its stand-in, wherever the mark
    stands."""
    rng = np.random.default_rng([17, seed])
    kind, place = ("float32", "bfloat16", "tf32")[seed % 3], list(PLACES)[seed % len(PLACES)]
    dtype, margin = jnp.dtype("bfloat16" if kind == "bfloat16" else "float32"), 0
    while float(margin) < 3e-5:  # Nearer to a kink, a rounding could turn a whole gradient.
        whole, arguments, story = draw_block(
            rng, kind == "float32", BLOCK_STEPS if mix == "cells" else ()
        )
        arguments = jax.tree.map(
            lambda a: a.astype(jnp.bfloat16 if kind != "float32" else "f"), arguments
        )
        exactly = jax.jit(
            lambda *a, f=whole: (
                with_gradients(lambda *a: f(lambda s: s, *a)[0])(*a),
                f(lambda s: s, *a)[1],
            )
        )
        with on_cpu(), jax.enable_x64(True):
            exact, margin = exactly(*jax.tree.map(np.float64, arguments))
    print(kind, place, *story, sep="\n")

    def block(wrap, *arguments):
        return whole(wrap, *arguments)[0]

    plainly = jax.jit(with_gradients(partial(block, lambda step: step)))

    def plain_errors(x):
        """The worst of each array."""
        with on_cpu():
            plain = plainly(x, arguments[1])
            with jax.enable_x64(True):
                wide, _ = exactly(*jax.tree.map(np.float64, (x, arguments[1])))
        pairs = zip(*map(jax.tree.leaves, (plain, wide)), strict=True)
        return [abs(np.float64(a) - np.float64(b)).max() for a, b in pairs]

    precision = "highest" if kind == "float32" else None
    with (
        jax.default_matmul_precision(precision),
        jcc.options(engine="kernel", autotune=False),
        contextlib.nullcontext() if on_gpu() else planned_for(90),
    ):
        results = run(PLACES[place](block), *jax.tree.map(lambda a: a.astype(dtype), arguments))
    # Plain JAX in bfloat16 stands in for TF32, which has three bits more.
    share = (1 if kind == "tf32" else 4) if on_gpu() or kind != "tf32" else 0.01
    # Plain JAX may hit a lone number by chance. Its error there is the median over nearby inputs.
    x = arguments[0]
    nudges = 1 + float(jnp.finfo(x.dtype).eps) * rng.choice([-1, 0, 1], (4, *x.shape))
    errors = np.array([plain_errors(each) for each in (x, *(x * nudges).astype(x.dtype))])
    for got, want, own in zip(*map(jax.tree.leaves, (results, exact)), errors.T, strict=True):
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        theirs = own[0] if want.size > 1 else max(own[0], np.median(own))
        typical = np.sqrt(np.mean(want**2))
        bound = share * theirs + TOLERANCE[kind] * (abs(want) + typical + 1)
        assert np.all(abs(got - want) <= bound), np.max(abs(got - want) / bound)


@pytest.mark.parametrize("seed", seeds(8, 300))
def test_a_program_in_mixed_precision_is_the_plain_function(seed):
    function, arguments, story = draw_mixed_precision(np.random.default_rng([16, seed]))
    print(story)

    def with_pullback(function, *arguments):
        results, pullback = jax.vjp(function, *arguments)
        return results, pullback(
            [jnp.cos(jnp.arange(y.size)).reshape(y.shape).astype(y.dtype) for y in results]
        )

    got = run(partial(with_pullback, accelerate(function)), *arguments)
    with on_cpu():
        want = jax.jit(partial(with_pullback, function))(*arguments)
    for a, b in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        assert a.dtype == b.dtype
        a, b = np.float64(a), np.float64(b)
        assert np.linalg.norm(a - b) <= 0.02 * max(np.linalg.norm(b), 1)
