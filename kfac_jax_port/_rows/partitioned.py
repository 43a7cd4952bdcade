"""Reading and writing the rows of tables on a mesh, as one primitive.

An exchange is a loop of as many rounds as its ids need, which JAX cannot transpose. So the primitive has
derivatives of its own. Its operands are some tables, then the flat ids of each, and for a write their rows.
"""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._rows import exchange
from kfac_jax_port._rows.exchange import Arrays, Axes
from kfac_jax_port._rows.hidden import HiddenOwners, most_shards

rows_p = jax.extend.core.Primitive("kfac_rows")
rows_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Access:
    """One exchange, for tables that share a sharding, a dtype and a row's shape. No operand may be empty."""

    how: str  # "take", or as in `exchange.put`
    spread: placement.Spread
    spec: PartitionSpec | None  # the tables' sharding, or None if the mesh hides it

    def __call__(self, tables: Arrays, ids: Arrays, *rows: Arrays) -> list[jax.Array]:
        """Returns each table's rows for its ids or, given `rows`, the tables after the write."""
        return _bind(self, list(tables), list(ids), *map(list, rows))

    def doing(self, how: str) -> "Access":
        return dataclasses.replace(self, how=how)

    def grouped(self, operands: Sequence[Any]) -> list[Sequence[Any]]:
        """Cuts the primitive's operands into the tables, the ids and any rows."""
        count = len(operands) // (2 if self.how == "take" else 3)
        return [operands[start : start + count] for start in range(0, len(operands), count)]


@functools.partial(jax.jit, static_argnums=0)
def _bind(access: Access, tables: Arrays, ids: Arrays, *rows: Arrays) -> list[jax.Array]:
    spread = access.spread
    padded = [spread.place(spread.pad(x, -1)) for x in ids] + [spread.pad(x) for own in rows for x in own]
    results = rows_p.bind(*tables, *padded, access=access)
    return list(results) if rows else [x[: len(own)] for x, own in zip(results, ids, strict=True)]


@with_default_promotion
def without_exchange(how: str, table: jax.Array, ids: jax.Array, *rows: jax.Array) -> jax.Array:
    """Does the same for one table in plain JAX, which on a mesh sends every device the whole batch."""
    if how == "take":
        return exchange.get(table, ids)
    # Else the compiler may move the table to meet the rows.
    return exchange.put(table, placement.replicate(ids), placement.replicate(rows[0]), how)


@with_default_promotion
def _run(*operands: jax.Array, access: Access) -> list[jax.Array]:
    # The caller's mesh may still be set, and an explicit one would give these arrays shardings.
    with jax.sharding.use_abstract_mesh(access.spread.mesh):
        return (_on_hidden if access.spec is None else _on_shards)(access, *access.grouped(operands))


def _exchanged(how: str, owners: exchange.Owners, *operands: Arrays) -> list[jax.Array]:
    tables, ids, *rows = operands
    return exchange.write(tables, ids, rows[0], owners, how) if rows else exchange.take(tables, ids, owners)


def _on_hidden(access: Access, *operands: Arrays) -> list[jax.Array]:
    """Tables that are short, or too odd in length to be split by rows, need no exchange."""
    how, spread, found, rest = access.how, access.spread, {}, {}

    def total(length: int, ids: jax.Array, rows: jax.Array) -> tuple[None, jax.Array]:
        zeros = jnp.zeros_like(rows, shape=(length, *rows.shape[1:]))
        return None, spread.total(exchange.put(zeros, ids, rows, "add"))

    for index, (table, ids, *rows) in enumerate(zip(*operands, strict=True)):
        is_split = most_shards(len(table), spread) > 1
        is_short = len(table) <= len(ids) // (spread.devices if is_split else 1)
        if is_short and how == "add":
            found[index] = table + spread.map(functools.partial(total, len(table)), ids, *rows)[1]
        elif is_short and is_split and how == "take":
            found[index] = spread.place(exchange.get(placement.replicate(table), ids))
        elif not is_split:
            found[index] = without_exchange(how, table, ids, *rows)
        else:
            rest[index] = table, ids, *rows
    if rest:
        results = _exchanged(how, HiddenOwners(spread.axes, spread), *zip(*rest.values(), strict=True))
        found |= zip(rest, results, strict=True)
    return [found[index] for index in sorted(found)]


def _on_shards(access: Access, *operands: Arrays) -> list[jax.Array]:
    """The ids are split over every axis that splits no column, and go to the axes that split the rows."""
    how, mesh, table = access.how, access.spread.mesh, access.spec or PartitionSpec(None)
    first, *columns = table
    owning = placement.axis_names(first)
    taken = [axis for column in columns for axis in placement.axis_names(column)]
    sharing = tuple(axis for axis in mesh.axis_names if axis not in taken)
    copying = tuple(axis for axis in sharing if axis not in owning and mesh.shape[axis] > 1)
    ids, rows = PartitionSpec(sharing or None), PartitionSpec(sharing or None, *columns)

    def on_one_device(*shares: Arrays) -> list[jax.Array]:
        if how == "take":
            return _exchanged(how, exchange.Owners(owning), *shares)
        return _write(how, owning, copying, *shares)

    specs: Any = {
        "in_specs": (table, ids, rows)[: len(operands)],
        "out_specs": rows if how == "take" else table,
    }
    return jax.shard_map(on_one_device, mesh=mesh, check_vma=False, **specs)(*operands)


