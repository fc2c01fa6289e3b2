"""Engine choices and compiled kernels on disk. The files' handling needs no GPU."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._native import hooks

from ..helpers.cuda_on_cpu import cuda_lowering_on_the_cpu
from ..helpers.handler_model import WIDENED, attributes_of, epilogue_of
from ..helpers.picky_nvrtc import nvrtc_that_refuses
from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import (
    assert_close,
    drop_in,
    lower_for_cuda,
    on_hopper,
    tensors,
    three_passes,
)

RELEASED = Path(__file__).parents[1] / "released"
CASE = Conv((2, 9, 16), (3, 16, 16), (2,), ((0, 1),))
CALL = attributes_of(CASE, "fprop", "float16", **epilogue_of("leaky_relu", False))
CALL |= {"version": 4, "deterministic": 0}
PLAIN = CALL | {"bias": 0, "activation": "none", "slope": 0.0, "workspace_bytes": 512}
CODE = {"first": bytes(range(256)), "second": b"\n\n"}


def test_an_entry_in_the_released_format_opens(tmp_path):
    (file,) = RELEASED.glob("*.plan")
    Path(shutil.copy(file, tmp_path)).chmod(0o644)  # A clone's modes go by its owner's umask.
    assert hooks.read_cache_entry(str(tmp_path), "a key") == (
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
        {"activation": "elu"}, {"slope": 0.3750001}, {"bias_dtype": "float32"},
        {"residual": 1, "residual_dtype": "float32"},
    ]  # fmt: skip
    calls = [CALL | change for change in changes]
    calls += [PLAIN, PLAIN | {"members": 4}, PLAIN | {"members": 4, "lanes": 2}]
    wide = PLAIN | WIDENED | {"pass": "wgrad", "version": 5}
    calls += [wide, wide | {"result_dtype": "float16"}]
    keys = {hooks.cache_key(call, gpu) for call in calls for gpu in ("one GPU", "another")}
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
    assert hooks.read_cache_entry(directory, "key") is None
    hooks.write_cache_entry(directory, "key", "fprop/eng1", CODE)
    (file,) = Path(directory).iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.raises(RuntimeError, match=f"{file.name}.*{message}"):
        hooks.read_cache_entry(directory, "key")
    hooks.write_cache_entry(directory, "key", "fprop/eng1", CODE)
    assert hooks.read_cache_entry(directory, "key") == ("fprop/eng1", [], [], CODE)


def test_a_switched_off_tf32_is_another_request_with_other_kernels(monkeypatch):
    """The call is like a stored program's, which allows TF32."""
    calls = [
        attributes_of(WIDE, "dgrad", dtype, exact=0, outputs_last=1)
        for dtype in ("float32", "float16")
    ]

    def look():
        families = [{r["family"] for r in hooks.kernel_recipes(call, 132)} for call in calls]
        return ["hopper" in own for own in families], [hooks.cache_key(c, "") for c in calls]

    usual, keys = look()
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    switched, new_keys = look()
    assert (usual, switched) == ([True, True], [False, True])
    assert [a == b for a, b in zip(keys, new_keys, strict=True)] == [False, True]


@pytest.mark.parametrize(
    ("umask", "modes"), [(0, [0o775, 0o775, 0o664]), (0o77, [0o700, 0o700, 0o600])]
)
def test_nothing_is_made_writable_by_everyone(tmp_path, umask, modes):
    before = os.umask(umask)
    try:
        hooks.write_cache_entry(str(tmp_path / "a" / "b"), "key", "fprop/eng1", CODE)
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o777 for path in sorted(tmp_path.rglob("*"))] == modes


