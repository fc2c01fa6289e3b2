"""Times what `accelerate` takes in around a convolution: with that pattern, without, and XLA."""

import argparse
import fnmatch
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen

from jax_cudnn_conv import accelerate

from .helpers.report import print_header, print_row
from .helpers.timing import gpu_time

Shape = tuple[int, ...]
_AROUND = ((0, 0), (1, 1), (1, 1), (0, 0))


def _conv(x: jax.Array, w: jax.Array, padding: str = "SAME") -> jax.Array:
    space = "DHW"[5 - x.ndim :]
    return jax.lax.conv_general_dilated(
        x, w, (1,) * len(space), padding, None, None, (f"N{space}C", f"{space}IO", f"N{space}C"),
        x.shape[-1] // w.shape[-2],
    )  # fmt: skip


def _padded(conv: Any, x: jax.Array, w: jax.Array) -> jax.Array:
    return conv(jnp.pad(x, _AROUND), w, "VALID")


def _upsampled(conv: Any, x: jax.Array, w: jax.Array) -> jax.Array:
    grown = (len(x), *(2 * size for size in x.shape[1:-1]), x.shape[-1])
    return conv(jax.image.resize(x, grown, "nearest"), w)


def _embedded(conv: Any, x: jax.Array, w: jax.Array, embedding: jax.Array) -> jax.Array:
    return jax.nn.relu(conv(x, w) + embedding)


def _pooled(window: int, stride: int, _: Any, x: jax.Array) -> jax.Array:
    return linen.max_pool(x, (window,) * (x.ndim - 2), (stride,) * (x.ndim - 2), "SAME")


class Case(NamedTuple):
    function: Callable[..., jax.Array]  # Takes the convolution, and then the arrays.
    shapes: list[Shape]


_X, _W = (32, 64, 64, 128), (3, 3, 128, 128)
CASES = {
    "padded_layer": Case(lambda conv, x, w: conv(x, w), [_X, _W]),
    "pad_and_valid": Case(_padded, [_X, _W]),
    "upsample": Case(_upsampled, [(32, 32, 32, 128), _W]),
    "upsample_small": Case(_upsampled, [(2, 16, 16, 256), (3, 3, 256, 256)]),
    "upsample_to_rgb": Case(_upsampled, [(8, 128, 128, 64), (3, 3, 64, 3)]),
    "upsample_1x1": Case(_upsampled, [(32, 32, 32, 128), (1, 1, 128, 64)]),
    "upsample_depthwise": Case(_upsampled, [(32, 32, 32, 128), (3, 3, 1, 128)]),
    "embedding": Case(_embedded, [_X, _W, (32, 1, 1, 128)]),
    "embedding_small": Case(_embedded, [(256, 8, 8, 128), _W, (256, 1, 1, 128)]),
    "pool_3x3_by_2": Case(partial(_pooled, 3, 2), [(128, 112, 112, 64)]),
    "pool_2x2_by_2": Case(partial(_pooled, 2, 2), [(16, 256, 256, 64)]),
    "pool_3x3_by_1": Case(partial(_pooled, 3, 1), [(128, 28, 28, 256)]),
    "pool_3x3x3_by_2": Case(partial(_pooled, 3, 2), [(8, 32, 56, 56, 64)]),
}


def _alone(x: jax.Array, w: jax.Array, padding: str = "SAME") -> jax.Array:
    """Our convolution, which sees nothing around it."""
    return accelerate(partial(_conv, padding=padding))(x, w)


def _with_gradients(function: Callable[..., jax.Array], dy: jax.Array, *arrays: jax.Array) -> Any:
    y, pullback = jax.vjp(function, *arrays)
    return y, pullback(dy)


def measure(case: Case, with_xla: bool) -> list[str]:
    rng = np.random.default_rng(0)

    def draw(shape: Shape) -> jax.Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32), jnp.bfloat16)

    arrays, plain = [*map(draw, case.shapes)], partial(case.function, _conv)
    dy = draw(jax.eval_shape(plain, *arrays).shape)
    cells = []
    for function in [accelerate(plain), partial(case.function, _alone)] + [plain] * with_xla:
        forward = partial(jax.jit(function), *arrays)
        every = partial(jax.jit(partial(_with_gradients, function)), dy, *arrays)
        cells.append(f"{gpu_time(forward)[0]:.0f} / {gpu_time(every)[0]:.0f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.neighbours", description=__doc__)
    parser.add_argument("cases", nargs="*", default=["*"], help=f"globs of {', '.join(CASES)}")
    parser.add_argument("--no-xla", action="store_true", help="its tuning takes most of the time")
    args = parser.parse_args()
    if unknown := [glob for glob in args.cases if not fnmatch.filter(CASES, glob)]:
        parser.error(f"no case matches {unknown[0]!r}")
    print_header("Case", "Taken in", "The layer alone", *["XLA"] * (not args.no_xla))
    for name, case in CASES.items():
        if any(fnmatch.fnmatch(name, glob) for glob in args.cases):
            print_row(name, *measure(case, not args.no_xla))
    print(f"\nMicroseconds, forward / with gradients. {jax.devices()[0].device_kind}.")


if __name__ == "__main__":
    main()
