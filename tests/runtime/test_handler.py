"""Tuning, caching, graph capture and failure, on the GPU."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.attributes import TARGET
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._runtime.custom_call import encode

from ..helpers.handler_model import attributes_of
from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    check_passes,
    drop_in,
    normal,
    run,
    tensors,
    three_passes,
)

pytestmark = pytest.mark.gpu

CASE = Conv((4, 14, 18, 32), (3, 3, 32, 64), (2, 1), ((0, 1), (1, 1)))
conv = drop_in(CASE)


def test_the_fastest_timed_engine_runs_and_is_tuned_once(rng):
    data = tensors(rng, CASE, "bfloat16")
    report = jcc.explain(three_passes(conv), *data)
    assert len(report) == 3
    for entry in report:
        assert len(entry.candidates) > 1
        assert entry.engine == entry.candidates[0].engine
        assert all(
            c.microseconds > 0 and c.workspace_bytes <= entry.workspace_bytes
            for c in entry.candidates
        )
        assert f"{entry.candidates[-1].microseconds:.1f} us" in str(entry)
    run(three_passes(conv), *data)
    again = jcc.explain(three_passes(conv), *data)
    assert [entry.candidates for entry in again] == [entry.candidates for entry in report]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_candidates_can_be_named_and_are_right(rng, dtype):
    x, w, dy = data = tensors(rng, CASE, dtype)
    passes = three_passes(drop_in(CASE, precision="highest"))
    expected = CASE.passes(x, w, dy)
    for index in range(3):

        def one_pass(*data, index=index):
            return passes(*data)[index]

        (entry,) = jcc.explain(one_pass, *data)
        # One configuration of each of cuDNN's engines.
        for candidate in {c.engine.split("_")[0]: c for c in entry.candidates}.values():
            with jcc.options(engine=candidate.engine):
                assert_close(run(one_pass, *data), expected[index])
                assert jcc.explain(one_pass, *data)[0].engine == candidate.engine


def test_an_engine_that_is_wrong_never_runs(rng):
    """cuDNN 9.19 offers this engine for uneven padding, and computes something else."""
    if _native.cudnn_version() // 100 != 919:
        pytest.skip("needs cuDNN 9.19")
    data = tensors(rng, CASE)

    def wgrad(*data):
        return three_passes(drop_in(CASE, precision="highest"))(*data)[2]

    assert "wgrad/eng1: known to be wrong here" in jcc.explain(wgrad, *data)[0].refusals
    with jcc.options(engine="wgrad/eng1"), pytest.raises(Exception, match="gave a wrong result"):
        jax.jit(wgrad)(*data).block_until_ready()


def test_without_autotuning_nothing_is_timed(rng):
    with jcc.options(autotune=False):
        check_passes(rng, CASE, "float16")
        (entry,) = jcc.explain(conv, *tensors(rng, CASE, "float16")[:2])
    assert entry.engine
    assert not entry.candidates


def test_no_workspace_at_all(rng):
    with jcc.options(workspace_limit=0):
        check_passes(rng, CASE, "float16")


def test_a_slow_kernel_of_ours_runs_where_no_other_engine_can(rng):
    """cuDNN would need a transposed copy of the kernel, and there is no workspace for that."""
    case = Conv((16, 32, 34, 64), (3, 3, 64, 64))
    x, w, y = tensors(rng, case)
    attributes = attributes_of(case, "fprop", "float32", exact=1, outputs_last=1, workspace_bytes=0)
    encoded = {name: encode(value) for name, value in attributes.items()}
    result, _ = jax.ffi.ffi_call(TARGET, (y, np.zeros(0, "uint8")))(x, w, **encoded)
    assert_close(result, case.forward(x, w))
    assert _native.plan_report(TARGET, 0, attributes)["engine"] == "fprop/fallback"


def test_a_failure_names_the_problem_and_leaves_the_process_usable(rng):
    x, w, _ = tensors(rng, CASE, "float16")
    message = r"fprop of float16 x\(4, 14, 18, 32\).*no engine can run it.*fprop/eng9999"
    with jcc.options(engine="fprop/eng9999"), pytest.raises(Exception, match=message):
        conv(x, w).block_until_ready()
    assert_close(run(conv, x, w), CASE.forward(x, w))


def test_a_chain_replays_as_a_cuda_graph(rng):
    case = Conv((2, 6, 10, 16), (3, 3, 16, 16), padding=((1, 1), (1, 1)))
    x, kernels = normal(rng, case.x), [normal(rng, case.w) / 12 for _ in range(40)]

    @jax.jit
    def chain(x, kernels):
        for w in kernels:
            x = jcc.cudnn_conv2d(x, w, precision="highest")
        return x

    def launches_after(calls, inputs=jax.device_put((x, kernels))):  # noqa: B008
        for _ in range(calls):
            chain(*inputs).block_until_ready()
        return jcc.explain(chain, *inputs)[0].launches

    # XLA calls the handler again only to capture it for buffers at new addresses.
    warm = launches_after(5)
    assert warm >= 40
    assert launches_after(50) - warm < 5 * 40

    x = expected = normal(rng, case.x)
    for w in kernels:
        expected = case.forward(expected, w)
    assert_close(chain(x, kernels), expected)


def test_threads_tune_and_run_at_once(rng):
    case = Conv((3, 10, 13, 24), (3, 3, 24, 40))
    inputs = [tensors(rng, case, "float16") for _ in range(8)]
    passes = jax.jit(three_passes(drop_in(case)))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda data: [passes(*data) for _ in range(20)][-1], inputs))
    for data, result in zip(inputs, results, strict=True):
        assert_close(result, case.passes(*data))


@jcc.options(engine="cudnn")
def test_a_thread_keeps_launching_while_another_tunes(rng):
    """cuDNN runs these groups on streams of its handle, which a capture would take over."""
    case = Conv((2, 9, 9, 36), (3, 3, 3, 60), groups=12)
    data, done = tensors(rng, case), threading.Event()
    layer = jax.jit(drop_in(case, precision="highest")).lower(*data[:2]).compile()
    layer(*data[:2]).block_until_ready()

    def launch():
        results = []
        while not done.is_set():
            results.append(np.asarray(layer(*data[:2])))
        return np.stack(results)

    with ThreadPoolExecutor(1) as pool:
        results = pool.submit(launch)
        try:
            for size in range(10, 14):
                check_passes(rng, Conv((2, size, 9, 36), case.w, groups=12))
        finally:
            done.set()
    expected = np.broadcast_to(case.forward(*data[:2]), results.result().shape)
    assert_close(results.result(), expected)


def interrupt_tuning():
    """Returns how many of the layers had been tuned, and then runs them all."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    rng = np.random.default_rng(0)
    cases = [Conv((2, 9, 8 + k, 24), (3, 3, 24, 40)) for k in range(24)]
    data = [tensors(rng, case, "float16")[:2] for case in cases]
    model = jax.jit(lambda data: [drop_in(c)(*d) for c, d in zip(cases, data, strict=True)])
    compiled = model.lower(data).compile()

    def press():
        while hooks.counters()["trials"] == 0 or hooks.counters()["plans"] < 2:
            time.sleep(0.001)
        time.sleep(0.005)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=press).start()
    with pytest.raises(KeyboardInterrupt):
        jax.block_until_ready(compiled(data))
    tuned = hooks.counters()["plans"]
    assert_close(compiled(data), [c.forward(*d) for c, d in zip(cases, data, strict=True)])
    return tuned


