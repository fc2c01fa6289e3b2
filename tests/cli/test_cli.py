"""`python -m jax_cudnn_conv`."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jax_cudnn_conv._api import functions
from jax_cudnn_conv._api.explain.records import Refusal
from jax_cudnn_conv._cli import reports
from jax_cudnn_conv._cli.layer import Layer
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._runtime.options import current_options

from ..helpers.support import on_gpu

ROOT = Path(__file__).parents[2]
SMALL = "layer 2,9,9,8 3,3,8,16"


def test_the_module_runs_as_a_program():
    arguments = [sys.executable, "-m", "jax_cudnn_conv", *SMALL.split()]
    process = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    assert re.search(r"jax_cudnn_conv \S+, Python \S+, jax \S+", process.stdout)
    assert "\033" not in process.stdout + process.stderr


def test_without_a_command_it_compares_the_samples(command, monkeypatch):
    assert len(reports._SAMPLES) == 5
    for layer in reports._SAMPLES.values():
        layer.check()
        reports._shrunk(layer).check()
    # XLA would tune the real sizes for a long time.
    monkeypatch.setattr(reports, "_SAMPLES", {"small": Layer((2, 8, 8, 16), (3, 3, 16, 16))})
    status, out, _ = command("")
    assert status == 0
    assert re.search(r"^small +\d+ +\d+ +[\d.]+x", out, re.M)


@pytest.mark.parametrize(
    "arguments",
    [
        "2x9x9x8 '(3, 3, 8, 16)' --strides 2,1 --padding 0:1,2 --bias --residual --activation silu",
        "2,8,9,9 12,4,3,3 --layout nchw --groups 2 --padding reflect --bias --dtype float16",
        "2,20,8 4,1,8 --groups 8 --padding CAUSAL --dilation 2 --dtype float32 --precision highest",
        "2,5,5,8 4,4,6,8 --transposed --strides 2 --bias --activation relu",
        "2,5,8 3,6,8 --transposed --padding 1 --dilation 3 --output-padding 2",
        "2,8,5,4 6,8,3,3 --layout NCHW --upsample 2,3",
        "1,4,5,6,2 2,3,3,2,4 --dtype float64 --padding 1",
    ],
)
def test_a_layer_agrees_with_lax_in_all_three_passes(command, arguments):
    status, out, _ = command(f"layer {arguments}")
    assert status == 0, out
    assert sorted(re.findall(r"^(fprop|dgrad|wgrad) ", out, re.M)) == ["dgrad", "fprop", "wgrad"]
    assert out.count("route native" if on_gpu() else "route xla") == 3
    assert bool(re.search(r" us .* \w+/\w+", out)) == on_gpu()


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (SMALL, "layer '2 9 9 8' ' 3  3 8 16 '"),
        (SMALL, "layer 2X9X9X8 '3 x 3 x 8 x 16'"),
        (SMALL, "layer '2\N{MULTIPLICATION SIGN}9\N{MULTIPLICATION SIGN}9x8' '[3;3;8;16]'"),
        (
            SMALL,
            "layer 'torch.Size([2, 9, 9, 8])' '(3,\N{NO-BREAK SPACE}3\N{FULLWIDTH COMMA}8, 16,)'",
        ),
        (f"{SMALL} --strides 2,1 --dilation 1,2", f"{SMALL} --strides '(2, 1)' --dilation 1X2"),
        (f"{SMALL} --padding 1,2", f"{SMALL} --padding '(1, 2)'"),
        (f"{SMALL} --padding 0:1,1:2", f"{SMALL} --padding '0 : 1, 1:2'"),
        (f"{SMALL} --padding 0:1,1:2", f"{SMALL} --padding '[(0, 1), (1, 2)]'"),
        (f"{SMALL} --padding SAME_LOWER", f"{SMALL} --padding ' same-lower'"),
        (f"{SMALL} --dtype bfloat16", f"{SMALL} --dtype BF16"),
        (f"{SMALL} --dtype float16", f"{SMALL} --dtype torch.half"),
        (
            f"{SMALL} --dtype float32 --precision highest",
            f"{SMALL} --dtype FP32 --precision HIGHEST",
        ),
        (f"{SMALL} --activation leaky_relu", f"{SMALL} --activation 'nn.LeakyReLU()'"),
        (f"{SMALL} --activation silu", f"{SMALL} --activation Swish"),
        ("layer 2,8,9 4,8,3 --layout NCHW", "layer 2,8,9 4,8,3 --layout channels-first"),
        (f"{SMALL} --engine cudnn", f"{SMALL} --engine cuDNN"),
        (f"{SMALL} --workspace-limit 1572864", f"{SMALL} --workspace-limit '1.5 MiB'"),
        (f"{SMALL} --workspace-limit 64000", f"{SMALL} --workspace-limit 64kB"),
    ],
)
def test_a_layer_as_people_type_it(command, monkeypatch, clean, typed):
    seen = []
    monkeypatch.setattr(reports, "one_layer", lambda layer: seen.append((layer, current_options())))
    assert [command(line)[2] for line in (clean, typed)] == ["", ""]
    assert seen[0] == seen[1]
    assert seen[0][0].x in [(2, 9, 9, 8), (2, 8, 9)]


def test_refusals_with_one_reason_share_a_line(capsys):
    reports._print_refusals([
        Refusal("wgrad/eng9_k2=5", "wgrad/eng9", "no room."),
        Refusal("wgrad/eng20", "wgrad/eng20", "too imprecise"),
        Refusal("wgrad/eng10_k2=1", "wgrad/eng10", "no room."),
    ])  # fmt: skip
    assert [line.strip() for line in capsys.readouterr().out.splitlines()] == [
        "left out wgrad/eng10, wgrad/eng9: no room.",
        "left out wgrad/eng20: too imprecise",
    ]


def test_options_reach_the_library(command):
    status, out, _ = command(f"{SMALL} --no-autotune --workspace-limit 65536 --no-cache")
    assert status == 0
    assert "Options: autotune=False workspace_limit=65536\n" in out
    assert out.count("not timed") == 3 * on_gpu()


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_a_wrong_result_is_reported(command, monkeypatch, factor):
    right = functions.cudnn_conv2d
    monkeypatch.setattr(functions, "cudnn_conv2d", lambda *a, **k: factor * right(*a, **k))
    status, out, _ = command(SMALL)
    assert (status, out.count("WRONG")) == (1, 4)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("layer 2,9,nine 3,8,16", "expected sizes above 0"),
        ("layer 0,9,8 3,8,16", "expected sizes above 0"),
        ("layer 2,,9,8 3,8,16", "expected sizes above 0"),
        ("layer 2,9.5,8 3,8,16", "expected sizes above 0"),
        ("layer '(2,9,8' 3,8,16", "expected sizes above 0"),
        ("layer '2,16 384,8' 3,8,16", "mixes separators"),
        ("layer 2x16,384x8 3,8,16", "mixes separators"),
        ("layer 2,4,096,8 3,3,8,16", "'096' in '2,4,096,8' looks like the end of a longer number"),
        ("layer 2 9 8 3 8 16", "needs quotes"),
        (f"{SMALL} --dtype float", "expected one of float16, bfloat16, float32, float64"),
        (f"{SMALL} --activation mish", "expected one of relu"),
        (f"{SMALL} --workspace-limit 1.000", "expected bytes"),
        (f"{SMALL} --strides 1{'0' * 30}", "strides must be at most"),
        ("layer 9,9,8 3,3,8,16", "must both have 3, 4 or 5 axes"),
        ("layer 2,9,9,8 16,8,3,3", "looks like an OIHW kernel"),
        ("layer 2,2,8 3,8,8 --padding VALID", "no elements"),
        (f"{SMALL} --padding 1:2:3", "low:high"),
        (f"{SMALL} --padding FULL", "padding must be one of"),
        (f"{SMALL} --strides 0", "strides must be an int of at least 1"),
        (f"{SMALL} --output-padding 1", "is for --transposed"),
        (f"{SMALL} --transposed --upsample 2", "is not for --transposed"),
        ("check --minutes 0", "expected minutes above 0"),
        ("check --minutes 1,000", "expected minutes above 0"),
        ("check --minutes 30s", "expected minutes above 0"),
        ("check --cases 0", "a whole number of 1 or more"),
        ("check --seed 1.5", "a whole number of 0 or more"),
        (f"{SMALL} --engine best", "option engine must be"),
    ],
)
def test_bad_arguments_name_their_cause(command, line, message):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.gpu
def test_a_failure_of_the_handler_is_a_message(command):
    status, _, err = command(f"{SMALL} --dtype float64 --engine kernel")
    assert status == 1
    assert "no engine can run it" in err


def test_the_documented_layers_are_valid(command, monkeypatch):
    layers = []
    monkeypatch.setattr(reports, "one_layer", lambda layer: layers.append(layer) or 0)
    text = command("layer --help")[1]
    text += "".join(page.read_text() for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
    lines = re.findall(r"python -m jax_cudnn_conv (layer \d[^#`\n]*)", text)
    assert [command(line)[0] for line in lines] == [0] * len(lines)
    assert len(layers) == len(lines) > 4


@pytest.fixture
def cache(tmp_path):
    """Two entries, a damaged one, a draft, and two files that are not ours."""
    key = "fprop of a layer; exact 0; autotune 1; a GPU, cuDNN 9; jax_cudnn_conv 0.1"
    hooks.write_cache_entry(str(tmp_path), key, "fprop/eng7", {})
    shutil.copy(next(ROOT.glob("tests/released/*.plan")), tmp_path)
    for name in ("0123456789abcdef.plan", "0123456789abcdef.plan.1-2.tmp", "my.plan", "notes.txt"):
        (tmp_path / name).write_text("something else")
    return tmp_path


def test_the_cache_is_shown(command, cache):
    status, out, _ = command(f"cache --dir {cache}")
    assert status == 0
    assert "4 files" in out
    assert (
        "a GPU, cuDNN 9; jax_cudnn_conv 0.1\n  fprop of a layer\n    fprop/eng7, not timed" in out
    )
    assert "fprop/eng1, 2.5 us, the best of 2" in out
    assert "0123456789abcdef.plan: it is not in this release's format" in out
    assert len(list(cache.iterdir())) == 6


def test_clearing_the_cache_leaves_other_files(command, cache):
    assert command(f"cache clear --dir {cache}")[0] == 0
    assert sorted(file.name for file in cache.iterdir()) == ["my.plan", "notes.txt"]


def test_clearing_the_cache_goes_past_what_it_cannot_remove(command, cache):
    (cache / f"{0:016x}.plan").mkdir()
    status, out, err = command(f"cache CLEAR --dir {cache}")
    assert status == 1
    assert "Removed 4 files" in out
    assert f"{0:016x}.plan: Is a directory" in err


def test_a_cache_that_is_off_missing_or_a_file(command, cache):
    assert "switched off" in command("cache clear")[1]
    assert "0 files" in command(f"cache show --dir {cache}/missing")[1]
    status, _, err = command(f"cache clear --dir {cache}/notes.txt")
    assert status == 1
    assert "Not a directory" in err
