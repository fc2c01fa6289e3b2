import contextlib
import os

# Test workers share one GPU, and the sharding tests need several devices on any machine.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "12")
os.environ.setdefault("JAX_CUDNN_CONV_POISON", "1")
os.environ["JAX_CUDNN_CONV_CACHE_DIR"] = ""  # Tests must neither read nor fill the user's cache.

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc

from .helpers.cuda_on_cpu import cuda_lowering_on_the_cpu
from .helpers.drawn_rewrites import drawn_rewrites
from .helpers.support import as_on_cuda, load_nvrtc, on_gpu
from .helpers.sweeps import LONG

jax.config.update("jax_numpy_rank_promotion", "raise")


def pytest_addoption(parser):
    parser.addoption(
        "--require-gpu", action="store_true", help="fail, rather than skip, tests that need a GPU"
    )
    parser.addoption("--long", action="store_true", help="take many cases, not a few")


def pytest_configure(config):
    if config.getoption("--long"):
        os.environ[LONG] = "1"
    # Compiling is most of the time, and the programs are tiny. A GPU's tests see XLA as users do.
    if not on_gpu():
        jax.config.update("jax_disable_most_optimizations", True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not on_gpu():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, but JAX sees no GPU", pytrace=False)
        pytest.skip("needs a GPU")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def calls():
    """Runs the CUDA lowering on CPU devices, and lists the attributes of each handler call."""
    with cuda_lowering_on_the_cpu() as seen:
        yield seen


@pytest.fixture
def force():
    """`force(suits)` draws each pass's rewrite from those that suit, whether or not it would pay.
    It returns the list to which their names are added."""
    with contextlib.ExitStack() as contexts:
        yield lambda *args, **kwargs: contexts.enter_context(drawn_rewrites(*args, **kwargs))


@pytest.fixture
def forced():
    """Leaves only our own kernels."""
    with jcc.options(engine="kernel"):
        yield


@pytest.fixture(scope="session")
def nvrtc():
    load_nvrtc()


@pytest.fixture
def exact():
    """Turns TF32 off, so that float32 results can be held to a tight tolerance."""
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def through_the_pass():
    with as_on_cuda():
        yield
