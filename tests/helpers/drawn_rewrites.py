"""Chooses rewrites by lot, since the cost model leaves small layers alone."""

import contextlib
from unittest import mock

import jax
import numpy as np

import jax_cudnn_conv as jcc
from jax_cudnn_conv._conv import choice
from jax_cudnn_conv._conv.plan import trim
from jax_cudnn_conv._conv.rewrites import Rewrite, Stack, can_stack, one_member

from .support import drop_in, passes_in


def problem_of(case, dtype):
    """The problem as the rewrites get it."""
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w))
    with jcc.options(fallback="error"):
        ((_, problem),) = passes_in(drop_in(case), *shapes)
    return trim(problem)[0]


@contextlib.contextmanager
def drawn_rewrites(suits, seed=0, stack=False):
    """Draws each pass's rewrite from those that suit, and yields the list that names them."""
    chosen = []

    def draw(pass_, problem, dtype):
        options = [
            r
            for r in choice.candidates(problem, dtype)
            if suits(r) and not choice.cudnn_mixes_members(pass_, r.inner, dtype)
        ]
        if not options:
            return Rewrite(problem)
        return options[np.random.default_rng(seed).integers(len(options))]

    def choose(pass_, problem, dtype, engines):
        if stack and problem.members > 1:
            rewrite = Stack(problem, draw(pass_, one_member(problem), dtype))
            assert can_stack(rewrite.inner, dtype)
        else:
            rewrite = draw(pass_, problem, dtype)
        chosen.append(str(rewrite))
        return rewrite, "it was drawn"

    with mock.patch.object(choice, "choose_rewrite", choose):
        yield chosen
