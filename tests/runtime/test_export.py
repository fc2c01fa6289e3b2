"""Programs that are exported for CUDA, on any machine, and run on a GPU."""

from pathlib import Path

import jax
import numpy as np
import pytest
from jax._src.interpreters import mlir
from jax.extend.mlir import ir
from jax.sharding import AbstractMesh, AxisType, NamedSharding

import jax_cudnn_conv as jcc
from jax_cudnn_conv import _native
from jax_cudnn_conv._conv.attributes import TARGET
from jax_cudnn_conv._native import hooks
from jax_cudnn_conv._region.select import SEPARATE_TARGET as NORM_TARGET
from jax_cudnn_conv._runtime.custom_call import encode

from ..helpers.handler_model import attributes_of
from ..helpers.processes import in_a_new_process
from ..helpers.reference import Conv
from ..helpers.support import assert_close, drop_in, lower_for_cuda, tensors, three_passes

pytestmark = pytest.mark.jax_range

# Exported under JAX 0.10.2: `model` by release 0.1, and `normalised` and `thin` by 0.2. They must
# keep running, so never regenerate them.
RELEASED = Path(__file__).parents[1] / "released" / "model.jaxexport"
RELEASED_NORMS = RELEASED.with_name("normalised.jaxexport")
RELEASED_THIN = RELEASED.with_name("thin.jaxexport")
DENSE = Conv((2, 9, 12, 40), (3, 3, 40, 24), (2, 1), ((0, 1), (1, 1)))
DEPTHWISE = Conv((2, 9, 12, 8), (3, 3, 1, 8), None, ((1, 1), (1, 1)), groups=8)
NORMALISED = Conv((4, 32, 32, 32), (3, 3, 1, 32), None, ((1, 1), (1, 1)), groups=32)
# That release folded the first two into wider layers, and merged the last one's groups.
THIN = [
    Conv((16, 112, 112, 3), (7, 7, 3, 64), (2, 2), ((3, 3), (3, 3))),
    Conv((8, 65536, 4), (7, 4, 4), None, ((6, 0),)),
    Conv((16, 56, 56, 64), (3, 3, 4, 64), None, ((1, 1), (1, 1)), groups=16),
]


def model(dense, depthwise):
    x, w, residual = depthwise
    fused = jcc.cudnn_conv2d(x, w, w[0, 0, 0], groups=8, residual=residual, activation="relu")
    return *three_passes(drop_in(DENSE))(*dense), fused


def arguments():
    rng = np.random.default_rng(0)
    return tensors(rng, DENSE, "float16"), tensors(rng, DEPTHWISE, "bfloat16")


def check_model(run):
    dense, (x, w, residual) = data = arguments()
    fused = np.maximum(DEPTHWISE.forward(x, w) + w[0, 0, 0] + residual, 0)
    assert_close(run(*data), (*DENSE.passes(*dense), fused))


def normalised(x, w):
    """The first norm's moments are taken in the layer's call, and the second's in their own."""

    def norm(y):
        return (y - y.mean((0, 1, 2), keepdims=True)) / y.std((0, 1, 2), keepdims=True)

    return norm(drop_in(NORMALISED)(x, w)), norm(x)


def thin(*layers):
    return [three_passes(drop_in(case))(*data) for case, data in zip(THIN, layers, strict=True)]


def export(fn, *args):
    checks = jcc.export_checks()
    return jax.export.export(jax.jit(fn), platforms=["cuda"], disabled_checks=checks)(*args)


def write_model(path):
    Path(path).write_bytes(export(model, *arguments()).serialize())


def load(path):
    return jax.export.deserialize(bytearray(path.read_bytes()))


def handler_calls(exported):
    """The attributes of each."""

    def value(attribute):
        dense = isinstance(attribute, ir.DenseElementsAttr)
        return np.array(attribute).tolist() if dense else attribute.value

    def collect(op):
        if op.name == "stablehlo.custom_call" and "jax_cudnn_conv" in str(op):
            found.append({a.name: value(a.attr) for a in op.attributes["mhlo.backend_config"]})
        return ir.WalkResult.ADVANCE

    found = []
    with mlir.make_ir_context():
        ir.Module.parse(exported.mlir_module()).operation.walk(collect)
    return found


def test_the_handler_accepts_the_released_programs_calls():
    calls = handler_calls(load(RELEASED))
    assert sorted(call["pass"] for call in calls) == ["dgrad", "fprop", "fprop", "wgrad"]
    assert len({hooks.cache_key(call, "any GPU") for call in calls}) == 4


@pytest.mark.gpu
def test_the_released_program_runs():
    check_model(load(RELEASED).call)


def test_the_handler_accepts_the_released_norms_calls():
    calls = handler_calls(load(RELEASED_NORMS))
    assert sorted((call["version"], call["tally"]) for call in calls) == [
        (1, "moments"),
        (5, "moments"),
    ]
    for call in calls:
        _native.check_call(TARGET if "pass" in call else NORM_TARGET, call)


