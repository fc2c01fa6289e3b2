"""The background compiler: its head start on a program that is still being built, and `fork`."""

import os
import signal
import sys
import time
from unittest import mock

import jax
import numpy as np
import pytest

from jax_cudnn_conv import _native
from jax_cudnn_conv._native import hooks

from ..helpers.handler_model import attributes_of
from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, load_nvrtc, tensors


def depthwise(size, **changes):
    case = Conv((8, size, 56, 96), (7, 7, 1, 96), groups=96)
    return attributes_of(case, "fprop", "bfloat16", outputs_last=1, **changes)


def compilations(at_least=0):
    """How many have begun."""
    deadline = time.monotonic() + 120
    while (count := hooks.counters()["compilations"]) < at_least and time.monotonic() < deadline:
        time.sleep(0.01)
    return count


def start_early_and_then_ask():
    load_nvrtc()
    request = depthwise(56, autotune=0)
    for _ in range(2):
        hooks.start_compiling(request)
    return compilations(at_least=1), hooks.await_kernels(request), compilations()


def test_an_early_kernel_compiles_unasked_and_only_once():
    assert in_a_new_process(start_early_and_then_ask).result == [1, 1, 1]


def ask_for_the_last_of_many(count):
    load_nvrtc()
    requests = [depthwise(20 + k, autotune=0) for k in range(count)]
    for request in requests:
        hooks.start_compiling(request)
    return hooks.await_kernels(requests[-1]), compilations(), hooks.await_kernels(requests[40])


def test_a_kernel_that_is_needed_passes_the_early_ones_and_a_dropped_one_starts_again():
    """256 early requests are kept."""
    last, begun, dropped = in_a_new_process(ask_for_the_last_of_many, 320).result
    assert (last, dropped) == (1, 1)
    assert begun < 250


def look_ahead_and_then_ask(count):
    load_nvrtc()
    cases = [Conv((1, 20 + k, 32), (3, 1, 32), groups=32) for k in range(count)]
    requests = [attributes_of(c, "fprop", "bfloat16", outputs_last=1, autotune=0) for c in cases]
    for request in requests:
        hooks.look_ahead(request)
    return sum(map(hooks.await_kernels, requests)), compilations()


def test_programs_that_are_tuned_in_turns_compile_each_kernel_once():
    """Each of two threads looks 16 requests ahead, which is more than are kept after tuning."""
    assert in_a_new_process(look_ahead_and_then_ask, 32).result == [32, 32]


def lower_and_then_run(starts_early):
    case = Conv((2, 20, 20, 32), (3, 3, 1, 32), groups=32)
    x, w, _ = tensors(np.random.default_rng(0), case, "float16")
    with mock.patch.object(
        _native, "anticipate", _native.anticipate if starts_early else mock.Mock()
    ):
        lowered = jax.jit(drop_in(case)).lower(x, w)
    early = compilations(at_least=starts_early)
    assert_close(lowered.compile()(x, w), case.forward(x, w))
    return early, compilations()


@pytest.mark.gpu
def test_lowering_starts_the_very_kernels_that_the_tuner_needs():
    early, in_all = in_a_new_process(lower_and_then_run, True).result
    assert early > 0
    assert in_a_new_process(lower_and_then_run, False).result == [0, in_all]


def fork_while_compiling():
    load_nvrtc()
    hooks.start_compiling(depthwise(56))
    statuses = []
    for _ in range(4):
        time.sleep(0.15)
        if (child := os.fork()) == 0:
            signal.alarm(20)
            sys.exit(7)
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    return statuses


def test_a_forked_child_can_exit_while_kernels_compile():
    assert in_a_new_process(fork_while_compiling).result == [7] * 4
