"""What the stages note on a node, for `explain`."""

from typing import NamedTuple

from .._conv.plan import OtherPlan


class Joined(NamedTuple):
    """Of a pass."""

    taken_in: tuple[str, ...] = ()  # What has become part of its call.
    not_joined: tuple[str, ...] = ()  # Why something beside it has not.
    epilogue: str = ""  # Its region, in words.


class Left(NamedTuple):
    """Of a marked convolution that stays as it was written."""

    plan: OtherPlan


class Finding(NamedTuple):
    """Of something that is no part of a convolution."""

    kind: str
    shapes: str
    taken: bool
    how: str  # What runs in its place, or why nothing does.
