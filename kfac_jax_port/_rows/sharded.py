"""Exchanging the rows of tables whose sharding is known, in one `shard_map`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from kfac_jax_port._placement import Spread, axis_names
from kfac_jax_port._rows import exchange
from kfac_jax_port._rows.exchange import Arrays, Axes


def access_rows(how: str, spread: Spread, spec: PartitionSpec, *operands: Arrays) -> list[jax.Array]:
    """Reads or writes rows, given the tables, each one's ids and, unless `how` is "take", its rows.

    The ids are split over every axis that splits no column, and travel along the axes that split the rows.
    """
    mesh, (first, *columns) = spread.mesh, spec
    owning, by_column = axis_names(first), [axis for column in columns for axis in axis_names(column)]
    sharing = tuple(axis for axis in mesh.axis_names if axis not in by_column)
    copying = tuple(axis for axis in sharing if axis not in owning and mesh.shape[axis] > 1)
    ids, rows = PartitionSpec(sharing or None), PartitionSpec(sharing or None, *columns)

    def on_one_device(shards: Arrays, ids: Arrays, *rows: Arrays) -> list[jax.Array]:
        if how == "take":
            return exchange.take(shards, ids, exchange.Owners(owning))
        return _write(how, owning, copying, shards, ids, *rows)

    given: Any = (spec, ids) if how == "take" else (spec, ids, rows)
    result = rows if how == "take" else spec
    return jax.shard_map(on_one_device, mesh=mesh, in_specs=given, out_specs=result, check_vma=False)(
        *operands
    )


def _write(how: str, owning: Axes, copying: Axes, *shares: Arrays) -> list[jax.Array]:
    """Every copy of a row must get all that is written to it. For a short table, sums are less to send."""

    def result_or_operands(shard: jax.Array, ids: jax.Array, rows: jax.Array) -> Any:
        if how == "add" and copying and len(shard) <= len(ids) * jax.lax.axis_size(copying):
            return shard + jax.lax.psum(exchange.add(jnp.zeros_like(shard), ids, rows, owning), copying)
        if copying:
            return shard, *jax.lax.all_gather((ids, rows), copying, tiled=True)
        if how == "add" and len(shard) * jax.lax.axis_size(owning) <= len(ids):
            return exchange.add(shard, ids, rows, owning)
        return shard, ids, rows

    return exchange.completed(how, exchange.Owners(owning), [*map(result_or_operands, *shares)])
