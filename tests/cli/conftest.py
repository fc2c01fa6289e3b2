import shlex

import pytest

from jax_cudnn_conv import _cli


@pytest.fixture
def command(capsys):
    def run(line):
        try:
            status = _cli.main(shlex.split(line))
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run
