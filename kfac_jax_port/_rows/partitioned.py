"""Reading and writing a table's rows on a mesh, as one primitive.

On an automatic mesh no type shows how a table is sharded, and a replicated one needs other code than one that
is split by rows. Only the compiler knows, so it calls back for each device's part.
"""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._rows import exchange

rows_p = jax.extend.core.Primitive("kfac_rows")


def on_mesh(how: str, table: jax.Array, ids: jax.Array, *rows: jax.Array) -> jax.Array:
    """`how` is "take", or as in `exchange.put`. The `ids` are flat."""
    return _bind(how, placement.Spread.of(table, ids, rows), table, ids, *rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _bind(
    how: str, spread: placement.Spread, table: jax.Array, ids: jax.Array, *rows: jax.Array
) -> jax.Array:
    operands = table, spread.place(spread.pad(ids, -1)), *map(spread.pad, rows)
    # As a parameter, the jaxpr shows JAX that lowering will need the devices.
    body = jax.make_jaxpr(_partitioned(how, table.ndim))(*operands)
    result = rows_p.bind(*operands, how=how, body=body)
    return result if rows else result[: len(ids)]


@with_default_promotion
def _plain(how: str, table: jax.Array, ids: jax.Array, *rows: jax.Array) -> jax.Array:
    if how == "take":
        return exchange.get(table, ids)
    # Else the compiler may move the table to meet the rows.
    return exchange.put(table, placement.replicate(ids), placement.replicate(rows[0]), how)


@functools.cache
def _partitioned(how: str, ndim: int) -> Any:
    row = " ".join(f"c{axis}" for axis in range(1, ndim))
    rule = f"r {row}, n -> n {row}" if how == "take" else f"r {row}, n, n {row} -> r {row}"
    function: Any = custom_partitioning(lambda *operands: _plain(how, *operands))
    function.def_partition(functools.partial(_partition, how), sharding_rule=rule)
    return function


def _partition(how: str, mesh: Any, operands: Any, _: Any) -> tuple[Any, ...]:
    first, *columns = operands[0].sharding.spec
    owning = placement.axis_names(first)
    if len(operands[0]) % placement.row_shards(operands[0].sharding):
        owning = ()  # only an intermediate array can have unequal shards
    taken = [axis for column in columns for axis in placement.axis_names(column)]
    sharing = tuple(axis for axis in mesh.axis_names if axis not in taken)
    copying = tuple(axis for axis in sharing if axis not in owning and mesh.shape[axis] > 1)
    specs = (owning or None, *columns), (sharing or None,), (sharing or None, *columns)
    table, ids, rows = (NamedSharding(mesh, PartitionSpec(*spec)) for spec in specs)

    @with_default_promotion
    def on_one_device(*shares: jax.Array) -> jax.Array:
        # The caller's mesh may still be set, and an explicit one would give these arrays shardings.
        with jax.sharding.use_abstract_mesh(
            mesh.abstract_mesh.update_axis_types(dict.fromkeys(mesh.axis_names, AxisType.Manual))
        ):
            if how == "take":
                return exchange.take(shares[0], shares[1], owning)
            return _write(how, owning, copying, *shares)

    return mesh, on_one_device, rows if how == "take" else table, (table, ids, rows)[: len(operands)]


def _write(
    how: str, owning: tuple[Hashable, ...], copying: tuple[Hashable, ...], shard: Any, ids: Any, rows: Any
) -> jax.Array:
    """Every copy of a row must get all that is written to it."""
    if not copying:
        return exchange.write(shard, ids, rows, owning, how)
    if how == "add" and len(shard) <= len(ids) * jax.lax.axis_size(copying):
        return shard + jax.lax.psum(exchange.write(jnp.zeros_like(shard), ids, rows, owning, how), copying)
    ids, rows = jax.lax.all_gather((ids, rows), copying, tiled=True)
    return exchange.write(shard, ids, rows, owning, how)


def _lower(ctx: Any, *operands: Any, how: str, body: Any) -> Any:
    """Some programs cannot call back, and the compiler partitions those by itself.

    They are the exported ones, and those that hold this only inside another primitive. Nor does the
    compiler's thread see `with jax.enable_x64()`.
    """
    module, is_wide = ctx.module_context, ctx.avals_in[0].dtype.itemsize > 4
    has_devices = getattr(module.axis_context, "device_assignment", None)
    if module.lowering_parameters.for_export or is_wide or not has_devices:
        return mlir.lower_fun(functools.partial(_plain, how), multiple_results=False)(ctx, *operands)
    return mlir.lower_fun(jax.extend.core.jaxpr_as_fun(body), multiple_results=True)(ctx, *operands)


def _jvp(primals: Any, tangents: Any, *, how: str, body: Any) -> tuple[Any, Any]:
    (table, ids, *rows), moving = primals, [ad.instantiate_zeros(x) for x in tangents[::2]]
    if how in ("take", "add"):
        return on_mesh(how, *primals), on_mesh(how, moving[0], ids, *moving[1:])
    if how == "max":  # those that reach a maximum share it
        result = on_mesh(how, *primals)
        kept = (table == result).astype(table.dtype)
        wins = (rows[0] == on_mesh("take", result, ids)).astype(table.dtype)
        return result, on_mesh("add", kept * moving[0], ids, wins * moving[1]) / on_mesh(
            "add", kept, ids, wins
        )
    return jax.jvp(lambda table, rows: _plain(how, table, ids, rows), (table, *rows), tuple(moving))


def _transpose(cotangent: Any, table: Any, ids: Any, *rows: Any, how: str, body: Any) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if how == "take":
        return [on_mesh("add", ad.zeros_like_aval(table.aval), ids, cotangent), None]
    by_row = on_mesh("take", cotangent, ids) if ad.is_undefined_primal(rows[0]) else None
    return [cotangent if ad.is_undefined_primal(table) else None, None, by_row]


def _batch(operands: Any, axes: Any, *, how: str, body: Any) -> tuple[Any, int]:
    return jax.vmap(functools.partial(_plain, how), tuple(axes))(*operands), 0


rows_p.def_impl(lambda *operands, how, body: on_mesh(how, *operands))
rows_p.def_abstract_eval(lambda *_, how, body: body.out_avals[0])
mlir.register_lowering(rows_p, _lower)
ad.primitive_jvps[rows_p] = _jvp
ad.primitive_transposes[rows_p] = _transpose
batching.primitive_batchers[rows_p] = _batch
