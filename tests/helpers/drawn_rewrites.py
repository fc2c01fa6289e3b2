"""Chooses rewrites by lot, since the cost model leaves small layers alone."""

import contextlib
import math
from unittest import mock

import jax
import numpy as np

from jax_cudnn_conv._conv import rewrites
from jax_cudnn_conv._conv.plan import trim
from jax_cudnn_conv._conv.rewrites import groups
from jax_cudnn_conv._conv.rewrites.choice import Search
from jax_cudnn_conv._conv.rewrites.outline import outline_of
from jax_cudnn_conv._conv.rewrites.stack import Stack, can_stack, one_member

from .support import drop_in


def problem_of(case, dtype):
    """As the rewrites get it."""
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape in (case.x, case.w))
    equations = jax.make_jaxpr(drop_in(case))(*shapes).eqns
    (problem,) = (e.params["problem"] for e in equations if "problem" in e.params)
    return trim(problem)[0]


def candidates(pass_, problem, dtype):
    """Every safe rewrite but stacks."""
    search = Search(pass_, problem, dtype, True)
    every = list(groups.candidates(problem))
    for survey in search.surveys():
        count = math.prod(survey.shape[1:])
        for index in range(count):
            padded = (survey[index + i * count] for i in range(survey.shape[0]))
            every += {rewrite.inner: rewrite for rewrite in padded}.values()
    return [r for r in every if problem.members == 1 or search.is_safe(outline_of(r))]


@contextlib.contextmanager
def drawn_rewrites(suits, seed=0, stack=False):
    """Draws each pass's rewrite from those that suit, and yields the list that names them."""
    chosen = []

    def draw(pass_, problem, dtype):
        options = [r for r in candidates(pass_, problem, dtype) if suits(r)]
        options = [r for r in options if r.inner.elements("w") < 3e5]
        if not options:
            return rewrites.Rewrite(problem)
        return options[np.random.default_rng(seed).integers(len(options))]

    def choose(pass_, problem, dtype, may_widen):
        if stack and problem.members > 1:
            rewrite = Stack(problem, draw(pass_, one_member(problem), dtype))
            assert can_stack(rewrite.inner, dtype)
        else:
            rewrite = draw(pass_, problem, dtype)
        chosen.append(str(rewrite))
        return rewrite, "it was drawn"

    with mock.patch.object(rewrites, "choose_rewrite", choose):
        yield chosen
