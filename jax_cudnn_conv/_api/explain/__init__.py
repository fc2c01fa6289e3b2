"""`explain`: how each convolution of a function runs."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.interpreters.partial_eval import dce_jaxpr

from ..tracing import device_of, trace_call
from .describing import describe
from .explanation import Explanation
from .neighbours import SUMS, describe_neighbour
from .sites import Site, find_sites


def explain(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Explanation:
    """Tells how each convolution in `fn(*args, **kwargs)` runs, under the current options.

    The report prints as a summary with the largest misses, and its `details()` have every layer.
    `fn` is traced but not run, and gets copies of its arguments, so no model's state changes.
    `jax.ShapeDtypeStruct`s will do for arrays. On a GPU, a pass that has not been tuned yet is
    tuned now. Elsewhere the report shows what a program for CUDA would do.

    Example:
      >>> x, w = jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 16, 32))
      >>> report = explain(jax.grad(lambda w: cudnn_conv2d(x, w).sum()), w)
      >>> [conv.pass_ for conv in report]
      ['wgrad']
    """
    traced = trace_call(fn, args, kwargs)
    # JAX drops what is unused before it lowers, within loops and branches too.
    jaxpr, _ = dce_jaxpr(traced.jaxpr.jaxpr, used_outputs=True, instantiate=True)
    paths = {var: place.within for var, place in zip(jaxpr.invars, traced.places, strict=True)}
    return explain_sites([*find_sites(jaxpr, paths)], device_of((args, kwargs)), may_tune=True)


def explain_sites(sites: Sequence[Site], device: Any, may_tune: bool) -> Explanation:
    report = Explanation(filter(None, (describe(site, device, may_tune) for site in sites)))
    found = list(filter(None, map(describe_neighbour, sites)))
    report.neighbours = tuple(each for each in found if each.kind != SUMS)
    report.sums = tuple(each for each in found if each.kind == SUMS)
    return report
