"""Gives CPU devices the CUDA lowering, with lax in place of the handler alone."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax._src.interpreters import mlir

from jax_cudnn_conv._conv import xla
from jax_cudnn_conv._conv.problem import Pass, make_problem
from jax_cudnn_conv._passes import emit, hook
from jax_cudnn_conv._region import select
from jax_cudnn_conv._region.primitive import FUSED

from .region_model import operand_types, run_region


def _convolve(pass_, problem, a, b):
    if problem.groups == 1 or pass_ is not Pass.WGRAD:
        return xla.run(pass_, problem, a, b, a.dtype)
    # A group at a time, since XLA's CPU weight gradient carries a NaN between groups.
    one_group = partial(xla.run, pass_, dataclasses.replace(problem, groups=1), dtype=a.dtype)
    groups = [jnp.moveaxis(v.reshape(*v.shape[:-1], problem.groups, -1), -2, 0) for v in (a, b)]
    dw = lax.map(lambda pair: one_group(*pair), groups)
    return jnp.moveaxis(dw, 0, -2).reshape(problem.shape("w"))


def _member(call, a, b):
    pass_, x, (outputs, *kernel) = Pass[call["pass"].upper()], call["x"], call["w"]
    problem = make_problem(
        x[0], (*kernel, outputs), x[-1] // kernel[-1], lax.Precision.HIGHEST,
        size=x[1:-1], out=call["y"][1:-1], stride=call["strides"], dilation=call["dilation"],
        low=call["pad_low"],
    )  # fmt: skip
    wide, outputs_axis = jnp.promote_types(a.dtype, "float32"), -call["outputs_last"]
    operands = [
        (jnp.moveaxis(array, outputs_axis, -1) if role == "w" else array).astype(wide)
        for role, array in zip(pass_.operands, (a, b), strict=True)
    ]
    result = _convolve(pass_, problem, *operands)
    return jnp.moveaxis(result, -1, outputs_axis) if pass_ is Pass.WGRAD else result


def _results_in_pieces(call, operands):
    """Second pieces come last. A region's operands have the slots after those of x, w and y."""
    cuts = dict(zip(call.get("piece_slots", ()), call.get("first_channels", ()), strict=True))
    result = {"dgrad": 0, "wgrad": 1, "fprop": 2}.get(call.get("pass"))
    first, count = cuts.pop(result, None), len(operands) - len(cuts)
    slots = [slot for slot in range(count + 1) if slot != result]
    operands, seconds = [*operands[:count]], iter(operands[count:])
    for place, slot in enumerate(slots):
        if slot in cuts:
            assert operands[place].shape[-1] == cuts[slot]
            operands[place] = jnp.concatenate([operands[place], next(seconds)], -1)
    whole, *others = _results(call, operands)
    return [whole[..., :first], *others, whole[..., first:]] if first else [whole, *others]


def _results(call, operands):
    source, shape, dtype = None, call.get("shape"), call.get("result_dtype", call["dtype"])
    if "pass" in call:
        pair, operands, member = operands[:2], operands[2:], partial(_member, call)
        assert [operand.dtype.name for operand in pair] == [call["dtype"]] * 2
        source = (jax.vmap(member) if call["members"] > 1 else member)(*pair)
        shape = source.shape
    assert [(a.shape, a.dtype) for a in operands] == operand_types(call, shape)
    if "region" not in call:
        return [source.astype(dtype)]
    return run_region(call, tuple(shape), dtype, source, operands, jnp)


@contextlib.contextmanager
def stand_in():
    """It serves only programs that JAX has not compiled before, and will not be asked for again."""
    calls = []

    def handler(results, *operands, **attributes):
        call = {name: np.asarray(value).tolist() for name, value in attributes.items()}
        calls.append(call)
        # As with a custom call, XLA must not fold what comes before into it.
        given = _results_in_pieces(call, lax.optimization_barrier(operands))
        assert [(a.size, a.dtype) for a in given] == [(r.size, r.dtype) for r in results[:-1]]
        return *(a.reshape(result.shape) for a, result in zip(given, results, strict=False)), None

    rules = mlir._platform_specific_lowerings
    with (
        mock.patch.dict(rules["cpu"], {FUSED: rules["cuda"][FUSED]}),
        mock.patch.object(hook, "is_for_cuda", return_value=True),
        mock.patch.object(jax.ffi, "ffi_call", lambda _, results, **__: partial(handler, results)),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
    ):
        yield calls


@contextlib.contextmanager
def cuda_lowering_on_the_cpu():
    """Yields a list that collects the attributes of the handler's calls as they are traced."""
    with stand_in() as calls:
        jax.clear_caches()
        try:
            yield calls
        finally:
            jax.clear_caches()


def run_as_on_cuda(fn, *args):
    """Proves that a call stood for each pass that is not all zeros. It keeps JAX's caches warm."""
    plans, make_plan = [], select.make_plan

    def record(*arguments):
        plans.append(make_plan(*arguments))
        return plans[-1]

    with (
        stand_in() as calls,
        mock.patch.object(select, "make_plan", record),
        mock.patch.object(emit, "refuse_fallback", plans.append),
    ):
        compiled = jax.jit(lambda *args: fn(*args)).lower(*args).compile()
    assert {plan.route for plan in plans} in (
        [{"native"}, {"native", "zeros"}] if calls else [{"zeros"}]
    )
    return compiled(*args)