@pytest.mark.gpu
def test_the_released_norms_run(rng):
    x, w, _ = tensors(rng, NORMALISED)
    expected = [
        (a - a.mean((0, 1, 2))) / a.std((0, 1, 2))
        for a in (NORMALISED.forward(x, w), np.float64(x))
    ]
    assert_close(load(RELEASED_NORMS).call(x, w), expected)


def test_the_handler_accepts_the_released_folded_calls():
    calls = handler_calls(load(RELEASED_THIN))
    assert len(calls) == 3 * len(THIN)
    assert not {tuple(call["x"]) for call in calls} & {case.x for case in THIN[:2]}
    for call in calls:
        _native.check_call(TARGET, call)


@pytest.mark.gpu
def test_the_released_folded_layers_run(rng):
    layers = [tensors(rng, case, "bfloat16") for case in THIN]
    expected = [case.passes(*data) for case, data in zip(THIN, layers, strict=True)]
    assert_close(load(RELEASED_THIN).call(*layers), expected)


@pytest.mark.gpu
def test_a_program_exported_without_a_gpu_runs(tmp_path):
    path = tmp_path / "model"
    in_a_new_process(write_model, path, JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    assert len(handler_calls(load(path))) == 4
    check_model(load(path).call)


def test_one_export_serves_the_cpu_and_cuda():
    both = jax.export.export(
        jax.jit(model), platforms=["cpu", "cuda"], disabled_checks=jcc.export_checks()
    )(*arguments())
    assert len(handler_calls(both)) == 4
    check_model(both.call)


def test_a_symbolic_batch_runs_through_xla(rng):
    (n,) = jax.export.symbolic_shape("n")
    shapes = ((n, *DENSE.x[1:]), DENSE.w, (n, *DENSE.y[1:]))
    passes = jax.jit(three_passes(drop_in(DENSE, precision="highest")))
    exported = jax.export.export(passes, platforms=["cpu", "cuda"])(
        *(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes)
    )
    assert not handler_calls(exported)
    for batch in (1, 3):
        case = Conv((batch, *DENSE.x[1:]), DENSE.w, DENSE.strides, DENSE.padding)
        data = tensors(rng, case)
        assert_close(exported.call(*data), case.passes(*data))


@pytest.mark.parametrize(("kind", "batches"), [(AxisType.Explicit, [2] * 3), (AxisType.Auto, [])])
def test_only_explicit_shards_are_exported_as_our_calls(kind, batches):
    mesh = AbstractMesh((64,), ("data",), (kind,))
    x, w = (
        jax.ShapeDtypeStruct(shape, "float16", sharding=NamedSharding(mesh, spec))
        for shape, spec in (((128, 8, 8, 40), jax.P("data")), ((3, 3, 40, 40), jax.P()))
    )
    exported = export(three_passes(jcc.cudnn_conv2d), x, w, x)
    assert [call["x"][0] for call in handler_calls(exported)] == batches
    assert jax.export.deserialize(exported.serialize()).nr_devices == 64


def test_a_layer_past_the_limits_is_refused_when_it_is_lowered():
    x, w = (jax.ShapeDtypeStruct(shape, "float16") for shape in ((1, 2**31, 64), (3, 64, 64)))
    with pytest.raises(ValueError, match="x's shape must be 3 numbers from 1 to 2147483647"):
        lower_for_cuda(jcc.cudnn_conv1d, x, w)


SMALL = Conv((2, 9, 8), (3, 8, 8))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 99}, "has version 99"),
        ({"strides": None}, "attribute 'strides'"),
        ({"x": "wide"}, "attribute 'x'"),
        ({"y": (2, 8, 8)}, "y's size must follow"),
        ({"x": (200, 9, 8), "y": (200, 7, 8)}, "the buffer for x has another shape"),
        ({"dtype": "float64", "result_dtype": "float64"}, "another shape or dtype"),
        ({"workspace_bytes": 2**30}, "workspace buffer is smaller"),
        ({"operands": 1}, "needs 2 operands, not 1"),
        ({"results": 1}, "needs 2 results, not 1"),
    ],
)
def test_a_malformed_call_is_an_error_and_the_next_one_runs(rng, change, message):
    x, w, y = tensors(rng, SMALL, "float16")

    def call(operands=2, results=2, **changes):
        attributes = attributes_of(SMALL, "fprop", "float16", autotune=0) | changes
        encoded = {k: encode(v) for k, v in attributes.items() if v is not None}
        handler = jax.ffi.ffi_call(TARGET, (y, np.zeros(12345, "uint8"))[:results])
        return np.asarray(handler(*(x, w.transpose(2, 0, 1))[:operands], **encoded)[0])

    with pytest.raises(Exception, match=message):
        call(**change)
    assert_close(call(), SMALL.forward(x, w))