def test_an_entry_that_everyone_may_write_to_is_refused_and_can_be_replaced(tmp_path):
    hooks.write_cache_entry(str(tmp_path), "key", "fprop/eng1", CODE)
    next(tmp_path.iterdir()).chmod(0o666)
    with pytest.raises(RuntimeError, match="everyone may write to it"):
        hooks.read_cache_entry(str(tmp_path), "key")
    hooks.write_cache_entry(str(tmp_path), "key", "fprop/eng1", CODE)
    assert hooks.read_cache_entry(str(tmp_path), "key")[0] == "fprop/eng1"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_another_users_entry_is_refused_in_a_directory_that_everyone_may_write_to(tmp_path):
    hooks.write_cache_entry(str(tmp_path), "key", "fprop/eng1", CODE)
    tmp_path.chmod(0o1777)
    assert hooks.read_cache_entry(str(tmp_path), "key")
    os.chown(next(tmp_path.iterdir()), 12345, -1)
    with pytest.raises(RuntimeError, match="another user's"):
        hooks.read_cache_entry(str(tmp_path), "key")
    tmp_path.chmod(0o775)
    assert hooks.read_cache_entry(str(tmp_path), "key")


def write_and_read(directory, writer):
    for _ in range(150):
        hooks.write_cache_entry(directory, "key", writer, {"code": writer.encode() * 200_000})
        engine, _, _, code = hooks.read_cache_entry(directory, "key")
        assert code == {"code": engine.encode() * 200_000}


def test_processes_that_write_at_once_never_read_half_an_entry(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda name: in_a_new_process(write_and_read, tmp_path, name), "abc"))
    assert len(list(tmp_path.iterdir())) == 1


def test_pruning_keeps_the_latest_used_and_what_is_not_ours(tmp_path):
    names = [f"{age:016x}.plan" for age in range(5)] + [f"{9:016x}.plan.1-2.tmp", "notes.txt"]
    for age, name in enumerate(names):
        (tmp_path / name).write_bytes(bytes(1000))
        os.utime(tmp_path / name, (0, 1000 - age))
    (tmp_path / f"{8:016x}.plan").mkdir()
    for limit, kept in (6000, 6), (5999, 5), (2500, 2):
        hooks.prune_cache(str(tmp_path), limit)
        assert sorted(p.name for p in tmp_path.iterdir() if p.is_file()) == [
            *names[:kept],
            names[-1],
        ]
    hooks.prune_cache(str(tmp_path / "missing"))


def test_the_cache_is_pruned_at_the_size_that_the_manual_states(tmp_path):
    assert "512 MiB" in (Path(__file__).parents[2] / "docs/deployment.md").read_text()
    (file := tmp_path / f"{0:016x}.plan").touch()
    for size, stays in (512 << 20, True), ((512 << 20) + 1, False):
        os.truncate(file, size)
        hooks.prune_cache(str(tmp_path))
        assert file.exists() == stays


def default_directory():
    return hooks.cache_dir(CALL)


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


def test_a_directory_reaches_only_the_calls_that_were_made_with_it(rng, tmp_path):
    data, directories = tensors(rng, CASE)[:2], [tmp_path / "one", None, tmp_path / "other"]
    with cuda_lowering_on_the_cpu() as calls:
        for directory in directories:
            with jcc.options(cache_dir=directory):
                jax.jit(drop_in(CASE)).lower(*data)
                assert tmp_path.name not in lower_for_cuda(drop_in(CASE), *data)
    assert [hooks.cache_dir(call) for call in calls] == [str(d or "") for d in directories]
    assert hooks.cache_dir(calls[0] | {"cache": "of another process"}) == default_directory()


def test_the_processs_directory_is_no_part_of_a_program(rng, tmp_path):
    data, programs = tensors(rng, CASE)[:2], []
    for directory in (tmp_path, None):
        jcc.set_options(cache_dir=directory)
        programs.append(lower_for_cuda(drop_in(CASE), *data))
        assert default_directory() == str(directory or "")
    assert "@jax_cudnn_conv" in programs[0]
    assert programs[0] == programs[1]


DEPTHWISE = Conv((2, 9, 12, 24), (3, 3, 1, 24), padding=((1, 1), (1, 1)), groups=24)
WIDE = Conv((8, 64, 64, 64), (1, 1, 64, 64))


