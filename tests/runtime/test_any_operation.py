"""The runtime on an operation that is no convolution: tests/native/example.cc."""

import jax
import numpy as np
import pytest

from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._runtime import custom_call
from jax_cudnn_conv._runtime.options import Options

from ..helpers.processes import in_a_new_process
from ..helpers.support import assert_close, load_nvrtc, normal, on_hopper

SHAPE = (37, 52)


def attributes(engine="auto"):
    return {"shape": SHAPE} | custom_call.policy(Options(), engine, 0)


def test_a_recipe_can_need_one_architecture_and_a_tensor_map():
    load_nvrtc()
    mapped, _ = hooks.example_recipes(attributes())
    first, second = mapped["launches"]
    assert [kind for kind, _ in first["arguments"]] == ["map", "address", "number"]
    for target, has_it in ("90a", True), ("90", False):
        image = hooks.compile(mapped["main"], mapped["files"], target)
        assert second["function"].encode() in image
        assert (first["function"].encode() in image) == has_it


def run_each_engine():
    jax.ffi.register_ffi_target("example", hooks.example_handler(), platform="CUDA")
    x = normal(np.random.default_rng(0), SHAPE)

    def run(engine):
        encoded = {name: custom_call.encode(v) for name, v in attributes(engine).items()}
        call = jax.ffi.ffi_call("example", (x, x[:, 0], np.zeros(0, "uint8")))
        assert_close(call(x, **encoded)[:2], (x, np.float64(x).sum(1)))
        return hooks.example_plan_report(0, attributes(engine))

    report = run("auto")
    names = sorted(name for name, *_ in report["trials"])
    assert [run(name)["engine"] for name in names] == names
    return names, report["stored"], hooks.counters()["compilations"]


@pytest.mark.gpu
def test_it_is_checked_timed_run_and_stored(tmp_path):
    expected = [*(["example/kernel_mapped"] if on_hopper() else []), "example/kernel_plain"]
    first, second = (
        in_a_new_process(run_each_engine, JAX_CUDNN_CONV_CACHE_DIR=tmp_path) for _ in "12"
    )
    assert not first.warnings
    assert first.result[:2] == [expected, False]
    assert second.result == [expected, True, 0]
