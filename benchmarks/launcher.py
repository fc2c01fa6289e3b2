"""Times the scripts in `scripts/` under the launcher, and with a line of `accelerate` put in."""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax

from .helpers import results
from .helpers.report import print_header, print_row

_SCRIPTS = Path(__file__).with_name("scripts")
# For each, the text that a user of `accelerate` would wrap.
_WRAPPED = {
    "linen": ("model.apply(", "accelerate(model.apply)("),
    "nnx": ("model(images)", "accelerate(model)(images)"),
    "equinox": ("jax.vmap(model)", "jax.vmap(accelerate(model))"),
    "haiku": ("network.apply(", "accelerate(network.apply)("),
    "keras": (
        "model.build(",
        "model.stateless_call = accelerate(model.stateless_call); model.build(",
    ),
}
_ROUNDS = 6


class _Script:
    """A process that is stopped between its epochs, so that many can take turns on one GPU."""

    def __init__(self, command: list[str], cache: str) -> None:
        environment = os.environ | {
            "JAX_CUDNN_CONV_CACHE_DIR": cache,
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
            "PYTHONPATH": os.pathsep.join([str(_SCRIPTS), *sys.path]),
        }
        self.process = subprocess.Popen(
            [sys.executable, *command, "--epochs", str(2 * _ROUNDS + 4)],
            env=environment, stdout=subprocess.PIPE, text=True,
        )  # fmt: skip

    def milliseconds(self) -> float:
        """For a step of the epoch after next, as the next one may have been stopped."""
        assert self.process.stdout
        self.process.send_signal(signal.SIGCONT)
        _, line = self.process.stdout.readline(), self.process.stdout.readline()
        self.process.send_signal(signal.SIGSTOP)
        if not line:
            raise RuntimeError(f"{self.process.args!r} has ended early")
        return float(line.split()[2])


def _edited(name: str) -> str:
    source = (_SCRIPTS / f"train_{name}.py").read_text()
    return "from jax_cudnn_conv import accelerate\n" + source.replace(*_WRAPPED[name])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.launcher", description=__doc__)
    parser.add_argument("--json", type=Path, help="also write the figures here")
    args = parser.parse_args()
    commands = {
        "launcher": lambda name: [
            "-m",
            "jax_cudnn_conv",
            "run",
            str(_SCRIPTS / f"train_{name}.py"),
        ],
        "accelerate": lambda name: ["-c", _edited(name)],
    }
    scripts: dict[tuple[str, str], _Script] = {}
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(_WRAPPED)) as threads:
        try:
            # The second way finds the first one's tuning in the cache, so it runs the same kernels.
            for way, command in commands.items():
                scripts |= {(name, way): _Script(command(name), cache) for name in _WRAPPED}
                list(threads.map(_Script.milliseconds, (scripts[name, way] for name in _WRAPPED)))
            # Every other round runs backwards, so that a drifting clock favours neither way.
            orders = (sorted(scripts, reverse=bool(i % 2)) for i in range(_ROUNDS))
            rounds = [{key: scripts[key].milliseconds() for key in order} for order in orders]
        finally:
            for script in scripts.values():
                script.process.kill()
                script.process.wait()

    print_header("Script", *(f"{way}, ms" for way in commands))
    for name in _WRAPPED:
        times = {way: statistics.median(each[name, way] for each in rounds) for way in commands}
        print_row(name, *(f"{time:.3f}" for time in times.values()))
        if args.json:
            results.update(
                {"name": name, "device": jax.devices()[0].device_kind} | times, args.json
            )


if __name__ == "__main__":
    main()
