"""What JAX's primitives do to a known number, and to an axis that holds rows."""

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _primitives as names

CALLS = {*names.CALLS, *names.CUSTOM, "remat"}
# Each result is its operand, as far as rows and zeros go.
MOVES = {*names.UNCHANGED, "real", "conj", "stop_gradient", "psum", "psum_invariant"}
REDUCTIONS = {  # with what an entry is that adds nothing. Zeros add nothing to the largest of sizes
    **{"reduce_sum": 0, "reduce_max": 0, "reduce_or": 0, "reduce_and": 1, "reduce_prod": 1},
    **dict.fromkeys(("reduce_min", "argmax", "argmin")),
}
KEEP_ENTRIES = {"reshape", "transpose", "squeeze", "concatenate", "slice", "split", "rev", "sort"}

_KEEP_ZERO = {
    *("neg", "abs", "sign", "sqrt", "cbrt", "square", "floor", "ceil", "round", "imag", "expm1", "log1p"),
    *("sin", "tan", "asin", "atan", "sinh", "tanh", "asinh", "atanh", "erf", "erf_inv"),
}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne", "lt", "le", "gt", "ge")},
    **{"add_any": np.add, "div": np.divide, "max": np.maximum, "min": np.minimum, "pow": np.power},
    **{"and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "atan2": np.arctan2},
    **{"neg": np.negative, "abs": abs, "sqrt": np.sqrt, "square": np.square, "exp": np.exp, "log": np.log},
    "clamp": lambda low, x, high: min(max(x, low), high),
}
ENTRYWISE = {
    *_KEEP_ZERO,
    *_OPERATORS,
    *("select_n", "integer_pow", "is_finite", "rsqrt", "exp2", "logistic", "cos", "cosh", "acos", "acosh"),
    *("erfc", "lgamma", "digamma", "rem", "nextafter", "complex", "xor", "bitcast_convert_type"),
    *("shift_left", "shift_right_logical", "shift_right_arithmetic"),
}


def is_real(value: Any) -> bool:
    dtype = getattr(value, "dtype", type(value))
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.floating, jnp.integer, jnp.bool_))


def on_numbers(eqn: Any, are_rows: list[bool], with_itself: bool) -> Callable[..., float | None]:
    """An entrywise primitive, on numbers that may be unknown. Those are taken to be finite."""
    name = eqn.primitive.name

    def apply(*numbers: Any) -> float | None:
        if name in _OPERATORS and None not in numbers:
            with np.errstate(all="ignore"):
                result = float(_OPERATORS[name](*map(np.float64, numbers)))
            return None if math.isnan(result) else result
        if name == "is_finite" or (name == "or" and 1 in numbers):
            return 1
        if name in ("eq", "ne") and (with_itself or math.inf in numbers or -math.inf in numbers):
            return float((name == "eq") == with_itself)
        if name in ("max", "min", "clamp"):  # a threshold that is traced lies on the right side of zero
            return 0 if set(itertools.compress(numbers, are_rows)) == {0} else None
        by_first = name in _KEEP_ZERO or name in ("div", "pow", "atan2") or eqn.params.get("y", 0) > 0
        return 0 if (by_first and numbers[0] == 0) or (name in ("mul", "and") and 0 in numbers) else None

    return apply


def axis_after(eqn: Any, shape: tuple[int, ...], axis: int, count: int) -> int | None:
    """Where `count` rows on an operand's `axis` are in the results. None if the primitive may mix them."""
    params, after = eqn.params, eqn.outvars[0].aval.shape if eqn.outvars else ()
    match eqn.primitive.name:
        case "reshape" if params["dimensions"] is None:
            starts = (
                place for place in range(len(after)) if math.prod(after[:place]) == math.prod(shape[:axis])
            )
            return next((place for place in starts if after[place] % max(count, 1) == 0), None)
        case "transpose":
            return params["permutation"].index(axis)
        case "squeeze" if axis not in params["dimensions"]:
            return axis - sum(other < axis for other in params["dimensions"])
        case "stack":
            return axis + (params["axis"] <= axis)
        case "unstack" if axis != params["axis"]:
            return axis - (params["axis"] < axis)
        case "slice" | "dynamic_slice" if after[axis] == shape[axis]:
            return axis
        case "pad" if not any(params["padding_config"][axis]):
            return axis
        case "rev" if axis not in params["dimensions"]:
            return axis
        case "concatenate" | "sort" if axis != params["dimension"]:
            return axis
        case "split" | "top_k" | "cumsum" | "cumprod" | "cummax" | "cummin" if axis != params["axis"]:
            return axis
        case "gather" if shape == eqn.invars[0].aval.shape and params["slice_sizes"][axis] == shape[axis] > 1:
            numbers = params["dimension_numbers"]
            gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
            return numbers.offset_dims[axis - sum(other < axis for other in gone)]
    return None
