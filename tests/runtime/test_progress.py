"""The line that shows tuning on a terminal or in a notebook."""

import io
import pty
import subprocess
import sys
import termios
from pathlib import Path

import pytest

from jax_cudnn_conv._runtime.progress import TuningDisplay, progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Cell(io.StringIO):
    __module__ = "ipykernel.iostream"


def visible(stream):
    """What is left on the line."""
    line = ""
    for part in stream.getvalue().split("\r"):
        line = part + line[len(part) :]
    return line.strip()


def play(monkeypatch, stream, looks):
    monkeypatch.setattr(sys, "stderr", stream)
    display = TuningDisplay()
    return [(display.update(*look), visible(stream))[1] for look in looks]


@pytest.mark.parametrize("stream", [Terminal, Cell])
def test_tuning_shows_after_a_few_seconds_and_leaves_nothing(monkeypatch, stream):
    looks = [(100, 7, 9), (101.5, 8, 8), (103, 10, 6), (104, 15, 1), (105, 16, 0)]
    shown = "jax_cudnn_conv, tuning pass 4 of 9, 3 s ..."
    assert play(monkeypatch, stream(), looks) == ["", "", shown, "", ""]


def test_layers_that_are_tuned_one_by_one_add_up_unless_there_is_a_pause(monkeypatch):
    looks = [(0, 0, 1), (1, 1, 0), (1.5, 1, 1), (3, 2, 1), (3.1, 3, 0), (9, 3, 1)]
    shown = "jax_cudnn_conv, tuning pass 3 of 3, 3 s ..."
    assert play(monkeypatch, Terminal(), looks) == ["", "", "", shown, "", ""]


def test_a_step_and_its_tuning_share_one_line(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Terminal())
    with progress("a step"):
        shown = play(monkeypatch, stream, [(0, 0, 5), (1.5, 1, 4), (3, 2, 3), (4, 5, 0)])
    assert shown == ["a step ..."] * 2 + ["a step, tuning pass 3 of 5, 3 s ...", "a step ..."]
    assert (visible(stream), "\n" in stream.getvalue()) == ("", False)


def test_a_log_gets_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    with progress("a step"):
        pass
    play(monkeypatch, stream, [(second, second, 9 - second) for second in range(9)])
    assert stream.getvalue() == ""


@pytest.mark.gpu
def test_real_tuning_shows_on_a_terminal():
    script = """
import jax, jax.numpy as jnp, jax_cudnn_conv as jcc
from jax_cudnn_conv._runtime import progress
progress._QUIET_SECONDS = 0
x = jnp.ones((2, 9, 9, 16), "bfloat16")
layers = lambda x: [jcc.cudnn_conv2d(x, jnp.ones((k, k, 16, 16), x.dtype)) for k in (2, 3, 4)]
jax.block_until_ready(jax.jit(layers)(x))
"""
    reader, writer = pty.openpty()
    termios.tcsetwinsize(writer, (24, 80))
    with open(reader, "rb", 0) as screen, open(writer, "wb") as terminal:
        subprocess.run(
            [sys.executable, "-c", script], stderr=terminal, check=True, timeout=300,
            cwd=Path(__file__).parents[2],
        )  # fmt: skip
        terminal.write(b"\n")
        terminal.flush()
        assert b"tuning pass 1 of 3" in screen.read(1 << 16)
