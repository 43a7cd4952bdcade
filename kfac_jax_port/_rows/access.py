"""Reading and writing rows of a table, in place and wherever it lies. Ids out of range do nothing."""

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows import exchange
from kfac_jax_port._rows.merging import first_occurrence
from kfac_jax_port._rows.partitioned import Access, without_exchange

ByTable = Mapping[Any, jax.Array]
Specs = Mapping[Any, PartitionSpec | None] | None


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
    return take_from_each({0: table}, {0: ids})[0]


def write_rows(table: jax.Array, ids: jax.Array, rows: jax.Array, *, add: bool) -> jax.Array:
    """The table with `rows` added at flat `ids`, or put there."""
    return write_to_each({0: table}, {0: ids}, {0: rows}, add=add)[0]


def take_from_each(tables: ByTable, ids: ByTable, specs: Specs = None) -> dict[Any, jax.Array]:
    """`take_rows` for several tables. On a mesh, those of one width and sharding share an exchange.

    Inside `auto_sharded` no type shows a sharding, so `specs` may give the tables' `known_spec` from outside.
    """
    return _for_each("take", specs, tables, ids)


def write_to_each(
    tables: ByTable, ids: ByTable, rows: ByTable, *, add: bool, specs: Specs = None
) -> dict[Any, jax.Array]:
    """`write_rows` for several tables, which share exchanges as in `take_from_each`."""
    return _for_each("add" if add else "set", specs, tables, ids, rows)


def _for_each(how: str, specs: Specs, tables: ByTable, *others: ByTable) -> dict[Any, jax.Array]:
    found, exchanges = {}, collections.defaultdict[Any, dict[Any, Any]](dict)
    for key, table in tables.items():
        placement.check_on_device("A table", table)
        operands = table, *(by_table[key] for by_table in others)
        spread = placement.Spread.of(operands)
        if spread and all(x.size for x in operands):
            spec = placement.known_spec(table) if specs is None else specs[key]
            access = Access(how, spread, None if spec is None else _cut_to(spec, table.ndim))
            exchanges[access, table.shape[1:], table.dtype, placement.mesh_of(operands)][key] = operands
        else:
            alone = functools.partial(_without_exchange, how)
            found[key] = placement.auto_sharded(alone, *operands, specs=_result_spec(*operands))
    for (access, *_), by_table in exchanges.items():
        each = list(by_table.values())
        results = placement.auto_sharded(
            functools.partial(_in_one_exchange, access), each, specs=[_result_spec(*x) for x in each]
        )
        found |= zip(by_table, results, strict=True)
    return {key: found[key] for key in tables}


def _cut_to(spec: PartitionSpec, ndim: int) -> PartitionSpec:
    """With an entry for each axis, so that equal shardings have equal specs."""
    return PartitionSpec(*(*spec, *[None] * ndim)[:ndim])


def _result_spec(table: jax.Array, ids: jax.Array, *rows: jax.Array) -> PartitionSpec:
    return PartitionSpec(*placement.spec_of(table if rows else ids))


def _without_exchange(how: str, table: jax.Array, ids: jax.Array, *rows: jax.Array) -> jax.Array:
    return without_exchange(how, table, ids, *(x.astype(table.dtype) for x in rows))


def _in_one_exchange(access: Access, each: list[tuple[jax.Array, ...]]) -> list[jax.Array]:
    tables, ids, *rows = zip(*each, strict=True)
    if rows:
        return access(tables, ids, [x.astype(tables[0].dtype) for x in rows[0]])
    taken = access(tables, [x.ravel() for x in ids])
    return [x.reshape(*own.shape, *x.shape[1:]) for x, own in zip(taken, ids, strict=True)]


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
