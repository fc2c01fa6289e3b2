"""Lowering rules: the handler on CUDA, and lax on every other platform."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import mlir

from . import _custom_call, _xla
from ._activations import Fusable
from ._epilogue import NO_EPILOGUE, Epilogue
from ._options import Options
from ._problem import Pass, Problem
from ._route import choose_route, native_form
from ._sharding import is_partitioned, with_automatic_axes


def run_native(
    pass_: Pass,
    problem: Problem,
    a: jax.Array,
    b: jax.Array,
    epilogue: Epilogue = NO_EPILOGUE,
    *,
    dtype: np.dtype,
    options: Options,
) -> jax.Array:
    form = native_form(problem, a.dtype, dtype)

    def resize_x(x: jax.Array, sign: int) -> jax.Array:
        if not any(start or end for start, end in form.cut):
            return x
        edges = [(sign * start, sign * end, 0) for start, end in form.cut]
        return lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])

    if pass_.operands[0] == "x":
        a = resize_x(a, -1)
    a, b = a.astype(form.dtype), b.astype(form.dtype)
    rewrite = form.rewrite(pass_, options)
    if epilogue and form.takes_epilogue(pass_, rewrite, dtype):
        inner = rewrite.enter_epilogue(pass_, epilogue)
        return rewrite.run(pass_, a, b, partial(_custom_call.run, pass_, rewrite, options, inner))
    call = partial(_custom_call.run, pass_, rewrite, options, NO_EPILOGUE)
    result = rewrite.run(pass_, a, b, call).astype(dtype)
    return epilogue.apply(resize_x(result, +1) if pass_.result == "x" else result)


def _run_in_xla(
    pass_: Pass,
    problem: Problem,
    a: jax.Array,
    b: jax.Array,
    epilogue: Epilogue,
    *,
    dtype: np.dtype,
    zeros: bool,
) -> jax.Array:
    shape = problem.shape(pass_.result)
    return epilogue.apply(
        jnp.zeros(shape, dtype) if zeros else _xla.run(pass_, problem, a, b, dtype)
    )


def _emit(
    ctx: mlir.LoweringRuleContext, run: Callable[..., jax.Array], operands: Any, activation: Fusable
) -> Any:
    def unpack(a: jax.Array, b: jax.Array, bias: Any = None, residual: Any = None) -> jax.Array:
        return run(a, b, Epilogue(bias, residual, activation))

    automatic = with_automatic_axes(unpack, ctx.avals_out[0])
    return mlir.lower_fun(automatic, multiple_results=False)(ctx, *operands)


def lower_with_lax(
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    pass_: Pass,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
    activation: Fusable = NO_EPILOGUE.activation,
) -> Any:
    run = partial(_run_in_xla, pass_, problem, dtype=dtype, zeros=problem.is_empty)
    return _emit(ctx, run, operands, activation)


def lower_for_cuda(
    ctx: Any,
    *operands: Any,
    pass_: Pass,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
    activation: Fusable = NO_EPILOGUE.activation,
) -> Any:
    route = choose_route(pass_, problem, ctx.avals_in[0].dtype, dtype, options, is_partitioned(ctx))
    if route.name == "xla" and options.fallback == "error":
        raise RuntimeError(
            f"jax_cudnn_conv: the {pass_} of {problem} would use XLA's convolution, because "
            f'{route.reason}. Set the option fallback="allow" to accept that.'
        )
    run: Any = partial(_run_in_xla, zeros=route.name == "zeros")
    if route.name == "native":
        run = partial(run_native, options=options)
    return _emit(ctx, partial(run, pass_, problem, dtype=dtype), operands, activation)
