"""The launcher, on scripts that know nothing of it."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from jax_cudnn_conv._cli import main

from ..helpers.support import on_gpu

ROOT = Path(__file__).parents[2]
LAUNCHER = ("-m", "jax_cudnn_conv", "run")
# It defines `convolve`, which runs a convolution and tells whether that is accelerated.
CONVOLVE = """
def convolve(*_):
    import jax, numpy as np
    x, w = np.ones((2, 16, 8, 8), "f"), np.ones((32, 16, 3, 3), "f")
    traced = jax.jit(lambda x, w: jax.lax.conv(x, w, (1, 1), "VALID")).trace(x, w)
    assert traced.lower().compile()(x, w).min() == 144
    return traced.jaxpr.eqns[0].ctx.xla_metadata is not None
"""


def python(*arguments, cwd=ROOT, paths=()):
    paths = filter(None, (*paths, ROOT, os.environ.get("PYTHONPATH")))
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    return subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd, env=environment, capture_output=True, text=True, timeout=300,
    )  # fmt: skip


@pytest.fixture
def script(tmp_path):
    def write(text):
        path = tmp_path / "my script.py"
        path.write_text(CONVOLVE + textwrap.dedent(text))
        return path

    return write


@pytest.mark.parametrize("framework", ["keras", "linen", "nnx", "equinox", "haiku"])
def test_an_unedited_training_script_leaves_no_convolution_to_xla(framework):
    path = ROOT / f"benchmarks/scripts/train_{framework}.py"
    sizes = ["--batch=4", "--blocks=1", "--steps=1", "--epochs=1"]
    ended = python(*LAUNCHER, "--report", "-m", "tests.helpers.lowering_spy", path, *sizes)
    assert ended.returncode == 0, ended.stderr
    xlas, ours = zip(*re.findall(r"convolutions: (\d+) (\d+)", ended.stdout), strict=True)
    assert set(xlas) == {"0"}
    assert max(map(int, ours)) == 5  # The first layer has no input gradient.
    assert re.search(r"(\d+) of \1 convolution passes", " ".join(ended.stderr.split()))


@pytest.mark.parametrize("as_module", [False, True])
def test_a_script_cannot_tell_it_from_python(tmp_path, as_module):
    (tmp_path / "train.py").write_text(
        "import os, sys\n"
        "print(sys.argv, __name__, __file__, sys.path, sys.flags, 'jax' in sys.modules)\n"
        "print(sorted(os.environ.keys() - {'JAX_CUDNN_CONV_LAUNCH'}))\n"
        "def fail(): raise KeyError('ours')\n"
        "fail()"
    )
    command = [
        *(["-m", "train"] if as_module else ["train.py"]),
        "--report",
        "-m",
        "a b",
        "--",
        "-h",
    ]
    plain = python("-uO", *command, cwd=tmp_path)
    launched = python("-uOm", *LAUNCHER[1:], *command, cwd=tmp_path)
    assert (launched.returncode, launched.stdout) == (1, plain.stdout)
    assert launched.stderr == plain.stderr + (
        "jax_cudnn_conv: the script compiled no convolution with JAX, so nothing was accelerated.\n"
    )


def test_its_signals_and_its_exit_status_are_its_own(script):
    handles = "import os, signal, sys\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))\n"
    assert (
        python(*LAUNCHER, script(handles + "os.kill(os.getpid(), signal.SIGUSR1)")).returncode == 7
    )
    ended = python(*LAUNCHER, script("raise KeyboardInterrupt"))
    assert ended.returncode == -signal.SIGINT


def test_variables_that_it_sets_hold_and_no_backend_has_started(script):
    path = script("""
        import importlib.util, os, socket
        assert importlib.util.find_spec("jax")
        os.environ.update(JAX_ENABLE_X64="1", JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu")
        import jax.numpy as jnp, jax
        with socket.create_server(("localhost", 0)) as free:
            port = free.getsockname()[1]
        jax.distributed.initialize(f"localhost:{port}", 1, 0)
        print(jnp.ones(1).dtype, jax.device_count(), convolve())
    """)
    ended = python(*LAUNCHER, path)
    assert ended.stdout.splitlines()[-1] == "float64 3 True", ended.stderr
    assert "no convolution ran on an NVIDIA GPU" in ended.stderr
    assert "convolution passes" not in ended.stderr


def test_workers_are_accelerated_and_count_for_a_script_that_never_imports_jax(script):
    path = script("""
        import multiprocessing, sys
        if __name__ == "__main__":
            for method in ("spawn", "fork"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.map(convolve, [0]), "jax" in sys.modules)
    """)
    ended = python(*LAUNCHER, path)
    assert ended.stdout == "[True] False\n" * 2, ended.stderr
    assert "compiled no convolution" not in ended.stderr


def test_flags_set_the_options_and_the_report_says_what_was_missed(script, tmp_path):
    path = script("""
        import dataclasses, json
        import jax_cudnn_conv
        from jax_cudnn_conv._runtime.options import current_options
        print(json.dumps(dataclasses.asdict(current_options())))
        convolve()
        jax_cudnn_conv.disabled()(convolve)()
    """)
    flags = "--report --compute-dtype BF16 --no-norms --workspace-limit 1MiB --cache-dir tuned"
    ended = python(*LAUNCHER, *flags.split(), path, cwd=tmp_path)
    wanted = {"compute_dtype": "bfloat16", "norms": False, "workspace_limit": 2**20, "fusion": True}
    assert json.loads(ended.stdout).items() >= (wanted | {"cache_dir": f"{tmp_path}/tuned"}).items()
    text = " ".join(ended.stderr.split())
    assert "1 of 2 convolution passes" in text
    assert ("no convolution ran on an NVIDIA GPU" in text) != on_gpu()
    assert re.search(r"my script.py:\d: XLA runs the convolution, as it is under disabled", text)


def test_the_users_own_sitecustomize_still_runs(script, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("GREETING = 'hello'")
    path = script("import sitecustomize; print(sitecustomize.GREETING)")
    assert python(*LAUNCHER, path, paths=[tmp_path]).stdout == "hello\n"


def test_it_refuses_where_python_would_run_the_script_without_it(script):
    ended = python("-E", *LAUNCHER, script("print('ran')"))
    assert (ended.returncode, ended.stdout) == (1, "")
    assert "under -E" in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "name a script"),
        ("-m", "name a script"),
        ("--compute-dtype float16 train.py", "expected one of bfloat16"),
        ("--engine fast train.py", "option engine must be"),
        ("--lr 3 train.py", "unrecognized arguments: --lr"),
    ],
)
def test_bad_arguments_are_named(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run", *arguments.split()])
    assert complaint in capsys.readouterr().err
