"""Seeded random trials against lax. DIFFERENTIAL_CASES sets their number."""

import contextlib
import re
import sys

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..helpers.cuda_on_cpu import cuda_lowering_on_the_cpu
from ..helpers.differential import Trial, assert_agrees_with_lax, draw_arguments, draw_trial
from ..helpers.drawn_rewrites import drawn_rewrites
from ..helpers.reference import Conv
from ..helpers.support import on_cpu, on_gpu
from ..helpers.sweeps import seeds


def check(trial, rng, capfd):
    print(trial)
    arguments = draw_arguments(rng, trial)
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(jax.enable_x64(trial.dtype == "float64"))
        enter(jax.default_matmul_precision("highest" if trial.dtype == "float32" else None))
        enter(jcc.options(autotune=trial.autotune, fallback="error"))
        if trial.rewrite is not None:
            enter(drawn_rewrites(lambda _: True, trial.rewrite))
        if not on_gpu():
            enter(cuda_lowering_on_the_cpu())
        results = jax.device_get(jax.jit(trial.ours())(*arguments))
        assert "lax" not in [entry.pass_ for entry in jcc.explain(trial.ours(), *arguments)]
    assert_agrees_with_lax(rng, trial, arguments, results)
    # The tuner hides a wrong engine. One of ours is a fault, and one of cuDNN's is worth a ban.
    dropped = re.findall("dropped the engine .*", capfd.readouterr().err)
    assert not [line for line in dropped if "/kernel" in line]
    with capfd.disabled():
        sys.stderr.writelines(f"\n{line}\n" for line in dropped)


# Each found a fault once.
KEPT = {
    "XLA's CPU convolution reads past a cropped axis": Trial(
        Conv((2, 94, 16), (7, 16, 48), padding=((8, 4),))
    ),
    "and in the forward pass": Trial(Conv((2, 100, 48), (7, 48, 16), padding=((-2, 2),))),
    "and crashes if more is cropped than there is": Trial(
        Conv((3, 3, 11, 1), (1, 4, 1, 24), (5, 1), ((3, -2), (0, -2)), (2, 1))
    ),
    "one of cuDNN's fused engines loses an infinity": Trial(
        Conv((40, 24, 16), (2, 16, 16), None, ((2, 3),), (3,)), "float16", entry="function",
        terms=2, autotune=True,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", KEPT)
def test_a_kept_trial(name, rng, capfd):
    trial = KEPT[name]
    check(trial, rng, capfd)
    arguments = draw_arguments(rng, trial)
    with on_cpu():  # With the CPU's own lowering.
        assert_agrees_with_lax(rng, trial, arguments, jax.jit(trial.ours())(*arguments))


@pytest.mark.parametrize("seed", seeds(100 if on_gpu() else 8, 2000, "DIFFERENTIAL_CASES"))
def test_a_random_trial(seed, capfd):
    rng = np.random.default_rng([6, seed])
    check(draw_trial(rng), rng, capfd)