def _write(how: str, owning: Axes, copying: Axes, *shares: Arrays) -> list[jax.Array]:
    """Every copy of a row must get all that is written to it. For a short table, sums are less to send."""
    found, rest = {}, {}
    for index, (shard, ids, rows) in enumerate(zip(*shares, strict=True)):
        if how == "add" and copying and len(shard) <= len(ids) * jax.lax.axis_size(copying):
            found[index] = shard + jax.lax.psum(
                exchange.add(jnp.zeros_like(shard), ids, rows, owning), copying
            )
        elif how == "add" and not copying and len(shard) * jax.lax.axis_size(owning) <= len(ids):
            found[index] = exchange.add(shard, ids, rows, owning)
        else:
            rest[index] = (
                shard,
                *(jax.lax.all_gather((ids, rows), copying, tiled=True) if copying else (ids, rows)),
            )
    if rest:
        results = _exchanged(how, exchange.Owners(owning), *zip(*rest.values(), strict=True))
        found |= zip(rest, results, strict=True)
    return [found[index] for index in sorted(found)]


def _abstract(*operands: Any, access: Access) -> list[Any]:
    tables, ids, *rows = access.grouped(operands)
    shapes = [x.shape if rows else (*own.shape, *x.shape[1:]) for x, own in zip(tables, ids, strict=True)]
    sharding = jax.NamedSharding(access.spread.mesh, PartitionSpec())
    return [jax.core.ShapedArray(shape, tables[0].dtype, sharding=sharding) for shape in shapes]


def _jvp(primals: Any, tangents: Any, *, access: Access) -> tuple[Any, Any]:
    tables, ids, *rows = access.grouped(primals)
    results = access(tables, ids, *rows)
    by_table = list(zip(*access.grouped(tangents)[::2], strict=True))
    moving = [i for i, own in enumerate(by_table) if not all(isinstance(x, ad.Zero) for x in own)]
    changes = [[*map(ad.instantiate_zeros, by_table[i])] for i in moving]
    if access.how in ("take", "add"):
        first, *others = zip(*changes, strict=True)
        found = access(first, [ids[i] for i in moving], *others)
    else:
        found = [
            _write_jvp(access, (tables[i], ids[i], rows[0][i]), results[i], *own)
            for i, own in zip(moving, changes, strict=True)
        ]
    by_index = dict(zip(moving, found, strict=True))
    zeros = (ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results)
    return results, [by_index.get(index, zero) for index, zero in enumerate(zeros)]


def _write_jvp(access: Access, primals: Any, result: jax.Array, *changes: jax.Array) -> jax.Array:
    """The tangent of one table after "set" or "max". The entries that reach a maximum share it."""
    (table, ids, rows), add = primals, access.doing("add")
    if access.how == "set":
        return jax.jvp(lambda table, rows: without_exchange("set", table, ids, rows), (table, rows), changes)[
            1
        ]
    kept = (table == result).astype(table.dtype)
    wins = (rows == access.doing("take")([result], [ids])[0]).astype(table.dtype)
    return add([kept * changes[0]], [ids], [wins * changes[1]])[0] / add([kept], [ids], [wins])[0]


def _transpose(cotangents: Any, *operands: Any, access: Access) -> list[Any]:
    tables, ids, *_ = access.grouped(operands)
    cotangents = [*map(ad.instantiate_zeros, cotangents)]
    if access.how == "take":
        zeros = [ad.zeros_like_aval(table.aval) for table in tables]
        return [*access.doing("add")(zeros, ids, cotangents), *[None] * len(ids)]
    found = [*cotangents, *[None] * len(ids), *access.doing("take")(cotangents, ids)]
    return [
        x if ad.is_undefined_primal(operand) else None for x, operand in zip(found, operands, strict=True)
    ]


def _batch(operands: Any, axes: Any, *, access: Access) -> tuple[Any, Any]:
    def each_table(*operands: jax.Array) -> list[jax.Array]:
        return [*map(functools.partial(without_exchange, access.how), *access.grouped(operands))]

    results = jax.vmap(each_table, tuple(axes))(*operands)
    return results, [0] * len(results)


def _without_unused(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    """Drops the tables whose results are not used. JAX passes the equation last."""
    eqn = others[-1]
    needed = [*used] * (len(eqn.invars) // len(used))
    invars, outvars = (
        list(itertools.compress(eqn.invars, needed)),
        list(itertools.compress(eqn.outvars, used)),
    )
    return needed, eqn.replace(invars=invars, outvars=outvars) if outvars else None


rows_p.def_impl(lambda *operands, access: access(*access.grouped(operands)))
rows_p.def_abstract_eval(_abstract)
mlir.register_lowering(rows_p, mlir.lower_fun(_run, multiple_results=True))
ad.primitive_jvps[rows_p] = _jvp
ad.primitive_transposes[rows_p] = _transpose
batching.primitive_batchers[rows_p] = _batch
partial_eval.dce_rules[rows_p] = _without_unused
