"""Checks of arguments, with errors that name the value, the cause and the remedy."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

MOST_ROWS = 2**31 - 1  # a table's length is an int32 too, since it stands for no row

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")


def with_default_promotion(fn: Callable[_Args, _Result]) -> Callable[_Args, _Result]:
    """For each way into the library. A user's strict promotion is meant for the user's code, not for ours."""

    @functools.wraps(fn)
    def wrapped(*args: _Args.args, **kwargs: _Args.kwargs) -> _Result:
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return fn(*args, **kwargs)

    return wrapped


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"`{name}` is {value!r}. Pass True or False.")


def check_range(name: str, value: Any, low: float, high: float = math.inf, *, below: bool = False) -> None:
    """Checks `low <= value <= high`, or `< high` with `below`. A traced value cannot be checked."""
    if isinstance(value, jax.core.Tracer):
        return
    if callable(value) or value is None or isinstance(value, str) or np.ndim(value):
        raise TypeError(
            f"`{name}` is {value!r}, but must be a number. To schedule it, use `optax.inject_hyperparams`."
        )
    number = float(value)
    if not (low <= number <= high and math.isfinite(number)) or (below and number == high):
        allowed = (
            f"in [{low}, {high}{')' if below else ']'}" if high < math.inf else f"finite and at least {low}"
        )
        negative = ", which is negative" if number < 0 else ""
        raise ValueError(f"`{name}` is {value}{negative}. It must be {allowed}.")


def check_whole(name: str, value: Any) -> None:
    if not isinstance(value, jax.core.Tracer) and value != int(value):
        raise ValueError(
            f"`{name}` is {value}, but must be a whole number. Round it, say to {round(float(value))}."
        )


def check_table_length(what: str, rows: int) -> None:
    if rows > MOST_ROWS:
        raise ValueError(
            f"{what} has {rows:,} rows. Ids are int32, so the limit is 2**31 - 1 = {MOST_ROWS:,}. Split it "
            "into several tables, or hash the ids into fewer rows."
        )


def check_loss_fn(loss_fn: Any, first: str = "params") -> None:
    if not callable(loss_fn):
        raise TypeError(f"`loss_fn` is {loss_fn!r}. Pass the function `loss_fn({first}, batch)`.")
    try:
        signature = inspect.signature(loss_fn, follow_wrapped=False)  # a wrapper may supply arguments
    except (TypeError, ValueError):  # some callables have none
        return
    try:
        signature.bind("params", "batch")
    except TypeError as error:
        raise TypeError(
            f"`loss_fn` takes {signature}, but K-FAC calls `loss_fn({first}, batch)`: {error}. "
            "Put its other inputs, such as labels and dropout keys, into the batch, which is any pytree."
        ) from None


def check_same_shapes(
    expected: Mapping[str, Any], found: Mapping[str, Any], what: str, reference: str, remedy: str = ""
) -> None:
    """Compares two trees, given as shapes by path."""
    problems = [f"{name!r} is missing" for name in expected if name not in found]
    problems += [f"{name!r} is unexpected" for name in found if name not in expected]
    problems += [
        f"{name!r} has shape {found[name]}, not {shape}"
        for name, shape in expected.items()
        if found.get(name, shape) != shape
    ]
    if problems:
        listed = "; ".join(problems[:5]) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")
        raise ValueError(
            f"The tree of {what} is unlike {reference}: {listed}. Pass one of the same structure and shapes. "
            f"{remedy}".rstrip()
        )
