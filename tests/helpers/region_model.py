"""What a region's attribute means. It shares no code with the package, and runs in NumPy or JAX."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from .cell_model import cell_operations, other_shape


def _operations(xp):
    functions = special if xp is np else jax.scipy.special
    same = ["sign", "abs", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos"]
    return {name: getattr(xp, name) for name in same} | {
        "add": xp.add, "sub": xp.subtract, "mul": xp.multiply, "div": xp.divide, "neg": xp.negative,
        "max": xp.maximum, "min": xp.minimum, "pow": xp.power, "rsqrt": lambda a: 1 / xp.sqrt(a),
        "logistic": functions.expit, "erf": functions.erf, "erfc": functions.erfc,
        "eq": xp.equal, "ne": xp.not_equal, "lt": xp.less, "le": xp.less_equal,
        "gt": xp.greater, "ge": xp.greater_equal,
        "and": xp.logical_and, "or": xp.logical_or, "not": xp.logical_not,
        "select_n": lambda which, a, b: xp.where(which != 0, b, a),
    }  # fmt: skip


def lines_of(attributes):
    return [line.split() for line in attributes.get("region", "").split(";") if line]


def operand_types(attributes, shape):
    rows = attributes.get("operand_rows")
    shapes = {"whole": tuple(shape), "channel": (shape[-1],), "row": (rows, shape[-1])}
    shapes["bits"] = (*shape[:-1], shape[-1] // 8)
    shapes |= dict.fromkeys(("pooled", "spread", "folded"), other_shape(attributes, shape))
    return [(shapes[w[0]], jnp.dtype(w[1])) for w in lines_of(attributes) if w[0] in shapes]


def run_region(attributes, shape, dtype, source, operands, xp=np, stored=()):
    """The stores, and then the sums. NumPy computes in float64, and JAX in float32 or more.

    If the values that a kernel has `stored` are given, the instructions after them read those."""
    wide = np.float64 if xp is np else jnp.promote_types(dtype, "float32")
    lines, given = lines_of(attributes), iter(operands)
    operations = _operations(xp) | cell_operations(attributes, shape, xp)
    stores = [int(words[1]) for words in lines if words[0] == "store"]
    values, results, own = [], [], {}

    def filled(value):
        has_positions = value.ndim == len(shape) and (
            "windows" in attributes or "halos" in attributes
        )
        return xp.broadcast_to(value, (*(value.shape if has_positions else shape)[:-1], shape[-1]))

    for name, *words in lines:
        if name == "store":
            results.append(own[int(words[0])])
        elif name in ("sum", "moments"):
            terms = filled(values[int(words[0])]).reshape(attributes["sum_rows"], -1, shape[-1])
            mean = terms.mean(1, keepdims=True)
            rounded = mean.astype("float32") if xp is np else mean
            remainder = (terms - rounded).mean(1, keepdims=True)
            moments = [rounded[:, 0], ((terms - rounded - remainder) ** 2).mean(1), remainder[:, 0]]
            results += [terms.sum(1)] if name == "sum" else moments
        else:
            if name == "input":
                value = source
            elif name == "constant":
                value = xp.asarray(float.fromhex(words[0]), wide)
            elif name == "row":
                rows = next(given).reshape(attributes["operand_rows"], *[1] * (len(shape) - 2), -1)
                value = xp.repeat(rows, shape[0] // len(rows), 0)
            elif name == "channel":
                value = next(given).reshape(*[1] * (len(shape) - 1), -1)
            elif name in ("whole", "pooled"):
                value = next(given)
            elif name == "bits":
                places = np.arange(shape[-1]).reshape(*[1] * (len(shape) - 1), -1) % 8
                value = xp.repeat(next(given), 8, -1) >> places.astype("int8") & 1
            elif name == "pack":
                mask = filled(values[int(words[0])] != 0).reshape(*shape[:-1], -1, 8)
                value = sum(mask[..., i].astype("int32") << i for i in range(8)).astype("int8")
            elif name in ("spread", "folded"):
                value = operations[name](
                    next(given).astype(wide), *(values[-1:] if name == "spread" else [])
                )
            else:
                with np.errstate(all="ignore"):
                    value = operations[name](*(values[int(word)] for word in words))
            if len(values) in stores:
                value = value if name == "pack" else filled(value)
                value = value.astype("int8" if name in ("window_winner", "pack") else dtype)
                own[len(values)] = value if xp is np else jax.lax.optimization_barrier(value)
                value = stored[stores.index(len(values))] if stored else own[len(values)]
            values.append(value.astype(wide))
    return results
