"""`explain`: how each convolution of a function runs."""

from collections.abc import Callable
from typing import Any

from ..._runtime.jax_private import dce_jaxpr
from ..tracing import device_of, trace_call
from .describing import describe, describe_neighbours
from .explanation import Explanation
from .sites import find_findings, find_sites


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Tells how each convolution in `fn(*args, **kwargs)` runs, under the current options.

    `fn` is traced but not run, and gets copies of its arguments, so no model's state changes.
    `jax.ShapeDtypeStruct`s will do for arrays. On a GPU, a pass that has not been tuned yet is
    tuned now. Elsewhere the report shows what a program for CUDA would do.

    Example:
      >>> x, w = jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 16, 32))
      >>> report = explain(jax.grad(lambda w: cudnn_conv2d(x, w).sum()), w)
      >>> [conv.pass_ for conv in report]
      ['wgrad']
    """
    device, jaxpr = device_of((args, kwargs)), trace_call(fn, args, kwargs).jaxpr.jaxpr
    jaxpr, _ = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    report = Explanation(describe(site, device) for site in find_sites(jaxpr))
    report.neighbours = describe_neighbours(find_findings(jaxpr))
    return report
