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

from jax_cudnn_conv._conv import lowering, xla
from jax_cudnn_conv._conv.primitives import PRIMITIVES
from jax_cudnn_conv._conv.problem import Pass, make_problem
from jax_cudnn_conv._fusion.activations import Fusable
from jax_cudnn_conv._fusion.epilogue import Epilogue
from jax_cudnn_conv._fusion.primitive import CARRIERS
from jax_cudnn_conv._norm import fusing
from jax_cudnn_conv._norm.primitives import GRADIENT_SUMS, MOMENTS
from jax_cudnn_conv._norm.reduction import Reduction


def _convolve(pass_, problem, a, b):
    if problem.groups == 1 or pass_ is not Pass.WGRAD:
        return xla.run(pass_, problem, a, b, a.dtype)
    # A group at a time, since XLA's CPU weight gradient carries a NaN between groups.
    one_group = partial(xla.run, pass_, dataclasses.replace(problem, groups=1), dtype=a.dtype)
    groups = [jnp.moveaxis(v.reshape(*v.shape[:-1], problem.groups, -1), -2, 0) for v in (a, b)]
    dw = lax.map(lambda pair: one_group(*pair), groups)
    return jnp.moveaxis(dw, 0, -2).reshape(problem.shape("w"))


def _member(call, a, b, *terms):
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
    bias, residual, *_ = (*[None] * (not call["bias"]), *terms, None, None)
    epilogue = Epilogue(bias, residual, Fusable(call["activation"], call["slope"]))
    sums = _convolve(pass_, problem, *operands)
    result = epilogue.apply(sums, keeping_sign=True).astype(call["result_dtype"])
    return jnp.moveaxis(result, -1, outputs_axis) if pass_ is Pass.WGRAD else result


def _reduction(call, values, *known):
    def in_rows(array):
        return array.reshape(call["tally_rows"], -1, values.shape[-1])

    if call["tally"] == "moments":
        assert not known
        assert call["remainders"] == (values.dtype == "float32")
        return values, *jnp.unstack(Reduction(1).moments(in_rows(values)), axis=1)
    assert (len(known), known[0].dtype.name) == (4 + call["reads_output"], call["input_dtype"])
    reduction = Reduction(1, Fusable(call["gate"], call["gate_slope"]), call["reads_output"])
    operands = [
        *map(in_rows, (values, known[0])),
        jnp.stack(known[1:4], 1),
        *map(in_rows, known[4:]),
    ]
    cotangent = reduction.times_derivative(*operands).astype(values.dtype).reshape(values.shape)
    return cotangent, *jnp.unstack(reduction.sums(*operands), axis=1)


def _norm_sums(call, values, *rest):
    assert (list(values.shape), values.dtype.name) == (call["shape"], call["dtype"])
    return _reduction(call, sum(rest[: call["other"]], values), *rest[call["other"] :])


@contextlib.contextmanager
def _stand_in():
    """For programs that JAX has not compiled before, and will not be asked for again."""
    calls = []

    def handler(results, *operands, **attributes):
        call = {name: np.asarray(value).tolist() for name, value in attributes.items()}
        calls.append(call)
        if "pass" not in call:
            return *_norm_sums(call, *operands)[-len(results) + 1 :], None
        known = operands[2 + call["bias"] + call["residual"] :]
        operands = operands[: len(operands) - len(known)]
        names = ["dtype"] * 2 + [f"{term}_dtype" for term in ("bias", "residual") if call[term]]
        assert [operand.dtype.name for operand in operands] == [call[name] for name in names]
        assert not call["bias"] or operands[2].size == call["bias_rows"] * results[0].shape[-1]
        member = partial(_member, call)
        result = (jax.vmap(member) if call["members"] > 1 else member)(*operands)
        assert (result.shape, result.dtype) == (results[0].shape, results[0].dtype)
        return *(_reduction(call, result, *known) if "tally" in call else [result]), None

    rules = mlir._platform_specific_lowerings
    ours = {
        primitive: rules["cuda"][primitive]
        for primitive in (*CARRIERS, *PRIMITIVES.values(), MOMENTS, GRADIENT_SUMS)
    }
    with (
        mock.patch.dict(rules["cpu"], ours),
        mock.patch.object(jax.ffi, "ffi_call", lambda _, results: partial(handler, results)),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
    ):
        yield calls


@contextlib.contextmanager
def cuda_lowering_on_the_cpu():
    """Yields a list that collects the attributes of the handler's calls as they are traced."""
    with _stand_in() as calls:
        jax.clear_caches()
        try:
            yield calls
        finally:
            jax.clear_caches()


def run_as_on_cuda(fn, *args):
    """Proves that a call stood for each pass that is not all zeros. It keeps JAX's caches warm."""
    plans, make_plan = [], lowering.make_plan

    def record(*arguments):
        plans.append(make_plan(*arguments))
        return plans[-1]

    with (
        _stand_in() as calls,
        mock.patch.object(lowering, "make_plan", record),
        mock.patch.object(fusing, "make_plan", record),
    ):
        traced = jax.jit(lambda *args: fn(*args)).trace(*args)
        compiled = traced.lower().compile()
    assert "conv_general_dilated[" not in str(traced.jaxpr)
    assert {plan.route for plan in plans} in (
        [{"native"}, {"native", "zeros"}] if calls else [{"zeros"}]
    )
    return compiled(*args)
