"""The command line: its arguments, and which command they start."""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

import jax

from .._api.activations import NAMES
from .._conv.plan import NATIVE_DTYPES
from .._launcher import launch
from .._runtime.options import Options, current_options, options
from .._version import __version__
from . import cache, check, reports, values
from .layer import Layer

_PROGRAM = "python -m jax_cudnn_conv"
_EXAMPLES = f"""examples:
  {_PROGRAM} layer 128,56,56,96 7,7,1,96 --groups 96
  {_PROGRAM} layer 32,3,224,224 64,3,7,7 --layout NCHW --strides 2 --padding 3
  {_PROGRAM} layer 16,64,64,256 2,2,128,256 --transposed --strides 2
  {_PROGRAM} layer 8,4096,512 4,1,512 --groups 512 --padding CAUSAL --activation silu
"""


def _add_layer_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("x", type=values.shape, help="the input's shape, with one batch axis")
    add("w", type=values.shape, help="the kernel's shape: HWIO, or OIHW with --layout NCHW")

    add = parser.add_argument_group("the layer, as in cudnn_conv2d").add_argument
    add("--dtype", type=values.dtype, help=f"{', '.join(NATIVE_DTYPES)} (default: {Layer.dtype})")
    add("--layout", type=values.layout, help="NHWC (the default) or NCHW, at any rank")
    add("--strides", type=values.per_axis, metavar="N[,N]")
    add("--padding", type=values.padding, help="SAME (the default), VALID, 3 or 0:1,0:1")
    add("--dilation", type=values.per_axis, metavar="N[,N]")
    add("--upsample", type=values.per_axis, metavar="N[,N]", help="repeat x's positions first")
    add("--groups", type=int, metavar="N")
    add("--transposed", action="store_true", help="as in cudnn_conv_transpose2d: O is x's channels")
    add("--output-padding", type=values.per_axis, metavar="N[,N]", help="of a transposed layer")
    add("--precision", type=values.precision, help="default, or highest, which forbids TF32")
    add("--bias", action="store_true", help="add a bias in the forward pass")
    add("--residual", action="store_true", help="likewise, a residual")
    add("--activation", type=values.activation, metavar="NAME", help=f"one of {', '.join(NAMES)}")

    _add_options(parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    """The parser must suppress its defaults, as `Options` has them."""
    add = parser.add_argument_group("the library's options").add_argument
    add("--engine", type=values.engine, help="auto, cudnn, kernel, or a name that layer printed")
    add(
        "--workspace-limit", type=values.byte_count, metavar="BYTES", help="for a pass, as in 64MiB"
    )
    add("--deterministic", action="store_true", help="choose by rule, and avoid atomics")
    add("--no-autotune", dest="autotune", action="store_false", help="take the first good engine")
    add("--no-rewrites", dest="rewrites", action="store_false", help="keep each layer's shape")
    add("--no-fusion", dest="fusion", action="store_false", help="leave the bias and so on to XLA")
    add("--no-norms", dest="norms", action="store_false", help="leave sums and pooling to XLA")
    add("--cache-dir", metavar="PATH", help="where tuning results are kept")
    add("--no-cache", dest="cache_dir", action="store_const", const=None, help="tune afresh")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--report", action="store_true", help="end by saying what was accelerated, and what not")
    add("--compute-dtype", type=values.compute_dtype, help="bfloat16, for mixed precision")
    add("--fallback", type=values.fallback, help="error, to refuse XLA's convolution")
    add("-m", dest="module", nargs=argparse.REMAINDER, help="a module, and its arguments")
    add("script", nargs=argparse.REMAINDER, help="a script, and its arguments")
    _add_options(parser)


def _fields(cls: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    return {f.name: arguments[f.name] for f in dataclasses.fields(cls) if f.name in arguments}


def _run_layer(parser: argparse.ArgumentParser, arguments: dict[str, Any]) -> int:
    layer, changes = Layer(**_fields(Layer, arguments)), _fields(Options, arguments)
    with jax.enable_x64(layer.dtype == "float64"):
        try:
            current_options().updated(changes)
            layer.check()
        except (TypeError, ValueError) as error:
            parser.exit(2, f"{parser.prog}: error: {error}\n")
        with options(**changes):
            return reports.one_layer(layer)


def _run_script(parser: argparse.ArgumentParser, arguments: dict[str, Any]) -> NoReturn:
    # argparse gives whatever follows a "--" to the script, even after -m.
    module, rest = arguments.get("module"), arguments.get("script", [])
    if not (rest if module is None else module):
        parser.error("name a script, or a module after -m")
    changes = _fields(Options, arguments)
    try:
        chosen = current_options().updated(changes)
    except ValueError as error:
        parser.error(str(error))
    command = rest if module is None else ["-m", *module, *rest]
    # As the options hold them, since a worker may start in another directory.
    launch(command, {name: getattr(chosen, name) for name in changes}, "report" in arguments)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog=_PROGRAM,
        description="Without a command, prints the versions in use, then checks and times a few "
        "real layers beside jax.lax. The exit status is 1 if a result differs from lax's.",
    )
    parser.add_argument("--version", action="version", version=f"jax_cudnn_conv {__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    run_parser = commands.add_parser(
        "run",
        help="run a script with every convolution accelerated",
        description="Runs an unedited script as python would, with every convolution accelerated, "
        "in its workers too. Our flags go before the script, and its own after it.",
        usage="%(prog)s [flags] (script | -m module) [its arguments]",
        argument_default=argparse.SUPPRESS,
    )
    _add_run_arguments(run_parser)
    layer_parser = commands.add_parser(
        "layer",
        help="check and time your own layer, and list the engines that were tried",
        description="Runs a layer's three passes beside jax.lax, on random data.\n"
        "The output has all that a bug report needs.",
        epilog=_EXAMPLES,
        argument_default=argparse.SUPPRESS,  # `Layer` and `Options` have the defaults.
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    _add_layer_arguments(layer_parser)
    add = commands.add_parser(
        "check",
        help="test drawn layers and norms on this GPU, and print a report to paste",
        description="Runs layers and norms of many kinds through accelerate, with all gradients, "
        "and compares them with plain JAX on the CPU. The exit status is 0 if all agree.",
    ).add_argument
    add("--minutes", type=values.minutes, default=3.0, help="how long to go on (default: 3)")
    add("--cases", type=values.at_least(1), metavar="N", help="run so many, however long they take")
    add("--seed", type=values.at_least(0), default=0, help="of the first case (default: 0)")
    cache_parser = commands.add_parser(
        "cache",
        help="show or clear the tuning cache",
        description="Shows or clears the tuning cache. Other files beside it are left alone.",
    )
    cache_parser.add_argument(
        "action",
        nargs="?",
        type=values.one_of(("show", "clear")),
        default="show",
        help="show or clear",
    )
    cache_parser.add_argument(
        "--dir", default=current_options().cache_dir, help="(default: %(default)s)"
    )

    arguments, rest = parser.parse_known_args(argv)
    if rest:
        is_number = rest[0][:1].isdigit()
        hint = ' A value with spaces needs quotes, as in "8 32 32 64".' if is_number else ""
        parser.error(f"unrecognized arguments: {' '.join(rest)}.{hint}")
    try:
        if arguments.command == "run":
            _run_script(run_parser, vars(arguments))
        if arguments.command == "cache":
            return cache.run(arguments.action, arguments.dir)
        if arguments.command == "check":
            return check.run(arguments.seed, arguments.minutes, arguments.cases)
        if arguments.command == "layer":
            return _run_layer(layer_parser, vars(arguments))
        return reports.sample_layers()
    except (OSError, RuntimeError) as error:  # XLA's and the handler's are RuntimeErrors.
        print(f"{_PROGRAM}: error: {error}", file=sys.stderr)
        return 1
