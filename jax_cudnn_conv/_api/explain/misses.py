"""What was not accelerated, how much that may cost, and what the user can do about it."""

import collections
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ..page import Paragraph, shortened
from .records import Convolution, Neighbour

_FLOPS, _BYTES = 4e8, 4e6  # Roughly, in a microsecond. They only rank.
_LEAST_SHARE = 0.01  # Of the convolutions' time. Less is not worth a user's while.
_LABEL_COLUMNS = 40
# These two are told however small they are.
_IN_XLA, _REFUSED = "XLA runs the convolution", "it cannot be compiled for CUDA"
# For the first pattern that the reason has.
_ADVICE = {
    r"calls lax directly": "Call install() first, or wrap the function in accelerate.",
    r"disabled\(\)": "Nothing, if that is meant.",
    r"\boptions?\b|workspace_limit": "Go back to that option's default.",
    r"NVRTC": "Install this package with its cuda13 or cuda12 extra, which brings NVRTC.",
    r"precision": 'Ask for precision="highest" only in the layers that need it.',
    r"float64|has no \w+ convolution|take no \w+": "Use float32 or bfloat16 there, if you can.",
    r"symbolic": "Give that size a fixed value.",
    r"Shardy": "Switch Shardy on, as JAX does by default.",
    r"mesh axes|sharded|devices' sums": "Shard the batch alone, by explicit axes or shard_map.",
    r"such channels|no multiple|rearranges": "Make the channel counts multiples of 8.",
    r"such groups": "Give each group one channel, or a multiple of 8.",
    r"metadata, a device": "Take the layer out of set_xla_metadata or compute_on.",
    r"upsampling": "Upsample by whole factors, just before a plain layer of stride 1.",
    r"H100|compute capability": "Nothing, on this GPU.",
    r"faster|fewer transposes|promises|take longer": "Nothing: we expect no gain there.",
    r"must be at most": "Keep within that limit.",
    r"": "Nothing on your side. Please report it if its time matters to you.",
}


class Miss(NamedTuple):
    layers: tuple[str, ...]  # The largest first.
    what: str
    advice: str

    def paragraphs(self) -> list[Paragraph]:
        first, *others = self.layers
        label = shortened(first, _LABEL_COLUMNS) + (f" and {len(others)} more" if others else "")
        return [
            Paragraph(f"{label}: {self.what}.", indent=2, most_lines=2),
            Paragraph(f"To do: {self.advice}", indent=4, most_lines=1),
        ]


def _microseconds(entry: Convolution) -> float:
    """A rough time by one measure for all, as what XLA runs has no time of its own."""
    return entry.repeats * max(entry.flops / _FLOPS, entry.bytes / _BYTES)


def _of_pass(entry: Convolution) -> Iterator[tuple[str, float]]:
    plan, trip = entry.on_cuda, entry.repeats * entry.bytes / _BYTES
    if plan.route == "error":
        yield f"{_REFUSED}: {plan.reason}", _microseconds(entry)
    elif plan.route == "xla":
        yield f"{_IN_XLA}, as {plan.reason}", _microseconds(entry)
    else:
        if plan.kernel_reason:
            yield f"cuDNN runs the convolution, as {plan.kernel_reason}", _microseconds(entry)
        for reason in (*entry.not_joined, *filter(None, [plan.fusion_reason])):
            yield f"the work beside it is not fused: {reason}", trip


def find_misses(passes: Sequence[Convolution], neighbours: Iterable[Neighbour]) -> list[Miss]:
    """Returns the largest miss first. Layers that are missed for one reason count together."""
    costs = collections.defaultdict[str, dict[str, float]](dict)  # By reason and layer.
    losses = [(entry.label, *loss) for entry in passes for loss in _of_pass(entry)]
    losses += [
        (found.label, f"XLA runs the {found.kind}, as {found.reason}", found.bytes / _BYTES)
        for found in neighbours
        if found.reason
    ]
    for label, what, cost in losses:
        costs[what][label] = costs[what].get(label, 0) + cost
    totals = {what: sum(layers.values()) for what, layers in costs.items()}
    least = _LEAST_SHARE * sum(map(_microseconds, passes))
    return [
        Miss(
            tuple(sorted(costs[what], key=costs[what].__getitem__, reverse=True)),
            what,
            next(advice for pattern, advice in _ADVICE.items() if re.search(pattern, what)),
        )
        for what in sorted(totals, key=totals.__getitem__, reverse=True)
        if totals[what] >= least or what.startswith((_IN_XLA, _REFUSED))
    ]
