"""The call that `compare` was given, as a pure function of arrays, and the programs to time."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxprs_in_params

from ..._conv.primitives import is_convolution
from ..._runtime.jax_private import is_backward, opened
from ..._runtime.marks import options_of
from ..._runtime.options import OPTIONS_KEY, current_options
from ..tracing import Place, trace_call
from .differences import Label

Function = Callable[..., list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    around: Callable[[Function], Function]  # Makes it of the plain or the accelerated function.
    arguments: Sequence[Any]
    labels: Sequence[Label]  # Of its results.


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


def _is_ours(equation: Any) -> bool:
    return is_convolution(equation.primitive) and options_of(equation) is not None


def _is_mixed(equation: Any) -> bool:
    options = (equation.ctx.xla_metadata or {}).get(OPTIONS_KEY)
    return bool(options and options.compute_dtype)


def _has(jaxpr: Jaxpr, is_wanted: Callable[[Any], bool]) -> bool:
    return any(
        is_wanted(equation) or any(_has(j, is_wanted) for j in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def _drawn(rng: np.random.Generator, like: Any, is_parameter: bool) -> jax.Array:
    """A random array. Parameters are drawn so as to keep activations near 1, and variances
    positive."""
    shape = like.shape
    if jnp.issubdtype(like.dtype, jax.dtypes.prng_key):
        keys = jax.random.split(jax.random.key(0, dtype=like.dtype), shape)
        return jax.device_put(keys, like.sharding)
    values = np.zeros(shape)
    if _is_inexact(like):
        is_vector = sum(size > 1 for size in shape) < 2
        values = rng.uniform(0.5, 1, shape) if is_vector else rng.standard_normal(shape, "float32")
        if is_parameter and not is_vector:
            values /= math.sqrt(max(values.size, 1) / max(shape[0], shape[-1], 1))
    return jax.device_put(values.astype(like.dtype), like.sharding)


def _parameters(places: Sequence[Place], arrays: Sequence[Any]) -> list[int]:
    """Training takes no gradient for the data, where we would gain much over XLA."""
    inexact = [i for i, value in enumerate(arrays) if _is_inexact(value)]
    owners = [places[i].owner for i in inexact if places[i].within or places[i].owner == "fn"]
    return [i for i in inexact if not owners or places[i].owner == owners[0]]


def _holds_parameters(places: Sequence[Place], constants: Sequence[Any]) -> bool:
    """Whether they seem to be among the function's constants, as a Keras model's are."""
    is_bare = not any(place.within or place.owner == "fn" for place in places)
    return is_bare and sum(map(_is_weight, constants)) > len(places)


def _is_weight(constant: Any) -> bool:
    return not isinstance(constant, jax.Ref) and _is_inexact(jax.typeof(constant))


class Subject:
    def __init__(self, fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        traced = trace_call(fn, args, kwargs)
        self.jaxpr, self._constants = opened(traced.jaxpr)
        if any(isinstance(value, jax.core.Tracer) for value in (*traced.arrays, *self._constants)):
            raise TypeError("compare: it runs the function, so it cannot be called under a trace.")
        results: list[Any] = [atom.aval for atom in self.jaxpr.outvars]
        self._kept = [i for i, aval in enumerate(results) if _is_inexact(aval) and aval.size]
        if not self._kept:
            raise ValueError("compare: the function computes no floating-point array to compare.")

        given, places = [*traced.arrays], [*traced.places]
        types = [var.aval for var in self.jaxpr.invars]
        self._lifted: list[int] = []  # The constants that follow the arguments.
        if _holds_parameters(places, self._constants):
            self._lifted = [i for i, value in enumerate(self._constants) if _is_weight(value)]
            given += [self._constants[i] for i in self._lifted]
            types += [jax.typeof(self._constants[i]) for i in self._lifted]
            places += [
                Place("fn", f"{i} of shape {np.shape(self._constants[i])}") for i in self._lifted
            ]
        self._wrt = _parameters(places, types)
        self._rng = np.random.default_rng(0)
        arrays = [
            _drawn(self._rng, value, i in self._wrt)
            if isinstance(value, jax.ShapeDtypeStruct)
            else jnp.asarray(value)
            for i, value in enumerate(given)
        ]
        labels = [Label("results", str(traced.result_places[i]), i) for i in self._kept]
        self.programs = [Program("forward", lambda function: function, arrays, labels)]
        self.parameters, self.notes = "", list[str]()
        is_mixed = current_options().compute_dtype or _has(self.jaxpr, _is_mixed)
        self.compute_dtype = "bfloat16" if is_mixed else None
        if _has(self.jaxpr, _is_ours):
            self.notes.append("The function already uses this library, so its plain run does too.")
        if obstacle := self._add_gradients(places, traced.result_places):
            self.notes.append(f"No gradients were added, as {obstacle}")

    def function(self, *arrays: jax.Array) -> list[jax.Array]:
        # Each run gets references of its own, so the user's keep their values.
        constants = [jax.new_ref(c[...]) if isinstance(c, jax.Ref) else c for c in self._constants]
        count = len(self.jaxpr.invars)
        for i, array in zip(self._lifted, arrays[count:], strict=True):
            constants[i] = array
        results = jax.core.eval_jaxpr(self.jaxpr, constants, *arrays[:count])
        return [results[i] for i in self._kept]

    def _may_move(self, index: int) -> bool:
        """The parameters and the cotangents. The function may test its data for exact values."""
        return index in self._wrt or index >= len(self.programs[-1].arguments)

    def nudged(self, arguments: Sequence[Any]) -> list[Any]:
        """Moves the parameters and cotangents by a last bit of float32. A value that should be zero
        is all rounding, and a reference must not share that with a plain run in its dtype."""
        return [
            a * (1 + jnp.finfo(a.dtype).eps) if self._may_move(i) and a.dtype.itemsize > 2 else a
            for i, a in enumerate(arguments)
        ]

    def perturbed(self, arguments: Sequence[Any], share: float, data_share: float) -> list[Any]:
        """Moves each parameter and cotangent by up to `share` of itself, so that everything rounds
        anew, and each number of the data by up to `data_share`."""

        def moved(array: jax.Array, share: float) -> jax.Array:
            if not share or not _is_inexact(array):
                return array
            values = np.asarray(array) * (1 + self._rng.uniform(-share, share, array.shape))
            sharding = array.sharding if array.committed else None
            return jax.device_put(values.astype(array.dtype), sharding)

        return [
            moved(a, share if self._may_move(i) else data_share) for i, a in enumerate(arguments)
        ]

    def _add_gradients(self, places: Sequence[Place], result_places: Sequence[Place]) -> str:
        """Adds the program with gradients, or else returns why it cannot."""
        (forward,) = self.programs
        shapes = {forward.arguments[i].shape for i in self._wrt} - {()}
        gives_parameters = any(
            getattr(self.jaxpr.outvars[i].aval, "shape", ()) in shapes for i in self._kept
        )
        if gives_parameters and _has(self.jaxpr, is_backward):
            return "the function takes its own."
        returned = [n for n, i in enumerate(self._kept) if result_places[i].owner == "result"]
        if not self._wrt or not returned:
            return "the function takes or returns no floating-point array."
        count = len(forward.arguments)

        def with_gradients(function: Function) -> Function:
            def step(*arguments: jax.Array) -> list[jax.Array]:
                def of_parameters(*parameters: jax.Array) -> Any:
                    given = dict(zip(self._wrt, parameters, strict=True))
                    results = function(*(given.get(i, arguments[i]) for i in range(count)))
                    return [results[n] for n in returned], results

                parameters = [arguments[i] for i in self._wrt]
                _, pullback, results = jax.vjp(of_parameters, *parameters, has_aux=True)
                return [*results, *pullback(list(arguments[count:]))]

            return step

        types = jax.eval_shape(self.function, *forward.arguments)
        arguments = [*forward.arguments, *(_drawn(self._rng, types[n], False) for n in returned)]
        try:
            jax.eval_shape(with_gradients(self.function), *arguments)
        except (NotImplementedError, TypeError, ValueError) as error:
            return f"JAX cannot take them: {error}"
        labels = [*forward.labels, *(Label("gradients", str(places[i]), i) for i in self._wrt)]
        self.programs.insert(0, Program("with gradients", with_gradients, arguments, labels))
        self.parameters = ", ".join(dict.fromkeys(places[i].owner for i in self._wrt))
        return ""
