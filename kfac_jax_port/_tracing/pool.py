"""The primitive under `embedding_bag`: lookup and pooling in one, so the tracer sees whole bags.

Its operands are a table `(rows, width)`, ids and their weights. Padded bags have ids of shape
`(bags, length)`. Ragged ones have flat ids, and a fourth operand that gives each id's bag. An id
equal to `rows` is an entry that does not exist.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._rows import by_segment, take_rows
from kfac_jax_port._trees import working_dtype

pool_p = Primitive("kfac_embedding_bag")
_CHUNK = 1024  # ragged entries that are looked up at a time
_UNROLL = 8  # positions of padded bags that XLA fuses into one pass


@dataclasses.dataclass(frozen=True)
class Pooling:
    num_bags: int
    maximum: bool
    max_norm: float | None

    def _terms(self, rows: jax.Array, weights: jax.Array) -> jax.Array:
        """What each entry brings to its bag. Under a maximum, a weight says only that it exists."""
        if self.max_norm is not None:
            squares = jnp.sum(rows * rows, axis=-1, keepdims=True)
            rows = rows * (self.max_norm * jax.lax.rsqrt(jnp.maximum(squares, self.max_norm**2)))
        if self.maximum:
            return jnp.where(weights[..., None] != 0, rows, -jnp.inf)
        return rows * weights[..., None]

    def _finish(self, pooled: jax.Array) -> jax.Array:
        return jnp.where(pooled == -jnp.inf, 0, pooled) if self.maximum else pooled

    def combine(self, rows: jax.Array, weights: jax.Array, *bags: jax.Array) -> jax.Array:
        """Pools rows that are looked up already. The derivatives come from this form."""
        terms = self._terms(rows.astype(weights.dtype), weights)
        if bags:
            return self._finish(by_segment(terms, bags[0], self.num_bags, "max" if self.maximum else "add"))
        return self._finish(terms.max(1) if self.maximum else terms.sum(1))

    def forward(self, *operands: jax.Array) -> jax.Array:
        """An accelerator's compiler makes one kernel of the lookup and the pooling. A CPU's does not."""

        def at_once(table: jax.Array, ids: jax.Array, *rest: jax.Array) -> jax.Array:
            return self.combine(take_rows(table, ids), *rest)

        return jax.lax.platform_dependent(*operands, cpu=self._in_turns, default=at_once)

    def _in_turns(self, table: jax.Array, ids: jax.Array, weights: jax.Array, *bags: jax.Array) -> jax.Array:
        """Looks up and pools a few entries at a time: one position of every bag, or a ragged chunk."""

        def absorb(pooled: jax.Array, entries: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
            terms = self._terms(take_rows(table, entries[0]).astype(weights.dtype), entries[1])
            if bags:
                at = pooled.at[entries[2]]
                return (at.max if self.maximum else at.add)(terms, mode="drop"), None
            return jnp.maximum(pooled, terms) if self.maximum else pooled + terms, None

        if bags:
            chunk = min(_CHUNK, len(ids))
            fills = zip((ids, weights, *bags), (len(table), 0, self.num_bags), strict=True)
            entries = tuple(
                jnp.pad(part, (0, -len(ids) % chunk), constant_values=fill).reshape(-1, chunk)
                for part, fill in fills
            )
        else:
            entries = (ids.T, weights.T)
        start = jnp.full((self.num_bags, table.shape[1]), -jnp.inf if self.maximum else 0, weights.dtype)
        if axes := placement.varying_axes(table):
            start = jax.lax.pcast(start, tuple(axes), to="varying")
        return self._finish(jax.lax.scan(absorb, start, entries, unroll=1 if bags else _UNROLL)[0])


def pool(table: jax.Array, ids: jax.Array, weights: jax.Array, *bags: jax.Array, pooling: Pooling) -> Any:
    """The pooled bags, of shape `(bags, width)` and in float32 at least."""
    operands = (table, ids, weights.astype(working_dtype(table.dtype, weights.dtype)), *bags)
    axes = frozenset().union(*map(placement.varying_axes, operands))
    missing = [tuple(axes - placement.varying_axes(operand)) for operand in operands]
    alike = [jax.lax.pcast(x, m, to="varying") if m else x for x, m in zip(operands, missing, strict=True)]
    return pool_p.bind(*alike, pooling=pooling)


def _spec(ids: Any, pooling: Pooling) -> jax.sharding.PartitionSpec:
    """The bags are split like the ids, if their number allows."""
    is_even = pooling.num_bags % placement.row_shards(ids.sharding) == 0
    return jax.sharding.PartitionSpec(ids.sharding.spec[0] if is_even else None, None)


@with_default_promotion
def pool_forward(table: jax.Array, ids: jax.Array, *rest: jax.Array, pooling: Pooling) -> jax.Array:
    """Computes what the primitive stands for. On a mesh, that takes one exchange for all of the rows."""
    specs = _spec(jax.typeof(ids), pooling)
    if placement.Spread.of(table, ids, rest):
        return placement.auto_sharded(pooling.combine, take_rows(table, ids), *rest, specs=specs)
    return placement.auto_sharded(pooling.forward, table, ids, *rest, specs=specs)


def _abstract(table: Any, ids: Any, weights: Any, *_: Any, pooling: Pooling) -> Any:
    mesh = table.sharding.mesh if ids.sharding.mesh.empty else ids.sharding.mesh
    sharding = jax.sharding.NamedSharding(mesh, _spec(ids, pooling))
    return weights.update(shape=(pooling.num_bags, table.shape[1]), sharding=sharding, weak_type=False)


@with_default_promotion
def _jvp(primals: Any, tangents: Any, *, pooling: Pooling) -> tuple[Any, Any]:
    table, ids, weights, *bags = primals
    moving = {index: tangents[index] for index in (0, 2) if not isinstance(tangents[index], ad.Zero)}
    if 0 in moving:  # widened first, so that the gradient of a repeated row is not summed in half precision
        moving[0] = take_rows(moving[0].astype(weights.dtype), ids)
    fixed = {0: take_rows(table, ids).astype(weights.dtype), 2: weights}

    def unfused(values: dict[int, jax.Array]) -> jax.Array:
        specs = _spec(jax.typeof(ids), pooling)
        return placement.auto_sharded(pooling.combine, *(fixed | values).values(), *bags, specs=specs)

    _, tangent = jax.jvp(unfused, ({index: fixed[index] for index in moving},), (moving,))
    return pool_p.bind(*primals, pooling=pooling), tangent


@with_default_promotion
def _batch(args: Any, axes: Any, *, pooling: Pooling) -> tuple[Any, int]:
    """Folds the mapped axis into the bags, and into the table's rows if the table is mapped too."""
    size = next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)
    table, others = args[0], zip(args[1:], axes[1:], strict=True)
    ids, weights, *bags = (batching.bdim_at_front(*pair, size) for pair in others)

    def shift(values: jax.Array, bound: int) -> jax.Array:
        offsets = bound * jax.lax.broadcasted_iota(values.dtype, values.shape, 0)
        return jnp.where(values < bound, values + offsets, size * bound)

    if axes[0] is not None:
        table = jnp.moveaxis(table, axes[0], 0)
        ids, table = shift(ids, table.shape[1]), jax.lax.collapse(table, 0, 2)
    entries = [ids, weights, *(shift(part, pooling.num_bags) for part in bags)]
    folded = dataclasses.replace(pooling, num_bags=size * pooling.num_bags)
    pooled = pool_p.bind(table, *(jax.lax.collapse(part, 0, 2) for part in entries), pooling=folded)
    return pooled.reshape(size, pooling.num_bags, table.shape[1]), 0


pool_p.def_impl(jax.jit(pool_forward, static_argnames="pooling"))
pool_p.def_abstract_eval(_abstract)
mlir.register_lowering(pool_p, mlir.lower_fun(pool_forward, multiple_results=False))
ad.primitive_jvps[pool_p] = _jvp
batching.primitive_batchers[pool_p] = _batch
