"""The pass that sees a marked program while JAX lowers it for CUDA, gradients included.

    flatten      opens calls, and makes a graph of what is left
    borders      finds circular, reflect and edge padding
    layout       raises lax's convolutions to passes, and puts the work around them channels-last
    index maps   moves padding and upsampling into the passes, and restates max pooling
    sums         restates sums so that none waits for another, and thresholds so that less is stored
    masks        keeps a residual block's mask in bits
    precision    on request, rounds the products' operands and the activations to bfloat16
    casts        has a weight gradient written in float32 where it is returned so
    frames       lets a tensor be stored where it follows a few cached frames
    fuse         chooses what is stored, and joins the rest into regions
    emit         makes a jaxpr again

Each stage makes a new graph that means what the old one does. `hook.py` runs them.
"""

from collections.abc import Callable

from jax.extend.core import Jaxpr

from .._sharding.mode import Mode
from . import flatten, fuse
from .borders import Borders
from .calls import as_calls
from .casts import WideGradients
from .cells import Cells
from .frames import Frames
from .graph import Graph
from .index_maps import IndexMaps
from .layout import Layout
from .masks import Masks
from .mixed_precision import MixedPrecision
from .pooling import Pooling
from .statistics import Statistics
from .sums import Sums
from .thresholds import Thresholds

_STAGES = (IndexMaps, Pooling, Sums, Statistics, Thresholds, Masks, MixedPrecision, WideGradients)


def optimise(jaxpr: Jaxpr, mode_for: Callable[..., Mode], is_exported: bool = False) -> Graph:
    """`mode_for` says how an operation on values of those types gets onto the devices."""
    graph = Layout(Borders(flatten.flatten(jaxpr, is_exported)).run(), mode_for).run()
    for stage in _STAGES:
        graph = stage(graph).run()
    graph = Frames(graph, mode_for).run()
    return as_calls(fuse.fuse(graph, Cells(graph, mode_for)), is_exported)
