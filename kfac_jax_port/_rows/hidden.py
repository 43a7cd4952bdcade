"""Exchanging the rows of tables whose sharding an automatic mesh hides.

Such a table cannot enter a `shard_map`: a wrong guess at its sharding would move all of it on every step. So
ids and rows travel as if it were split by rows over all devices, and the compiler partitions the reads and
writes. If the guess is right, those are local. If not, the compiler moves ids and rows, and never the table.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import sdy
from jax.interpreters import mlir

from kfac_jax_port._placement import Spread, replicate
from kfac_jax_port._rows import exchange


def access_rows(how: str, spread: Spread, *operands: exchange.Arrays) -> list[jax.Array]:
    """Reads or writes rows, given the tables, each one's ids and, unless `how` is "take", its rows."""
    by_table = [_result_or_operands(how, spread, *own) for own in zip(*operands, strict=True)]
    return exchange.completed(how, HiddenOwners(spread.axes, spread), by_table)


def _result_or_operands(how: str, spread: Spread, table: jax.Array, ids: jax.Array, *rows: jax.Array) -> Any:
    """Returns the result for a table that an exchange would cost more, or else its operands."""

    def total(ids: jax.Array, rows: jax.Array) -> tuple[None, jax.Array]:
        return None, spread.total(exchange.put(jnp.zeros_like(rows, shape=table.shape), ids, rows, "add"))

    may_be_split = most_shards(len(table), spread) > 1
    is_short = len(table) <= len(ids) // (spread.devices if may_be_split else 1)
    if is_short and how == "add":
        return table + spread.map(total, ids, *rows)[1]
    if not may_be_split:
        return exchange.without_exchange(how, table, ids, *rows)
    if is_short and how == "take":
        return spread.place(exchange.get(replicate(table), ids))
    if len(ids) <= 2 * spread.devices:  # the least that a round sends
        return exchange.without_exchange(how, table, replicate(ids), *rows)
    return table, ids, *rows


def most_shards(length: int, spread: Spread) -> int:
    """Returns the largest number of equal shards that a table of this length can have on the mesh."""
    return math.gcd(length, spread.devices)


@dataclasses.dataclass(frozen=True)
class HiddenOwners(exchange.Owners):
    """`Owners` from outside `shard_map`, where arrays are whole. Neighbouring devices may serve one shard."""

    spread: Spread

    def on_each(self, fn: Callable[..., tuple[Any, Any]], *shares: Any) -> tuple[Any, Any]:
        return self.spread.map(fn, *shares)

    def at_owner(self, fn: Callable[..., jax.Array], table: jax.Array, *received: jax.Array) -> jax.Array:
        shards = most_shards(len(table), self.spread)
        parts, *by_shard = (x.reshape(shards, -1, *x.shape[1:]) for x in (table, *received))
        result = jax.vmap(fn)(parts, *map(_apart, by_shard))
        is_table = len(received) > 1
        return jax.lax.collapse(result if is_table else _apart(result), 0, 2)

    def shard_length(self, length: int) -> int:
        return length // most_shards(length, self.spread)

    def locate(self, ids: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
        servers = self.spread.devices // most_shards(length, self.spread)
        shards, rows = jnp.divmod(ids, self.shard_length(length))
        return jnp.where((ids >= 0) & (ids < length), shards * servers + rows % servers, -1), rows

    def unsent(self, fn: Callable[..., jax.Array], table: jax.Array, ids: jax.Array, *rows: Any) -> jax.Array:
        """Every id is sent. A second access to a table that is replicated would double its traffic."""
        return table if rows else jnp.zeros((len(ids), *table.shape[1:]), table.dtype)


_barrier_p = jax.extend.core.Primitive("kfac_sharding_barrier")


def _apart(array: jax.Array) -> jax.Array:
    """Returns the same array, but the compiler passes no sharding from it to the result, or back."""
    has_barriers = jax.config.values.get("jax_use_shardy_partitioner", True)  # the older partitioner has none
    return _barrier_p.bind(array) if has_barriers else array


def _lower_barrier(_: Any, operand: Any) -> Any:
    no_direction = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 0)
    return sdy.PropagationBarrierOp(operand, no_direction).results


_barrier_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_barrier_p, _lower_barrier)
