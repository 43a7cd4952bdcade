"""Checks and conversions of the numbers and ids that users pass in."""

import math
import numbers
from collections.abc import Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def count(name: str, value: Any, least: int) -> int:
    """`value` as a Python integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def non_negative(name: str, value: Any, length: int | None = None) -> Any:
    """A finite float that is not negative or, given `length`, either that or a vector of them."""
    if isinstance(value, (int, float)) and 0 <= value < math.inf:
        return float(value)
    array = np.array(value, np.float64)
    if array.shape not in ((), (length,)):
        wanted = "a scalar" if length is None else f"a scalar or a vector of length {length}"
        raise ValueError(f"{name} has shape {array.shape}; pass {wanted}.")
    bad = ~(np.isfinite(array) & (array >= 0))
    if bad.any():
        raise ValueError(f"{name} holds {array[bad][0]}; it must be finite and not negative.")
    return array if array.ndim else float(array)


def batch_ids(name: str, ids: Any, size: int) -> jax.Array | None:
    """A minibatch's ids as int32, with -1 for padding. A traced id out of range counts as padding."""
    return None if ids is None else jnp.asarray(_checked_ids(name, _as_array(ids), size), jnp.int32)


def one_or_more_ids(ids: Any, size: int, hint: str = "") -> tuple[Any, bool]:
    """`ids` as a checked vector, and whether it was a scalar."""
    ids = _as_array(ids)
    if ids.ndim > 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise TypeError(
            f"ids must be a vector of integers, or one integer; got {ids.dtype} of shape {ids.shape}.{hint}"
        )
    if isinstance(ids, np.ndarray) and ids.ndim == 0 and not 0 <= ids < size:
        raise ValueError(f"ids is {ids}, which is no row's id; they run from 0 to {size - 1}.")
    return _checked_ids("ids", ids.reshape(-1), size).astype(np.int32), ids.ndim == 0


def candidate_mask(allowed: Any, banned: Any, size: int) -> Any:
    """Which columns are allowed and not banned, or None if there is no filter."""
    candidates = None if allowed is None else _column_mask("allowed", allowed, size)
    if banned is None:
        return candidates
    others = ~_column_mask("banned", banned, size)
    return others if candidates is None else candidates & others


def _column_mask(name: str, columns: Any, size: int) -> Any:
    """A boolean vector, from one or from ids. So filters of all lengths share compiled code."""
    columns = _as_array(list(columns) if isinstance(columns, Set) else columns)
    if columns.ndim > 1 or (columns.size and columns.dtype.kind not in "biu"):
        raise TypeError(
            f"{name} must be column ids or a boolean mask, the same for all rows; got {columns.dtype} of "
            f"shape {columns.shape}. To leave out different columns for each row, store them in seen."
        )
    if columns.dtype == bool:
        if columns.shape != (size,):
            raise ValueError(
                f"{name} is a mask of shape {columns.shape}; give it one value for each of {size} columns."
            )
        return columns
    ids = _checked_ids(name, columns.reshape(-1), size).astype(np.int32)
    if isinstance(ids, jax.core.Tracer):
        return jnp.zeros(size, bool).at[ids].set(True, mode="drop", wrap_negative_indices=False)
    return np.bincount(ids[ids >= 0], minlength=size) > 0


def _as_array(value: Any) -> Any:
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)


def _checked_ids(name: str, ids: Any, size: int) -> Any:
    if ids.ndim != 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a vector of integers; got {ids.dtype} of shape {ids.shape}.")
    if isinstance(ids, np.ndarray) and (bad := ids[(ids < -1) | (ids >= size)]).size:
        raise ValueError(f"{name} holds {bad[0]}; ids run from 0 to {size - 1}, and -1 is padding.")
    if isinstance(ids, jax.core.Tracer) and ids.dtype.itemsize > 4:  # a cast would keep the low bits
        ids = jnp.where((ids >= 0) & (ids < size), ids.astype(jnp.int32), -1)
    return ids
