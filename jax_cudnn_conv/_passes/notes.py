"""What the stages note on a node, for `explain`."""

from typing import NamedTuple

from .._conv.plan import OtherPlan

OWN_CONTEXT = "it has metadata, a device or a memory space of its own"


class Joined(NamedTuple):
    """The note on a pass."""

    taken_in: tuple[str, ...] = ()  # What has become part of its call.
    not_joined: tuple[str, ...] = ()  # Why something beside it has not.
    epilogue: str = ""  # Its region, in words.


class Left(NamedTuple):
    """The note on a marked convolution that stays as it was written."""

    plan: OtherPlan


class Finding(NamedTuple):
    """The note on something that is no part of a convolution."""

    kind: str
    shapes: str
    taken: bool
    how: str  # What runs in its place, or why nothing does.
