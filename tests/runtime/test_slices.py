"""XLA hands the handler slices where they lie, and has it write into larger arrays."""

import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import io_callback

import jax_cudnn_conv as jcc
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._passes import slices

from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    drop_in,
    lower_for_cuda,
    normal,
    on_gpu,
    on_hopper,
    three_passes,
)

pytestmark = pytest.mark.jax_range

SAME = ((1, 1), (1, 1))
# XLA passes a slice in place if it has a multiple of 256 bytes, as all of these tensors do.
LAYERS = {
    "cudnn": Conv((2, 16, 16, 128), (3, 3, 128, 128), None, SAME),
    "depthwise": Conv((2, 16, 16, 128), (3, 3, 1, 128), None, SAME, groups=128),
    "narrow": Conv((2, 16, 16, 128), (3, 3, 32, 128), None, SAME, groups=4),
    "hopper": Conv((2, 16, 16, 128), (3, 3, 128, 128), None, SAME),
}


@pytest.fixture(params=LAYERS)
def case(request):
    if request.param == "hopper" and on_gpu() and not on_hopper():
        pytest.skip("needs an H100 or H200")
    with jcc.options(engine="cudnn" if request.param == "cudnn" else "kernel", autotune=False):
        yield LAYERS[request.param]


def slices_hidden():
    """Hides slices from the pass, as happens when the input of an exported program is one."""
    return mock.patch.object(slices, "_may_slide_out_of_alignment", return_value=False)


def in_place(function, *arguments, **settings):
    """Compiles it, and proves that XLA has fused a slice with our call."""
    with slices_hidden():
        compiled = jax.jit(function, **settings).lower(*arguments).compile()
    assert "dynamic_slice_fusion" in compiled.as_text()
    return compiled


def part(flat, start, shape):
    return flat[start : start + math.prod(shape)].reshape(shape)


@pytest.mark.gpu
@pytest.mark.parametrize(("offset", "dtype"), [(1, "float16"), (4, "bfloat16")])
def test_every_operand_at_an_odd_offset(rng, case, offset, dtype):
    def operands(flat):
        shapes = (case.x, case.w, case.y[-1:], case.y)
        return [part(flat, offset + 8 * i, shape) for i, shape in enumerate(shapes)]

    def function(flat):
        x, w, bias, y = operands(flat)
        fused = jcc.cudnn_conv2d(x, w, bias, groups=case.groups, residual=y, activation="relu")
        return fused, three_passes(drop_in(case))(x, w, y)

    compiled = in_place(function, np.zeros(200_000, jnp.dtype(dtype)))
    for _ in range(3):  # Directly, captured in a CUDA graph, and replayed.
        flat = (normal(rng, 200_000) / 4).astype(jnp.dtype(dtype))
        x, w, bias, y = operands(flat)
        fused = np.maximum(case.forward(x, w) + bias + y, 0)
        assert_close(compiled(flat), (fused, case.passes(x, w, y)))


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 3, 128 * 40])
def test_a_result_written_over_its_own_input(rng, case, offset):
    """It has more tiles than the GPU runs at once, so that the later ones would read results."""
    x, w = normal(rng, case.x, "float16"), normal(rng, case.w, "float16")
    repeats = 256
    large = Conv((repeats * 2, *case.x[1:]), case.w, None, SAME, groups=case.groups)
    flat = np.concatenate([np.tile(x.ravel(), repeats), np.zeros(offset + 128, x.dtype)])

    def function(flat, w):
        y = drop_in(large)(part(flat, 0, large.x), w)
        return lax.dynamic_update_slice(flat, y.ravel(), (offset,))

    with jcc.options(fallback="error"):
        result = np.asarray(in_place(function, flat, w, donate_argnums=0)(jnp.asarray(flat), w))
    y = part(result, offset, (repeats, *case.y))
    assert_close(y[::15], np.broadcast_to(case.forward(x, w), y[::15].shape))
    np.testing.assert_array_equal(result[:offset], flat[:offset])


def sliding(conv, case, first, hop, steps=10):
    """A loop over windows, and what it amounts to by linearity."""

    def function(flat, w):
        def body(i, total):
            x = lax.dynamic_slice(flat, (first + hop * i,), (math.prod(case.x),)).reshape(case.x)
            y = conv(x, w).astype("float32")
            for _ in range(6):  # XLA makes no graph of a few kernels.
                y = lax.optimization_barrier(-y)
            return total + (i + 1) * y

        return lax.fori_loop(0, steps, body, jnp.zeros(case.y))

    def expected(flat, w):
        x = sum((i + 1) * np.float64(part(flat, first + hop * i, case.x)) for i in range(steps))
        return case.forward(x, w)

    return function, expected


