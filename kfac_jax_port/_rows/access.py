"""Reading and writing rows of a table, in place and wherever it lies. Ids out of range do nothing."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _placement as placement


def integers(name: str, ids: Any) -> jax.Array:
    """`ids` as an array. JAX would cut NumPy's to their low 32 bits; here a huge one stays out of range."""
    if not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ids)):
        ids = np.asarray(ids)
        if ids.size == 0 or (ids.dtype.kind in "iu" and ids.dtype.itemsize > 4):
            ids = ids.clip(-(2**31), 2**31 - 1).astype(np.int32)
    array = jnp.asarray(ids)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"`{name}` has dtype {array.dtype}, but must be integers. Cast them to int32.")
    return array


def widen(ids: Any, num_rows: int) -> jax.Array:
    """Ids of any integer type as int32, with `num_rows` in place of those out of range."""
    ids = integers("ids", ids)
    inside = ids >= 0
    if jnp.iinfo(ids.dtype).max >= num_rows:
        inside &= ids < num_rows
    return jnp.where(inside, ids.astype(jnp.int32), num_rows)


def _take(table: jax.Array, ids: jax.Array) -> jax.Array:
    def gather(table: jax.Array, ids: jax.Array) -> jax.Array:
        return table.at[ids].get(mode="promise_in_bounds", wrap_negative_indices=False)

    # The bounds are checked here, since JAX cannot lower its own check for a table on the host.
    inside = (ids >= 0) & (ids < len(table))
    rows = placement.in_memory_of(table, gather, jnp.where(inside, ids, 0), fetch=True)
    return jnp.where(inside.reshape(*ids.shape, *[1] * (table.ndim - 1)), rows, 0)


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with zeros for ids out of range. The rows are sharded like the ids."""
    specs = jax.sharding.PartitionSpec(*placement.spec_of(ids))
    return placement.auto_sharded(_take, table, ids, specs=specs)


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, *, add: bool) -> jax.Array:
    """The table with `rows` added at `ids`, or put there."""

    def scatter(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        at = table.at[ids]
        return (at.add if add else at.set)(rows, mode="drop", wrap_negative_indices=False)

    def write(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        rows = placement.replicate(rows.astype(table.dtype))
        return placement.in_memory_of(table, scatter, placement.replicate(ids), rows, fetch=False)

    return placement.auto_sharded(write, table, ids, rows, specs=placement.spec_of(table))
