"""`python -m jax_cudnn_conv check`."""

import re

import jax
import jax.numpy as jnp
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._cli import check
from jax_cudnn_conv._cli.check import trial
from jax_cudnn_conv._cli.check.drawn_layer import KINDS
from jax_cudnn_conv._cli.check.drawn_norm import draw_norm

from ..helpers.support import on_gpu


@pytest.fixture
def small(monkeypatch):
    """Lets it run on any device."""
    monkeypatch.setattr(check, "print_machine", lambda _: True)
    monkeypatch.setattr(trial, "_MOST_ELEMENTS", 1 << 14)
    monkeypatch.setattr(trial, "_MOST_FLOPS", 1e6)


@pytest.mark.skipif(on_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_does_not_pass(command):
    status, out, _ = command("check")
    assert (status, "nothing to check" in out, "PASSED" in out) == (1, True, False)


@pytest.mark.gpu
def test_it_passes_on_a_gpu_and_names_the_engines(command):
    status, out, _ = command("check --cases 4")
    assert (status, "PASSED: 4 of 4" in out) == (0, True), out
    assert re.search(r"^our \w+ kernels +[1-9]", out, re.M)


@pytest.mark.usefixtures("small")
def test_it_passes_through_the_cuda_lowering(command, calls):
    status, out, _ = command("check --seed 2 --cases 2")
    assert (status, "PASSED: 2 of 2" in out, "check --seed 2 --cases 2" in out) == (0, True, True)
    assert any("pass" in call for call in calls)
    assert any("moments" in call.get("region", "") for call in calls)


def one_wrong_element(y):
    return y.ravel().at[y.size // 2].add(1).reshape(y.shape)


def wrong_gradient(y):
    return 1.3 * y - jax.lax.stop_gradient(0.3 * y)


def raises(y):
    raise RuntimeError("no engine can run it")


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (one_wrong_element, "the result is off by"),
        (wrong_gradient, "the gradient of argument"),
        (lambda y: y * jnp.nan, "off by inf"),
        (raises, "no engine can run it"),
    ],
)
def test_a_fault_fails_with_its_seed(command, monkeypatch, fault, message):
    monkeypatch.setattr(trial, "accelerate", lambda case: lambda *xs: fault(case(*xs)))
    status, out, _ = command("check --seed 2 --cases 1")
    assert (status, "FAILED: seed 2, " in out, message in out) == (1, True, True), out


@pytest.mark.usefixtures("small")
def test_ctrl_c_keeps_what_it_has_found(command, monkeypatch):
    def run_case(case, seed):
        if seed == 2:
            raise KeyboardInterrupt
        return trial.Outcome(0.5, "", ())

    monkeypatch.setattr(check, "run_case", run_case)
    status, out, _ = command("check")
    assert (status, "STOPPED: 2 of 2" in out) == (1, True)


@pytest.mark.parametrize("typed", ["0.5", "0,5", ".5", "' 0.50 Min'", "0.5minutes"])
def test_minutes_as_people_type_them(command, monkeypatch, typed):
    monkeypatch.setattr(check, "run", lambda seed, minutes, cases: minutes)
    assert command(f"check --minutes {typed}")[0] == 0.5


def test_its_first_cases_are_of_every_kind():
    assert {trial.draw_case(seed).kind for seed in range(30)} == {*KINDS, "norm"}


@pytest.mark.parametrize("seed", range(8))
def test_its_norms_are_taken_in(seed):
    case = draw_norm(seed)
    types = [jax.ShapeDtypeStruct(shape, case.dtype) for shape in case.shapes]
    assert [norm.taken for norm in jcc.explain(jcc.accelerate(case), *types).neighbours] == [True]
