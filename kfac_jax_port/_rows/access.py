"""Reading and writing rows of a table, in place and wherever it lies. Ids out of range do nothing."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows import exchange
from kfac_jax_port._rows.merging import first_occurrence
from kfac_jax_port._rows.partitioned import Access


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


def take_rows(table: jax.Array, ids: jax.Array) -> jax.Array:
    """`table[ids]`, with zeros for ids out of range. The rows are sharded like the ids."""
    placement.check_on_device("A table", table)
    spec = placement.known_spec(table)

    def take(table: jax.Array, ids: jax.Array) -> jax.Array:
        if not (ids.size and table.size and (spread := placement.Spread.of(table, ids))):
            return exchange.get(table, ids)
        (rows,) = Access("take", spread, spec)([table], [ids.ravel()])
        return rows.reshape(*ids.shape, *table.shape[1:])

    return placement.auto_sharded(take, table, ids, specs=PartitionSpec(*placement.spec_of(ids)))


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, *, add: bool) -> jax.Array:
    """The table with `rows` added at flat `ids`, or put there."""
    placement.check_on_device("A table", table)
    how, spec = "add" if add else "set", placement.known_spec(table)

    def write(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
        rows = rows.astype(table.dtype)
        if not (rows.size and table.size and (spread := placement.Spread.of(table, ids, rows))):
            return exchange.without_exchange(how, table, ids, rows)
        return Access(how, spread, spec)([table], [ids], [rows])[0]

    return placement.auto_sharded(write, table, ids, rows, specs=placement.spec_of(table))


def by_segment(rows: jax.Array, ids: jax.Array, count: int, how: str = "add") -> jax.Array:
    """`segment_sum`, or with "max" `segment_max`. On a mesh, each device makes its share of the result."""
    if not (spread := placement.Spread.of(rows, ids)) or not (rows.size and count):
        return (jax.ops.segment_sum if how == "add" else jax.ops.segment_max)(rows, ids, count)
    start = jnp.full((spread.padded(count), *rows.shape[1:]), 0 if how == "add" else -jnp.inf, rows.dtype)
    (result,) = Access(how, spread, PartitionSpec(spread.axes))([start], [ids], [rows])
    return result[:count]


def representatives(*keys: jax.Array, bound: int | None = None) -> jax.Array:
    """For each position, one with the same keys: the same for all of those. On one device it is the first."""
    if not (spread := placement.Spread.of(keys)) or not len(keys[0]):
        return first_occurrence(*map(placement.replicate, keys), bound=bound)
    return _elected(spread, keys)


@functools.partial(jax.jit, static_argnums=0)
def _elected(spread: placement.Spread, keys: tuple[jax.Array, ...]) -> jax.Array:
    def own(keys: list[jax.Array], is_real: jax.Array) -> tuple[jax.Array, None]:
        places = jnp.arange(len(is_real), dtype=jnp.int32)
        device, place = exchange.elect(keys, places, is_real, spread.axes)
        return device * len(places) + place, None

    length = len(keys[0])
    return spread.map(own, [*map(spread.pad, keys)], spread.pad(jnp.ones(length, bool)))[0][:length]


def takes_whole_rows(shape: tuple[int, ...], params: Any) -> bool:
    """Whether each slice of a `gather` with these `params` is one row."""
    numbers = params["dimension_numbers"]
    is_indexed = 0 in numbers.start_index_map and not numbers.operand_batching_dims
    return is_indexed and tuple(params["slice_sizes"]) == (1, *shape[1:])


def gathered_by(take: Callable[..., jax.Array], table: Any, indices: jax.Array, params: Any) -> jax.Array:
    """Such a `gather`, from a function of flat ids."""
    numbers, row = params["dimension_numbers"], table.shape[1:]
    starts = dict(zip(numbers.start_index_map, jnp.unstack(indices, axis=-1), strict=True))
    start, length = starts.pop(0), table.shape[0]
    ids = widen(start, length)
    inside = functools.reduce(jnp.logical_and, [x == 0 for x in starts.values()], ids < length)
    rows = take(jnp.where(start < 0, 0, jnp.minimum(ids, length - 1)).ravel())
    kept = [size for axis, size in enumerate((1, *row)) if axis not in numbers.collapsed_slice_dims]
    rows = jnp.moveaxis(rows.reshape(*ids.shape, *kept), range(-len(kept), 0), numbers.offset_dims)
    if params["mode"] != jax.lax.GatherScatterMode.FILL_OR_DROP:
        return rows
    return jnp.where(jnp.expand_dims(inside, numbers.offset_dims), rows, params["fill_value"])
