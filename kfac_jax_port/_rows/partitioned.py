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
from jax.interpreters import ad, batching, mlir, partial_eval
from jax.sharding import PartitionSpec

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._rows import hidden, sharded
from kfac_jax_port._rows.exchange import Arrays, without_exchange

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


def _each_without_exchange(*operands: jax.Array, access: Access) -> list[jax.Array]:
    return [*map(functools.partial(without_exchange, access.how), *access.grouped(operands))]


@with_default_promotion
def _with_exchange(*operands: jax.Array, access: Access) -> list[jax.Array]:
    # The caller's mesh may still be set, and an explicit one would give these arrays shardings.
    with jax.sharding.use_abstract_mesh(access.spread.mesh):
        if access.spec is None:
            return hidden.access_rows(access.how, access.spread, *access.grouped(operands))
        return sharded.access_rows(access.how, access.spread, access.spec, *access.grouped(operands))


def _lower(ctx: Any, *operands: Any, access: Access) -> Any:
    """JAX compiles for one device if a program uses no argument on the mesh, whatever its types say."""
    is_alone = getattr(ctx.module_context.axis_context, "num_devices", None) == 1
    fn = _each_without_exchange if is_alone else _with_exchange
    return mlir.lower_fun(fn, multiple_results=True)(ctx, *operands, access=access)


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
        _, tangent = jax.jvp(lambda old, new: without_exchange("set", old, ids, new), (table, rows), changes)
        return tangent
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
    results = jax.vmap(functools.partial(_each_without_exchange, access=access), tuple(axes))(*operands)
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
mlir.register_lowering(rows_p, _lower)
ad.primitive_jvps[rows_p] = _jvp
ad.primitive_transposes[rows_p] = _transpose
batching.primitive_batchers[rows_p] = _batch
partial_eval.dce_rules[rows_p] = _without_unused
