"""The objective on one side of a problem: what that states, and for the rest what the factors carry."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .. import _placement as placement
from ._layout import Side
from ._objective import DEFAULTS, Objective, Record, read

SLACK = 1e-6  # of the unobserved weight: a total weight of 0 may be rounded to as far below it


class Terms(NamedTuple):
    unobserved_weight: jax.Array  # NaN if a cell's total weight is negative, which cannot raise under `jit`
    ridge: jax.Array  # [rows], each row's λ
    mean_weights: jax.Array  # [rows], over all of a row's cells
    scales: tuple[Any, Any]  # the carried weights of rows and of columns, which the side's lack; or None


def objective_of(side: Side, record: Record | None, new_rows: bool = False) -> Objective:
    """In the side's orientation. With `new_rows`, its rows are not the model's."""
    sizes = None if new_rows else side.shape[0], side.shape[1]
    unfitted = DEFAULTS._replace(regularization=side.default_regularization)
    carried = read(record, sizes[::-1] if side.transposed else sizes, unfitted)
    return side.stated.over(carried.transposed if side.transposed else carried)


def terms_of(side: Side, record: Record | None, new_rows: bool = False) -> Terms:
    objective, dtype = objective_of(side, record, new_rows), side.values.dtype
    rows, cols = scales = _scales(side, record, objective)
    gains = side.gains
    if cols is not None:
        gains = lax.cond((cols == cols[0]).all(), lambda: cols[0] * side.gains, lambda: _gains(side, cols))
    unobserved = jnp.asarray(objective.unobserved_weight, dtype)
    if side.has_negative_weights:
        unobserved = jnp.where(_least_gain(side, *scales) < -unobserved * (1 + SLACK), jnp.nan, unobserved)
    totals = jnp.maximum(unobserved * side.shape[1] + (gains if rows is None else rows * gains), 0)
    ridge = objective.regularization * totals**objective.frequency_exponent
    return Terms(unobserved, ridge, totals / side.shape[1], scales)


def check_weights(side: Side, record: Record | None, new_rows: bool = False) -> None:
    """Whether a negative entry weight is too low can depend on options that only the factors know."""
    if side.has_negative_weights:
        unobserved, least = _extremes(side, record, new_rows)
        if not isinstance(least, jax.core.Tracer):
            check_least_gain(float(unobserved), float(least))


def check_least_gain(unobserved: float, least: float, where: str = "an entry") -> None:
    if least < -unobserved * (1 + SLACK):
        raise ValueError(
            f"entry_weights gives {where} the total weight {unobserved + least:.6g}: unobserved_weight "
            f"{unobserved:.6g}, and {least:.6g} of its own. No total may be negative, so raise one of the "
            "two. For implicit's negative confidences c, store a zero in the matrix and pass abs(c) - 1."
        )


@functools.partial(jax.jit, static_argnums=2)
def _extremes(side: Side, record: Record | None, new_rows: bool) -> tuple[jax.Array, jax.Array]:
    def extremes(side: Side, record: Record | None) -> tuple[jax.Array, jax.Array]:
        objective = objective_of(side, record, new_rows)
        return jnp.asarray(objective.unobserved_weight), _least_gain(side, *_scales(side, record, objective))

    return placement.auto_sharded(extremes, side, record)


def _scales(side: Side, record: Record | None, objective: Objective) -> tuple[Any, Any]:
    rows, cols = (
        None if record is None or stated is not None else jnp.broadcast_to(x, size).astype(side.values.dtype)
        for stated, x, size in zip(side.stated[3:], objective[3:], side.shape, strict=True)
    )
    return rows, cols


def _least_gain(side: Side, rows: Any, cols: Any) -> jax.Array:
    gains = side.weights if cols is None else side.weights * cols[side.columns]
    return (gains if rows is None else gains * rows.at[side.owners].get(mode="clip")[:, None]).min()


def _gains(side: Side, cols: jax.Array) -> jax.Array:
    """`side.gains` under these weights of the columns, a chunk at a time. The last chunk's worth is empty."""

    def add(index: jax.Array, gains: jax.Array) -> jax.Array:
        owners, columns, weights = (
            lax.dynamic_slice_in_dim(x, index * side.chunk_tiles, side.chunk_tiles)
            for x in (side.owners, side.columns, side.weights)
        )
        return gains.at[owners].add((weights * cols[columns]).sum(1), mode="drop")

    return lax.fori_loop(0, len(side.owners) // side.chunk_tiles, add, jnp.zeros_like(side.gains))
