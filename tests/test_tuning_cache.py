"""Engine choices and compiled kernels on disk. The files' handling needs no GPU."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native

from .handler_model import attributes_of, epilogue_of
from .processes import in_a_new_process
from .reference import Conv
from .support import assert_close, drop_in, lower_for_cuda, tensors, three_passes

RELEASED = Path(__file__).parent / "released"
CASE = Conv((2, 9, 16), (3, 16, 16), (2,), ((0, 1),))
CALL = attributes_of(CASE, "fprop", "float16", **epilogue_of("leaky_relu", False))
CALL |= {"version": 4, "deterministic": 0}
PLAIN = CALL | {"bias": 0, "activation": "none", "slope": 0.0, "workspace_bytes": 512}
CODE = {"first": bytes(range(256)), "second": b"\n\n"}


def test_an_entry_in_the_released_format_opens():
    assert _native.read_cache_entry(str(RELEASED), "a key") == (
        "fprop/eng1",
        [("fprop/eng1", 2.5, 0), ("fprop/eng0", 4.0, 128)],
        ["fprop/eng2: too imprecise"],
        CODE,
    )


def test_the_key_holds_every_attribute_the_machine_and_our_version():
    changes = [
        {}, {"pass": "dgrad"}, {"dtype": "bfloat16"}, {"x": (2, 10, 16), "pad_high": [0]},
        {"w": (16, 3, 8)}, {"pad_low": [1], "pad_high": [0]}, {"strides": [3], "y": (2, 3, 16)},
        {"dilation": [2], "y": (2, 3, 16)}, {"exact": 1}, {"outputs_last": 1}, {"autotune": 0},
        {"deterministic": 1}, {"engine": "cudnn"}, {"workspace_bytes": 1}, {"residual": 1},
        {"activation": "elu"}, {"slope": 0.3750001},
    ]  # fmt: skip
    calls = [CALL | change for change in changes]
    calls += [PLAIN, PLAIN | {"members": 4}, PLAIN | {"members": 4, "lanes": 2}]
    keys = {_native.cache_key(call, gpu) for call in calls for gpu in ("one GPU", "another")}
    assert len(keys) == 2 * len(calls)
    assert all(f"jax_cudnn_conv {jcc.__version__}" in key for key in keys)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: b"", "not in this release's format"),
        (lambda data: data.replace(b"cache 1", b"cache 2"), "not in this release's format"),
        (lambda data: data[:-1], "damaged"),
        (lambda data: data.replace(b"eng1", b"eng2"), "damaged"),
        (lambda data: next(RELEASED.glob("*.plan")).read_bytes(), "another layer or machine"),
    ],
)
def test_a_spoilt_entry_is_refused_and_can_be_replaced(tmp_path, spoil, message):
    directory = str(tmp_path / "made" / "on demand")
    assert _native.read_cache_entry(directory, "key") is None
    _native.write_cache_entry(directory, "key", "fprop/eng1", CODE)
    (file,) = Path(directory).iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(RuntimeError, match=f"{file.name}.*{message}"):
        _native.read_cache_entry(directory, "key")
    _native.write_cache_entry(directory, "key", "fprop/eng1", CODE)
    assert _native.read_cache_entry(directory, "key") == ("fprop/eng1", [], [], CODE)


def write_and_read(directory, writer):
    for _ in range(150):
        _native.write_cache_entry(directory, "key", writer, {"code": writer.encode() * 200_000})
        engine, _, _, code = _native.read_cache_entry(directory, "key")
        assert code == {"code": engine.encode() * 200_000}


def test_processes_that_write_at_once_never_read_half_an_entry(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: in_a_new_process(write_and_read, tmp_path, name), "abc"))
    assert len(list(tmp_path.iterdir())) == 1


def default_directory():
    return _native.cache_dir(CALL)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"HOME": "/home/user"}, "/home/user/.cache/jax_cudnn_conv"),
        ({"XDG_CACHE_HOME": "/caches"}, "/caches/jax_cudnn_conv"),
        ({"JAX_CUDNN_CONV_CACHE_DIR": "/moved"}, "/moved"),
        ({"JAX_CUDNN_CONV_CACHE_DIR": ""}, ""),
    ],
)
def test_the_environment_moves_the_cache_or_turns_it_off(monkeypatch, environment, expected):
    for name in ("JAX_CUDNN_CONV_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert in_a_new_process(default_directory, **environment).result == expected


def test_the_option_reaches_the_handler_but_not_the_program(rng, calls, tmp_path):
    data, programs = tensors(rng, CASE)[:2], set()
    for directory in (tmp_path, None):
        with jcc.options(cache_dir=directory):
            jax.jit(drop_in(CASE)).lower(*data)
            assert _native.cache_dir(calls[-1]) == str(directory or "")
            programs.add(lower_for_cuda(drop_in(CASE), *data))
    assert len(programs) == 1


DEPTHWISE = Conv((2, 9, 12, 24), (3, 3, 1, 24), padding=((1, 1), (1, 1)), groups=24)
# Large enough for the tuner to try the plans that cuDNN compiles at run time.
WIDE = Conv((8, 64, 64, 64), (1, 1, 64, 64))


def run_a_model(engine="auto"):
    """Runs kernels of ours, of cuDNN's and of both. Tells what that took and which they were."""
    events, rng = [], np.random.default_rng(0)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    depthwise, (x, w, _) = tensors(rng, DEPTHWISE, "float16"), tensors(rng, WIDE, "float16")

    def model(depthwise, x, w):
        with jcc.options(engine=engine):
            y = jcc.cudnn_conv2d(x, w, w[0, 0, 0], activation="silu")
        return three_passes(drop_in(DEPTHWISE))(*depthwise), y

    passes, y = jax.device_get(jax.jit(model)(depthwise, x, w))
    z = WIDE.forward(x, w) + w[0, 0, 0]
    assert_close((passes, y), (DEPTHWISE.passes(*depthwise), z / (1 + np.exp(-z))))
    report = jcc.explain(model, depthwise, x, w)
    return _native.counters() | {
        "engines": [entry.engine for entry in report],
        "candidates": [[candidate.engine for candidate in entry.candidates] for entry in report],
        "stored": [entry.stored for entry in report],
        "xla_compilations": sum("cache_misses" in event for event in events),
    }