def signal_and_kernel(rng, case):
    return normal(rng, math.prod(case.x) + 128, "float16"), normal(rng, case.w, "float16") / 8


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("first", "hop", "hidden"), [(0, 3, False), (1, 7, True), (0, 8, True)], ids=str
)
def test_a_window_that_slides_in_a_cuda_graph(rng, case, first, hop, hidden):
    """Only some of the slices are aligned."""
    conv = jax.jit(drop_in(case))
    (function, expected), data = sliding(conv, case, first, hop), signal_and_kernel(rng, case)
    compiled = in_place(function, *data) if hidden else jax.jit(function)
    for _ in range(2):
        assert_close(compiled(*data), expected(*data), "float16")


@pytest.mark.gpu
@pytest.mark.usefixtures("forced")
@pytest.mark.parametrize(("channels", "outputs"), [(1, 1), (1, 64), (2, 2), (3, 3)])
def test_our_depthwise_kernels_start_at_any_pixel(rng, channels, outputs):
    case = Conv((1, 1024, channels), (5, 1, outputs), groups=channels)
    function, expected = sliding(jax.jit(drop_in(case)), case, 0, 3 * channels)
    data = signal_and_kernel(rng, case)
    assert_close(in_place(function, *data)(*data), expected(*data), "float16")


@pytest.mark.gpu
def test_a_copy_that_a_graph_has_no_step_for_is_an_error_that_names_the_remedy(rng):
    case = LAYERS["cudnn"]
    function, _ = sliding(jax.jit(drop_in(case)), case, 0, 3)
    with slices_hidden(), pytest.raises(jax.errors.JaxRuntimeError, match="optimization_barrier"):
        jax.block_until_ready(jax.jit(function)(*signal_and_kernel(rng, case)))


def run_slices_with_no_memory_after_the_initialize_stage():
    rng, case = np.random.default_rng(0), LAYERS["cudnn"]
    flat, w = signal_and_kernel(rng, case)

    def function(flat, w):
        # The callback runs in the execute stage, and the layer waits for its result.
        flat = io_callback(
            lambda a: hooks.pretend_to_lack("GPU memory") or a,
            jax.ShapeDtypeStruct(flat.shape, flat.dtype),
            flat,
        )
        return drop_in(case)(part(flat, 1, case.x), w)

    assert_close(in_place(function, flat, w)(flat, w), case.forward(part(flat, 1, case.x), w))
    # Only this loop's later slices need a copy.
    function, expected = sliding(jax.jit(drop_in(case)), case, 0, 3)
    no_graphs = {"xla_gpu_enable_command_buffer": ""}
    compiled = in_place(function, flat, w, compiler_options=no_graphs)
    assert_close(compiled(flat, w), expected(flat, w), "float16")


@pytest.mark.gpu
def test_the_execute_stage_takes_no_memory_from_the_driver():
    assert not in_a_new_process(run_slices_with_no_memory_after_the_initialize_stage).warnings


@pytest.mark.parametrize("activation", [None, "relu"])
@pytest.mark.parametrize(
    ("signal", "window", "copied"),
    [
        ((4096,), (1024,), True),
        ((1, 4096, 4), (1, 256, 4), True),
        ((1, 4096, 8), (1, 128, 8), False),
        ((5, 1024), (1, 1024), False),
        ((4096,), (1000,), False),  # XLA copies it anyway.
    ],
)
def test_only_a_window_that_may_slide_out_of_alignment_is_copied(
    signal, window, copied, activation
):
    def function(signal, start, w):
        x = lax.dynamic_slice(signal, [start] * len(window), window).reshape(-1, 8)
        return jcc.cudnn_conv1d(x, w, activation=activation)

    text = lower_for_cuda(function, np.zeros(signal, "float16"), 0, np.zeros((3, 8, 8), "float16"))
    assert ("optimization_barrier" in text) == copied


@pytest.mark.parametrize(
    "around",
    [
        jax.jit,
        jax.checkpoint,
        lambda f: lambda x, w: lax.cond(w.sum() > 0, f, lambda *a: -f(*a), x, w),
    ],
)
def test_no_call_hides_such_a_window(around):
    def function(signal, start, w):
        x = lax.dynamic_slice(signal, [start], (1024,)).reshape(-1, 8)
        return around(jcc.cudnn_conv1d)(x, w)

    text = lower_for_cuda(function, np.zeros(4096, "float16"), 0, np.zeros((3, 8, 8), "float16"))
    assert "optimization_barrier" in text
