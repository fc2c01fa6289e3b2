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
from ._options import Options
from ._problem import Pass, Problem
from ._route import choose_route, native_form
from ._sharding import is_partitioned, with_automatic_axes


def _zeros(pass_: Pass, problem: Problem, *_: jax.Array, dtype: np.dtype) -> jax.Array:
    return jnp.zeros(problem.shape(pass_.result), dtype)


def run_native(
    pass_: Pass, problem: Problem, a: jax.Array, b: jax.Array, *, dtype: np.dtype, options: Options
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
    call = partial(_custom_call.run, pass_, rewrite, options)
    result = rewrite.run(pass_, a, b, call).astype(dtype)
    return resize_x(result, +1) if pass_.result == "x" else result


def _emit(ctx: mlir.LoweringRuleContext, run: Callable[..., jax.Array], *operands: Any) -> Any:
    run = with_automatic_axes(run, ctx.avals_out[0])
    return mlir.lower_fun(run, multiple_results=False)(ctx, *operands)


def lower_with_lax(
    pass_: Pass,
    ctx: mlir.LoweringRuleContext,
    *operands: Any,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
) -> Any:
    run: Any = _zeros if problem.is_empty else _xla.run
    return _emit(ctx, partial(run, pass_, problem, dtype=dtype), *operands)


def lower_for_cuda(
    pass_: Pass,
    ctx: Any,
    *operands: Any,
    problem: Problem,
    dtype: np.dtype,
    options: Options,
) -> Any:
    route = choose_route(problem, ctx.avals_in[0].dtype, dtype, is_partitioned(ctx))
    if route.name == "xla" and options.fallback == "error":
        raise RuntimeError(
            f"jax_cudnn_conv: the {pass_} of {problem} would use XLA's convolution, because "
            f'{route.reason}. Set the option fallback="allow" to accept that.'
        )
    runs: dict[str, Any] = {
        "native": partial(run_native, options=options),
        "xla": _xla.run,
        "zeros": _zeros,
    }
    return _emit(ctx, partial(runs[route.name], pass_, problem, dtype=dtype), *operands)
