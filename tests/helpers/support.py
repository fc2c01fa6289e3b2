"""Random data, tolerances, and proof of which route ran."""

import contextlib
import ctypes
import importlib.metadata
import math
import re
from collections import Counter
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._passes import optimise
from jax_cudnn_conv._region.primitive import FUSED
from jax_cudnn_conv._runtime.library import compute_capability
from jax_cudnn_conv._sharding.mode import mode_by_types

from .cuda_on_cpu import cuda_lowering_on_the_cpu, run_as_on_cuda

_FFI_CALL = jax.ffi.ffi_call

# Allowed error of any one element, as a share of its own size plus the tensor's typical size. For
# 16-bit types that is two units in the last place.
TOLERANCE = {"float64": 1e-12, "float32": 2e-5, "tf32": 4e-3, "float16": 2e-3, "bfloat16": 1.6e-2}

ACTIVATIONS = {
    **{
        name: getattr(jax.nn, name)
        for name in ("relu", "relu6", "elu", "sigmoid", "tanh", "silu", "gelu")
    },
    "hard_sigmoid": jax.nn.hard_sigmoid,
    "hard_swish": jax.nn.hard_swish,
    "gelu_exact": partial(jax.nn.gelu, approximate=False),
    "leaky_relu": partial(jax.nn.leaky_relu, negative_slope=0.2),
    "leaky_relu that turns back": partial(jax.nn.leaky_relu, negative_slope=-0.5),
    "elu with alpha": partial(jax.nn.elu, alpha=1.5),
}


def on_gpu():
    return jax.default_backend() == "gpu"


def on_hopper():
    return compute_capability() == 90


def on_cpu():
    """References that use lax run in here, so that they share no kernel with what they check."""
    return jax.default_device(jax.devices("cpu")[0])


def load_nvrtc():
    """Loads it as JAX's CUDA plugin would. Returns its path."""
    path = importlib.metadata.distribution("nvidia-cuda-nvrtc").locate_file(
        "nvidia/cu13/lib/libnvrtc.so.13"
    )
    ctypes.CDLL(str(path))
    return path


def normal(rng, shape, dtype="float32"):
    return rng.standard_normal(shape).astype(jnp.dtype(dtype))


def assert_close(actual, expected, tolerance=None):
    """Compares two pytrees. The tolerance follows `actual`'s dtype unless it is named."""
    assert jax.tree.leaves(actual)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert got.shape == want.shape
        bound = TOLERANCE[tolerance or got.dtype.name]
        got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
        typical = np.sqrt(np.mean(want[want != 0] ** 2)) if want.any() else 0.0
        np.testing.assert_allclose(got, want, rtol=bound, atol=bound * typical, equal_nan=False)


def run(fn, *args, engines=""):
    """Runs `fn` under jit. On a GPU, proves that the handler launched each of its convolutions,
    on an engine with `engines` in its name. Elsewhere all runs as there, but for the handler."""
    with jcc.options(fallback="error"):
        if not on_gpu():
            return run_as_on_cuda(fn, *args)
        before = jcc.explain(fn, *args)
        result = jax.block_until_ready(jax.jit(lambda *a: fn(*a))(*args))
        after = jcc.explain(fn, *args)
    assert before
    for old, new in zip(before, after, strict=True):
        assert new.route == "zeros" or (new.launches > old.launches and engines in new.engine), new
        assert not [r for r in new.refusals if "/kernel" in r and engines != "/eng"], new.refusals
    return result


def as_on_cuda():
    """A context for a program that may have no convolution. On a CPU, the pass runs only in
    here."""
    return contextlib.nullcontext() if on_gpu() else cuda_lowering_on_the_cpu()


def three_passes(conv):
    """Turns f(x, w) into (x, w, dy) -> (y, dx, dw)."""

    def passes(x, w, dy):
        y, pullback = jax.vjp(conv, x, w)
        return y, *pullback(dy)

    return passes


def channels_last(rank):
    spatial = "DHW"[3 - rank :]
    return f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"


def drop_in(case, **kwargs):
    layout = channels_last(case.rank)
    return lambda x, w: jcc.conv_general_dilated(
        x, w, case.strides, case.padding, case.spread, case.dilation, layout, case.groups, **kwargs
    )


def tensors(rng, case, dtype="float32"):
    return tuple(normal(rng, shape, dtype) for shape in (case.x, case.w, case.y))


def check_passes(rng, case, dtype="float32", conv=None, engines=""):
    """Checks all three passes. The dtype "tf32" is float32 at the default precision."""
    real = "float32" if dtype == "tf32" else dtype
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(dtype == "float64"))
        stack.enter_context(jax.default_matmul_precision("highest" if dtype == "float32" else None))
        data = tensors(rng, case, real)
        results = run(three_passes(conv or drop_in(case)), *data, engines=engines)
    assert {result.dtype.name for result in results} == {real}
    assert_close(results, case.passes(*data), dtype)


def lower_for_cuda(fn, *args):
    """Traces afresh, as JAX would answer for the same function from its cache."""
    traced = jax.jit(lambda *args: fn(*args)).trace(*args)
    with (
        mock.patch.object(_native, "anticipate"),  # It never runs, and so needs no kernels.
        mock.patch.object(jax.ffi, "ffi_call", _FFI_CALL),  # Not even a stand-in for them.
    ):
        return traced.lower(lowering_platforms=("cuda",)).as_text()


def handler_calls(fn, *args):
    """The lines of the program for CUDA that call our handler."""
    return [line for line in lower_for_cuda(fn, *args).splitlines() if "@jax_cudnn_conv(" in line]


def regions(fn, *args):
    """For each of our calls that has a region, the names of its instructions."""
    found = re.findall(r'region = "(.*?)"', lower_for_cuda(fn, *args))
    return [[line.split()[0] for line in region.split("; ")] for region in found]


def passes_in(fn, *args):
    """The nodes that the pass makes of the convolutions, with their problems."""
    graph = optimise(jax.make_jaxpr(fn)(*args).jaxpr, mode_by_types)
    calls = ((node, node.params["fused"].call) for node in graph.nodes if node.op is FUSED)
    return [(node, call.problem) for node, call in calls if call]


def large_operations(program, shape):
    """The names of the operations that XLA has to run on arrays with as many elements or more."""
    names = []
    for name, line in re.findall(r"= \"?(?:stablehlo|chlo)\.(\w+)(.*)", program):
        sizes = [
            math.prod(map(int, found.split("x"))) for found in re.findall(r"<([\dx]+)x[a-z]", line)
        ]
        is_free = name in ("custom_call", "reshape", "optimization_barrier", "broadcast_in_dim")
        if not is_free and max(sizes, default=0) >= math.prod(shape):
            names.append(name)
    return names


def collectives(compiled):
    """How many arrays of each shape each kind of collective yields."""
    kinds = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"
    found = re.findall(rf"= (.*?) ({kinds})(?:-done)?\(", compiled.as_text())
    return Counter(
        (kind, math.prod(map(int, re.findall(r"\d+", shape))))
        for result, kind in found
        for shape in re.findall(r"\[([\d,]*)\]", result)
    )
