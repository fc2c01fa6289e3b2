"""The records of what is no convolution: pooling, padding and reductions, and where each runs."""

from ..._passes.graph import Node
from ..._passes.notes import Finding
from ..._passes.sums import is_sum, position_moments
from ..._region.primitive import FUSED, Fused
from ..._region.region import Region
from ..._region.select import separate_call, sum_obstacle
from ..._sharding.mode import Mode
from .describing import plans_of
from .records import BY_XLA, Neighbour
from .sites import Site

# Sums of squares are the statistics of a norm. Its gradient and that of a bias take other sums.
MOMENTS, SUMS = "moments", "sums"


_CELL_WORDS = {
    "window_max": "max pooling", "spread": "max pooling's gradient", "window_sum": "sum pooling",
    "channel_sum": "sums over channels", "channel_max": "maxima over channels",
    "repeat": "upsampling", "pad": "padding", "folded": "padding's gradient",
}  # fmt: skip


def _has_squares(region: Region) -> bool:
    terms = (region.code[total.value] for total in region.sums)
    is_square = any(term.name == "mul" and len({*term.arguments}) == 1 for term in terms)
    return is_square or any(total.takes_moments for total in region.sums)


def _place(fused: Fused, region: Region) -> str:
    if fused.call:
        if not plans_of(fused)[1] or fused.devices.mode is Mode.AUTOMATIC:
            return f"in the call of the {fused.call.pass_}"
        region = region.without_pass()
    call = separate_call(region, fused.shape, fused.options)
    if isinstance(call, str):
        return BY_XLA + call
    return f"in a kernel of {'its' if region.goes_by_cells else 'their'} own"


def _finding(node: Node) -> Finding | None:
    if node.op is FUSED and (region := (fused := node.params["fused"]).region):
        kinds = [*dict.fromkeys(filter(None, (_CELL_WORDS.get(step.name) for step in region.code)))]
        kinds += [MOMENTS if _has_squares(region) else SUMS] if region.sums else []
        shapes = f"{region.dtype} {fused.shape}"
        return Finding(", ".join(kinds), shapes, True, _place(fused, region)) if kinds else None
    if is_sum(node):
        (x, *others), params = node.inputs, node.params
        obstacle = sum_obstacle(x.shape, x.dtype, params["by_example"], params["options"])
        kind = MOMENTS if node.op is position_moments or others == [x] else SUMS
        how = BY_XLA + obstacle if obstacle else "inside a fusion of XLA's"
        return Finding(kind, f"{x.dtype} {x.shape}", True, how)
    return node.note if isinstance(node.note, Finding) else None


def describe_neighbour(site: Site) -> Neighbour | None:
    found = _finding(site.node)
    return Neighbour(*found, site.name, site.source, site.bytes) if found else None
