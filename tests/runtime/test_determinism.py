"""The same bits in every call and process."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

import jax_cudnn_conv as jcc
from jax_cudnn_conv._native import hooks

from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, lower_for_cuda, tensors, three_passes

SAME = ((1, 1), (1, 1))
# With long sums, which engines split, and some of them add up with atomics.
LAYERS = [
    (Conv((16, 30, 34, 40), (3, 3, 40, 48), None, SAME), "bfloat16"),
    (Conv((16, 30, 34, 6), (3, 3, 6, 10), (2, 2), SAME), "float32"),
    (Conv((16, 30, 34, 48), (3, 3, 1, 48), None, SAME, groups=48), "float32"),
    (Conv((16, 30, 34, 32), (3, 3, 16, 32), None, SAME, groups=2), "float16"),
    (Conv((2, 10, 12, 14, 6), (3, 3, 3, 6, 6), (2, 1, 1)), "float32"),
]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--xla_gpu_deterministic_ops", True),
        ("--xla_dump_to=x  --xla_gpu_exclude_nondeterministic_ops=true", True),
        ("--xla_gpu_deterministic_ops=true --xla_gpu_deterministic_ops=false", False),
        ("--xla_dump_to=--xla_gpu_deterministic_ops", False),
        ("", False),
    ],
)
def test_xlas_flags_are_read_from_the_text_or_a_file(tmp_path, flags, expected):
    (file := tmp_path / "flags").write_text(flags)
    assert hooks.asks_for_determinism(flags) is expected
    assert hooks.asks_for_determinism(str(file)) is expected


def test_the_option_reaches_every_pass(rng):
    case, dtype = LAYERS[0]
    with jcc.options(deterministic=True):
        program = lower_for_cuda(three_passes(drop_in(case)), *tensors(rng, case, dtype))
    assert program.count("deterministic = 1") == 3


def digests(option):
    jcc.set_options(deterministic=option, fallback="error")
    found = []
    for case, dtype in LAYERS:
        data = tensors(np.random.default_rng(0), case, dtype)
        passes = jax.jit(three_passes(drop_in(case, precision="highest")))
        assert_close(passes(*data), case.passes(*data))
        runs = [b"".join(a.tobytes() for a in jax.device_get(passes(*data))) for _ in range(10)]
        assert len(set(runs)) == 1, case
        assert not any(entry.candidates for entry in jcc.explain(passes, *data))
        found.append(hashlib.sha256(runs[0]).hexdigest())
    return found


@pytest.mark.gpu
def test_the_option_and_xlas_flags_give_the_same_bits_in_every_process():
    ways = ["", "", "--xla_gpu_deterministic_ops", "--xla_gpu_exclude_nondeterministic_ops=true"]
    with ThreadPoolExecutor(len(ways)) as pool:
        outcomes = pool.map(lambda f: in_a_new_process(digests, not f, XLA_FLAGS=f), ways)
    first, *others = (outcome.result for outcome in outcomes)
    assert others == [first] * 3


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), [*LAYERS, (LAYERS[0][0], "float32")])
def test_results_repeat_by_default_as_a_jit_may_have_asked_for_that(rng, case, dtype):
    """They must do so on every engine that could have won."""
    data = jax.device_put(tensors(rng, case, dtype))

    def wgrad(*data):
        return three_passes(drop_in(case))(*data)[2]

    with jcc.options(fallback="error"):
        (entry,) = jcc.explain(wgrad, *data)
        for engine in {c.engine.split("_")[0]: c.engine for c in entry.candidates}.values():
            with jcc.options(engine=engine):
                jitted = jax.jit(wgrad, compiler_options={"xla_gpu_deterministic_ops": True})
                assert len({np.asarray(jitted(*data)).tobytes() for _ in range(10)}) == 1, engine
    assert entry.candidates