def test_ctrl_c_ends_the_tuning_and_the_program_runs_later():
    assert 2 <= in_a_new_process(interrupt_tuning).result < 12


def test_shard_map_on_the_gpu(rng):
    mesh = jax.make_mesh((1,), ("data",), devices=jax.devices()[:1])
    batch, whole = jax.P("data"), jax.P()
    mapped = jax.shard_map(
        three_passes(conv), in_specs=(batch, whole, batch), out_specs=(batch, batch, whole)
    )
    data = tensors(rng, CASE, "float16")
    with jax.set_mesh(mesh):
        placed = [jax.device_put(a, s) for a, s in zip(data, (batch, whole, batch), strict=True)]
        assert_close(run(mapped, *placed), CASE.passes(*data))


def test_a_program_from_the_compilation_cache_runs(tmp_path):
    script = """
import jax, numpy as np
from jax_cudnn_conv import cudnn_conv1d
jax.monitoring.register_event_listener(lambda event, **_: print(event))
print(np.asarray(jax.jit(cudnn_conv1d)(np.ones((1, 5, 8), "f"), np.ones((3, 8, 8), "f")))[0, 1, 0])
"""
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for _ in range(2):
        output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
        assert output.split()[-1] == "24.0"
    assert "cache_hits" in output


def test_complex_numbers_run_through_xla_and_explain_says_so():
    x, w = jnp.full((1, 4, 5, 2), 1j), jnp.full((3, 3, 2, 2), 2j)
    assert jcc.cudnn_conv2d(x, w)[0, 1, 1, 0] == -36
    assert "no complex64 convolution" in jcc.explain(jcc.cudnn_conv2d, x, w)[0].reason
