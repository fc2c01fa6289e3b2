"""Rewrites: the same products in another shape. None of them multiplies data by a zero."""

from .padding import PaddedChannels
from .parts import Parts, in_parts
from .patches import Patches, has_patches
from .rewrite import Rewrite, move_axis
from .space_to_depth import SpaceToDepth, has_whole_strides
from .stack import Stack, can_stack, one_member

__all__ = [
    "PaddedChannels", "Parts", "Patches", "Rewrite", "SpaceToDepth", "Stack", "can_stack",
    "has_patches", "has_whole_strides", "in_parts", "move_axis", "one_member",
]  # fmt: skip
