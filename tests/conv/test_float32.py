"""float32 is never coarser than under XLA, which keeps thin layers off the tensor cores."""

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, handler_calls, run, tensors, three_passes

THIN = {
    "1-D": Conv((8, 40000, 6), (3, 6, 7)),
    "2-D": Conv((8, 180, 200, 3), (3, 3, 3, 3)),
    "3-D stem": Conv((2, 24, 24, 40, 3), (3, 3, 3, 3, 32)),
    "3-D, transposed": Conv((2, 12, 12, 20, 2), (3, 3, 3, 2, 32), spread=(2, 2, 2)),
    "groups": Conv((8, 60, 60, 32), (3, 3, 4, 32), groups=8),
}
WIDE = Conv((8, 32, 32, 64), (3, 3, 64, 64))


def forbids_tf32(function, *shapes, dtype="float32"):
    with jcc.options(fallback="error"):
        calls = handler_calls(function, *(jax.ShapeDtypeStruct(shape, dtype) for shape in shapes))
    return ["exact = 1" in call for call in calls]


@pytest.mark.parametrize("name", THIN)
def test_a_thin_layer_forbids_tf32_in_every_pass(name):
    case = THIN[name]
    assert forbids_tf32(three_passes(drop_in(case)), case.x, case.w, case.y) == [True] * 3


@pytest.mark.parametrize(
    "case", [WIDE, Conv((8, 64, 64, 3), (3, 3, 3, 8)), Conv((2, 9, 9, 9, 4), (3, 3, 3, 4, 8))]
)
def test_other_layers_allow_it(case):
    assert forbids_tf32(three_passes(drop_in(case)), case.x, case.w, case.y) == [False] * 3


def test_it_stays_forbidden_with_an_epilogue_and_when_vmap_makes_more_channels():
    case = THIN["2-D"]
    assert forbids_tf32(lambda x, w: jcc.cudnn_conv2d(x, w, activation="relu"), case.x, case.w) == [
        True
    ]
    assert forbids_tf32(jax.vmap(jcc.cudnn_conv2d, (None, 0)), case.x, (16, *case.w)) == [True]


def test_nvidias_switch_forbids_it_everywhere(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert forbids_tf32(three_passes(drop_in(WIDE)), WIDE.x, WIDE.w, WIDE.y) == [True] * 3


@pytest.mark.gpu
@pytest.mark.parametrize("name", THIN)
def test_a_thin_layer_has_float32s_accuracy(rng, name):
    case = THIN[name]
    data = tensors(rng, case)
    assert_close(run(three_passes(drop_in(case)), *data), case.passes(*data), "float32")


def check_a_wide_layer():
    data = tensors(np.random.default_rng(0), WIDE)
    passes = three_passes(drop_in(WIDE))
    for results in run(passes, *data), jax.jit(passes)(*data):
        assert_close(results, WIDE.passes(*data), "float32")


@pytest.mark.gpu
def test_under_nvidias_switch_a_wide_layer_has_it_too():
    assert not in_a_new_process(check_a_wide_layer, NVIDIA_TF32_OVERRIDE="0").warnings