@pytest.mark.gpu
def test_a_second_process_times_and_compiles_nothing(tmp_path):
    def run(*arguments):
        outcome = in_a_new_process(
            run_a_model, *arguments, JAX_CUDNN_CONV_CACHE_DIR=tmp_path / "ours",
            JAX_COMPILATION_CACHE_DIR=tmp_path / "jax",
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0,
        )  # fmt: skip
        assert not outcome.warnings
        return outcome.result

    def check_second(first, *arguments):
        second = run(*arguments)
        assert first["trials"] > 0 < first["compilations"]
        assert first["xla_compilations"] > 0
        assert (second["trials"], second["compilations"], second["xla_compilations"]) == (0, 0, 0)
        assert all(second["stored"])
        assert (second["engines"], second["candidates"]) == (first["engines"], first["candidates"])

    check_second(first := run())
    # Whichever of cuDNN's fused plan and our separate epilogue lost is restored as well.
    winner = first["engines"][0]
    other = next(e for e in first["candidates"][0] if ("+fused" in e) != ("+fused" in winner))
    check_second(run(other), other)


def run_two_passes():
    case = Conv((2, 9, 40), (3, 40, 40))
    data, passes = tensors(np.random.default_rng(0), case, "float16"), three_passes(drop_in(case))
    assert_close(jax.jit(lambda *data: passes(*data)[:2])(*data), case.passes(*data)[:2])
    return _native.counters()["trials"]


@pytest.mark.gpu
def test_a_damaged_cache_costs_a_warning_and_a_retune(tmp_path):
    in_a_new_process(run_two_passes, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)
    files = list(tmp_path.iterdir())
    for file in files:
        os.truncate(file, 100)
    outcome = in_a_new_process(run_two_passes, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)
    (warning,) = outcome.warnings
    assert "it is damaged" in warning
    assert outcome.result > 0
    assert [file.stat().st_size > 100 for file in files] == [True, True]


@pytest.mark.gpu
def test_a_cache_that_cannot_be_written_costs_a_warning(tmp_path):
    """Below a file, since permissions would not stop root."""
    (tmp_path / "file").touch()
    outcome = in_a_new_process(run_two_passes, JAX_CUDNN_CONV_CACHE_DIR=tmp_path / "file" / "cache")
    (warning,) = outcome.warnings
    assert "cannot write" in warning