def run_a_model(engine):
    """Runs kernels of ours, of cuDNN's and of both. Tells what that took and which they were."""
    events, rng = [], np.random.default_rng(0)
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    depthwise, (x, w, _) = tensors(rng, DEPTHWISE, "float16"), tensors(rng, WIDE, "float16")

    def model(depthwise, x, w):
        with jcc.options(engine=engine):
            y = jcc.cudnn_conv2d(x, w, w[0, 0, 0], activation="relu")
        return three_passes(drop_in(DEPTHWISE))(*depthwise), y

    passes, y = jax.device_get(jax.jit(model)(depthwise, x, w))
    z = WIDE.forward(x, w) + w[0, 0, 0]
    assert_close((passes, y), (DEPTHWISE.passes(*depthwise), np.maximum(z, 0)))
    report = jcc.explain(model, depthwise, x, w)
    return hooks.counters() | {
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
        assert first["trials"] > 0 < first["xla_compilations"]
        assert (second["trials"], second["compilations"], second["xla_compilations"]) == (0, 0, 0)
        assert all(second["stored"])
        assert (second["engines"], second["candidates"]) == (first["engines"], first["candidates"])

    if on_hopper():
        check_second(first := run("kernel"), "kernel")
        assert first["compilations"] > 0
        # A thin kernel may win that race, so a Hopper kernel gets its turn by name.
        hopper = next(e for e in first["candidates"][0] if "hopper" in e)
        check_second(run(hopper), hopper)
    check_second(first := run("cudnn"), "cudnn")
    # Whichever of cuDNN's fused plan and our separate epilogue lost is restored as well.
    winner = first["engines"][0]
    other = next(e for e in first["candidates"][0] if ("+fused" in e) != ("+fused" in winner))
    check_second(run(other), other)


def run_two_passes():
    case = Conv((2, 9, 40), (3, 40, 40))
    data, passes = tensors(np.random.default_rng(0), case, "float16"), three_passes(drop_in(case))
    assert_close(jax.jit(lambda *data: passes(*data)[:2])(*data), case.passes(*data)[:2])
    return hooks.counters()["trials"]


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


@pytest.mark.gpu
def test_a_full_cache_is_pruned_of_what_was_used_least_recently(tmp_path):
    in_a_new_process(run_two_passes, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)
    for file in (used := set(tmp_path.iterdir())):
        os.utime(file, (0, 0))
    (large := tmp_path / f"{0:016x}.plan").touch()
    os.truncate(large, 512 << 20)
    os.utime(large, (1, 1))
    in_a_new_process(run_known_and_then_new_passes, JAX_CUDNN_CONV_CACHE_DIR=tmp_path)
    assert not large.exists()
    assert used < set(tmp_path.iterdir())


def run_known_and_then_new_passes():
    run_two_passes()
    jcc.cudnn_conv1d(
        *tensors(np.random.default_rng(0), Conv((2, 9, 8), (3, 8, 8)))[:2]
    ).block_until_ready()


def run_a_forward_pass_and_then_a_weight_gradient():
    data = tensors(np.random.default_rng(0), DEPTHWISE, "float16")
    passes = three_passes(drop_in(DEPTHWISE))
    return [jcc.explain(lambda *data, i=i: passes(*data)[i], *data)[0].stored for i in (0, 2)]


@pytest.mark.gpu
def test_a_kernel_that_fails_to_compile_keeps_only_its_own_pass_out_of_the_cache(tmp_path):
    environment = {"JAX_CUDNN_CONV_CACHE_DIR": tmp_path / "cache"}
    preloaded = nvrtc_that_refuses("fprop_dgrad", tmp_path)
    run = run_a_forward_pass_and_then_a_weight_gradient
    (warning,) = in_a_new_process(run, **environment, LD_PRELOAD=preloaded).warnings
    assert "cannot build our depthwise kernel fprop" in warning
    assert in_a_new_process(run, **environment).result == [False, True]
