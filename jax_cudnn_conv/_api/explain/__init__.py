"""`explain`: how each convolution of a function runs."""

from collections.abc import Callable
from typing import Any

from ..tracing import device_of, trace_call
from .describing import describe
from .explanation import Explanation
from .neighbours import SUMS, describe_neighbour
from .sites import find_sites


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
    sites = list(find_sites(jaxpr))
    report = Explanation(filter(None, (describe(site, device) for site in sites)))
    found = list(filter(None, map(describe_neighbour, sites)))
    report.neighbours = tuple(each for each in found if each.kind != SUMS)
    report.sums = tuple(each for each in found if each.kind == SUMS)
    return report
