"""Room in the factors for new rows and columns."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from .. import _placement as placement
from .._checks import with_default_promotion
from ._factors import (
    Factors,
    beside,
    check_tables_fit,
    checked_sizes,
    overhangs,
    padded_height,
    random_table,
    tables,
)
from ._format import holding, record_of
from ._objective import grown_record


@with_default_promotion
def grow(factors: Factors, shape: tuple[int, int], *, key: jax.Array | None = None) -> Factors:
    """The factors for a larger matrix, whose new rows and columns come after the old ones.

    Every old factor keeps its bits, and each table its dtype and sharding. Solve for the new factors alone
    with `update_rows` and `update_cols`, or for all with `fit(..., start=grown)`. A sweep gives a small start
    to new rows that have only new columns, and later sweeps fit them.

    Args:
        factors: the model so far.
        shape: the larger matrix's.
        key: without it the new factors are zeros, which change no score. With it they are random, as from
            `init`. The zeros that fill up a sharded table count as old factors.

    Examples:
        >>> from kfac_jax_port import wals
        >>> grown = wals.grow(wals.Factors(jnp.array([[1.0, 2.0]]), jnp.array([[3.0, 4.0]])), (2, 1))
        >>> grown.rows.tolist(), grown.cols.tolist()
        ([[1.0, 2.0], [0.0, 0.0]], [[3.0, 4.0]])
    """
    old, sizes = tables(factors, (None, None)), checked_sizes(shape)
    if any(isinstance(x, jax.core.Tracer) for x in (*old, key)):
        raise TypeError(
            "The factors or the key are traced, and grow needs their values. Call it outside jit."
        )
    grown = []
    for axis, (name, table, size) in enumerate(zip(("rows", "cols"), old, sizes, strict=True)):
        if overhangs(table, size):
            raise ValueError(
                f"factors.{name} has {len(table)} factors, and shape {sizes} has {size} {name}. "
                "Factors only grow: pass the shape of the whole matrix, old and new."
            )
        if size > len(table):
            sharding = table.sharding if isinstance(table.sharding, NamedSharding) else None
            check_tables_fit(sizes, table.shape[1], table.dtype, sharding)
            fresh = (
                None if key is None else random_table(key, axis, size, table.shape[1], table.dtype, sharding)
            )
            extend = jax.jit(_extended, static_argnums=0, out_shardings=sharding)
            table = extend(padded_height(size, sharding), table, fresh)
        grown.append(table)
    rows, cols = grown
    if (record := record_of(factors.version)) is not None:
        record = beside(cols, grown_record(record, (len(rows), len(cols))))
    return Factors(rows, cols, holding(factors.version, record))


def _extended(height: int, table: jax.Array, fresh: Any) -> jax.Array:
    def extend(table: jax.Array, fresh: Any) -> jax.Array:
        padded = jnp.pad(table, ((0, height - len(table)), (0, 0)))
        if fresh is None:
            return padded
        bits = f"uint{8 * table.dtype.itemsize}"  # choosing between floats may flush a subnormal to zero
        is_old = jnp.arange(height)[:, None] < len(table)
        return jnp.where(is_old, padded.view(bits), fresh.view(bits)).view(table.dtype)

    return placement.auto_sharded(extend, table, fresh, specs=placement.spec_of(table))
