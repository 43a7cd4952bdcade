"""The two primitives that this library leaves in a model's jaxpr, for the tracer to find.

- `mark_p` marks a loss with its distribution. `kfac_jax_port.losses` and the Keras losses bind it, through
  `elementwise` and `categorical`. It returns the loss unchanged, and compiles to nothing.
- `pool_p` looks up rows of a table and pools them into bags, so that the tracer sees each bag whole.
  `embedding_bag` binds it, through `pool`.

A *bag* is a weighted sum, or the maximum, of several rows. *Padded* bags all have one length, and their ids
are a matrix. *Ragged* bags have flat ids, and a second array that gives each id's bag.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import ArrayLike

from kfac_jax_port import _placement as placement
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._primitives import MARK, POOL
from kfac_jax_port._rows import by_segment, take_rows
from kfac_jax_port._trees import working_dtype

Distribution = Literal["normal", "bernoulli", "categorical"]
_MappedAxes = Sequence[int | None]  # for each operand, the axis that `vmap` maps over

# This is a primitive because a name or a custom derivative would lose the class axis under `vmap`.
mark_p = Primitive(MARK)
pool_p = Primitive(POOL)

_CHUNK = 1024  # entries of ragged bags that a CPU looks up at a time
_UNROLL = 10  # positions of padded bags that XLA fuses into one pass
_LEAST_UNMASKED = 2**19  # bags that read fewer numbers do not repay compiling a second loop


def mark(loss: jax.Array, prediction: jax.Array, scale: jax.Array, distribution: Distribution) -> jax.Array:
    """Returns `loss`, marked as `scale` times a negative log-likelihood with parameter `prediction`.

    `scale` has the shape of `loss`. So has `prediction`, plus a last axis of classes if categorical.
    """
    return mark_p.bind(loss, prediction, scale, distribution=distribution)


def elementwise(
    loss: ArrayLike, prediction: ArrayLike, scale: float, distribution: Distribution
) -> jax.Array:
    """Marks a loss that has one term for each element of `prediction`, which is broadcast if need be."""
    loss = jnp.asarray(loss)
    if jnp.iscomplexobj(loss):  # it is no likelihood
        return loss
    if jnp.shape(prediction) != loss.shape:
        prediction = prediction + jnp.zeros_like(loss)
    return mark(loss, jnp.asarray(prediction), jnp.full_like(loss, scale), distribution)


def categorical(
    loss: jax.Array,
    logits: ArrayLike,
    axis: int | tuple[int, ...] | None,
    scale: jax.Array,
    mask: jax.Array | None = None,
) -> jax.Array:
    """Marks a cross-entropy whose classes lie along `axis` of `logits`: one axis, several, or None for all.

    Classes where `mask` is false are left out.
    """
    logits = jnp.asarray(logits) if mask is None else jnp.where(mask, logits, -jnp.inf)
    if axis is None:
        axis = tuple(range(logits.ndim))
    axes = axis if isinstance(axis, tuple) else (axis,)
    classes = math.prod(logits.shape[index] for index in axes)
    logits = jnp.moveaxis(logits, axes, range(-len(axes), 0))
    logits = logits.reshape(*logits.shape[: logits.ndim - len(axes)], classes)
    if logits.shape[:-1] != loss.shape:
        logits = jnp.broadcast_to(logits, (*loss.shape, classes))
    return mark(loss, logits, scale, "categorical")


def _mapped_size(args: Sequence[jax.Array], axes: _MappedAxes) -> int:
    return next(arg.shape[axis] for arg, axis in zip(args, axes, strict=True) if axis is not None)


def _mark_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], *, distribution: Distribution
) -> tuple[jax.Array, jax.Array]:
    return mark_p.bind(*primals, distribution=distribution), tangents[0]


def _mark_batch(
    args: Sequence[jax.Array], axes: _MappedAxes, *, distribution: Distribution
) -> tuple[jax.Array, int]:
    size = _mapped_size(args, axes)
    moved = [batching.bdim_at_front(arg, axis, size) for arg, axis in zip(args, axes, strict=True)]
    return mark_p.bind(*moved, distribution=distribution), 0


mark_p.def_impl(lambda loss, *_, **__: loss)
mark_p.def_abstract_eval(lambda loss, *_, **__: loss)
mlir.register_lowering(mark_p, lambda _, loss, *__, **___: [loss])
ad.primitive_jvps[mark_p] = _mark_jvp
batching.primitive_batchers[mark_p] = _mark_batch


@dataclasses.dataclass(frozen=True)
class Pooling:
    """The static parameter of `pool_p`, and its arithmetic. `pool` describes the methods' operands."""

    num_bags: int
    maximum: bool  # a bag is the maximum of its rows, and not their weighted sum
    max_norm: float | None  # a longer row is scaled to this length as it is read

    def combine(self, rows: jax.Array, weights: jax.Array, *bags: jax.Array) -> jax.Array:
        """Pools rows that are looked up already. The primitive's derivatives come from this form."""
        terms = self._terms(rows.astype(weights.dtype), weights)
        if bags:
            pooled = by_segment(terms, bags[0], self.num_bags, "max" if self.maximum else "add")
        else:
            pooled = terms.max(1) if self.maximum else terms.sum(1)
        return self._zero_if_empty(pooled)

    def look_up_and_combine(self, *operands: jax.Array) -> jax.Array:
        """Computes the bags on one device, without storing the array of all their rows."""

        def at_once(table: jax.Array, ids: jax.Array, *rest: jax.Array) -> jax.Array:
            return self.combine(take_rows(table, ids), *rest)

        # An accelerator's compiler makes one kernel of the lookup and the pooling. A CPU's does not.
        return jax.lax.platform_dependent(*operands, cpu=self._in_chunks, default=at_once)

    def _terms(self, rows: jax.Array, weights: jax.Array) -> jax.Array:
        """Returns what each row brings to its bag. Under a maximum, a weight is only a mask."""
        if self.max_norm is not None:
            squares = jnp.sum(rows * rows, axis=-1, keepdims=True)
            rows = rows * (self.max_norm * jax.lax.rsqrt(jnp.maximum(squares, self.max_norm**2)))
        if self.maximum:
            return jnp.where(weights[..., None] != 0, rows, -jnp.inf)
        return rows * weights[..., None]

    def _zero_if_empty(self, pooled: jax.Array) -> jax.Array:
        return jnp.where(pooled == -jnp.inf, 0, pooled) if self.maximum else pooled

    def _in_chunks(self, table: jax.Array, ids: jax.Array, weights: jax.Array, *bags: jax.Array) -> jax.Array:
        """Looks up and pools a chunk at a time: one position of every padded bag, or `_CHUNK` ragged ids."""
        arrays, axis = [ids, weights, *bags], 0 if bags else 1
        if bags:
            size = min(_CHUNK, len(ids))
            arrays = [
                jnp.pad(array, (0, -len(ids) % size), constant_values=padding).reshape(-1, size)
                for array, padding in zip(arrays, (len(table), 0, self.num_bags), strict=True)
            ]
        empty = jnp.full((self.num_bags, table.shape[1]), -jnp.inf if self.maximum else 0, weights.dtype)
        if axes := placement.varying_axes(table):
            empty = jax.lax.pcast(empty, tuple(axes), to="varying")

        def add_chunk(masked: bool, index: jax.Array, pooled: jax.Array) -> jax.Array:
            ids, weights, *bags = (
                jax.lax.dynamic_index_in_dim(array, index, axis, keepdims=False, allow_negative_indices=False)
                for array in arrays
            )
            rows = take_rows(table, ids) if masked else table.at[ids.view("uint32")].get(mode="clip")
            terms = self._terms(rows.astype(weights.dtype), weights)
            if bags:
                targets = pooled.at[bags[0]]
                return (targets.max if self.maximum else targets.add)(terms, mode="drop")
            return jnp.maximum(pooled, terms) if self.maximum else pooled + terms

        def loop(masked: bool, unroll: int = _UNROLL) -> jax.Array:
            body, count = functools.partial(add_chunk, masked), arrays[0].shape[axis]
            return self._zero_if_empty(jax.lax.fori_loop(0, count, body, empty, unroll=unroll))

        numbers = ids.size * table.shape[1]  # which `jax.export` may leave open
        if bags or self.maximum or jax.export.is_symbolic_dim(numbers) or numbers < _LEAST_UNMASKED:
            return loop(masked=True, unroll=1 if bags else _UNROLL)
        # A mask on the padding adds half the time. Without one, padding reads the last row, and its weight of
        # zero cancels that row if it is finite.
        is_finite = jnp.isfinite(table[-1]).all()
        return jax.lax.cond(is_finite, lambda: loop(masked=False), lambda: loop(masked=True, unroll=1))


def pool(
    table: jax.Array, ids: jax.Array, weights: jax.Array, *bags: jax.Array, pooling: Pooling
) -> jax.Array:
    """Returns the pooled bags, of shape `(bags, width)` and in float32 at least.

    Args:
        table: Shape `(rows, width)`.
        ids: Shape `(bags, length)` for padded bags, or flat for ragged ones. Padding has the id `rows` and a
            weight of zero.
        weights: One for each id.
        bags: Nothing for padded bags. For ragged ones, one array that gives each id's bag.
        pooling: How to pool.
    """
    operands = (table, ids, weights.astype(working_dtype(table.dtype, weights.dtype)), *bags)
    all_axes = frozenset().union(*map(placement.varying_axes, operands))

    def varying_alike(operand: jax.Array) -> jax.Array:  # as `shard_map` requires of a primitive's operands
        missing = tuple(all_axes - placement.varying_axes(operand))
        return jax.lax.pcast(operand, missing, to="varying") if missing else operand

    return pool_p.bind(*map(varying_alike, operands), pooling=pooling)


def _bags_spec(ids: jax.core.ShapedArray, pooling: Pooling) -> jax.sharding.PartitionSpec:
    """Returns the result's partition: the bags are split like the ids, if their number allows."""
    is_even = pooling.num_bags % placement.row_shards(ids.sharding) == 0
    return jax.sharding.PartitionSpec(ids.sharding.spec[0] if is_even else None, None)


@with_default_promotion
def pool_forward(table: jax.Array, ids: jax.Array, *rest: jax.Array, pooling: Pooling) -> jax.Array:
    """Computes what `pool_p` stands for. On a mesh, devices exchange all of the rows at once."""
    specs = _bags_spec(jax.typeof(ids), pooling)
    if placement.Spread.of(table, ids, rest):
        return placement.auto_sharded(pooling.combine, take_rows(table, ids), *rest, specs=specs)
    return placement.auto_sharded(pooling.look_up_and_combine, table, ids, *rest, specs=specs)


def _pool_type(
    table: jax.core.ShapedArray,
    ids: jax.core.ShapedArray,
    weights: jax.core.ShapedArray,
    *_: jax.core.ShapedArray,
    pooling: Pooling,
) -> jax.core.ShapedArray:
    mesh = table.sharding.mesh if ids.sharding.mesh.empty else ids.sharding.mesh
    sharding = jax.sharding.NamedSharding(mesh, _bags_spec(ids, pooling))
    return weights.update(shape=(pooling.num_bags, table.shape[1]), sharding=sharding, weak_type=False)


@with_default_promotion
def _pool_jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, pooling: Pooling
) -> tuple[jax.Array, jax.Array]:
    table, ids, weights, *bags = primals
    changes = {}
    if not isinstance(tangents[0], ad.Zero):
        # The cast comes first, so that the gradient of a repeated row is not summed in half precision.
        changes["rows"] = take_rows(tangents[0].astype(weights.dtype), ids)
    if not isinstance(tangents[2], ad.Zero):
        changes["weights"] = tangents[2]
    operands = {"rows": take_rows(table, ids).astype(weights.dtype), "weights": weights}

    def combine(changing: dict[str, jax.Array]) -> jax.Array:
        specs = _bags_spec(jax.typeof(ids), pooling)
        return placement.auto_sharded(pooling.combine, *(operands | changing).values(), *bags, specs=specs)

    _, tangent = jax.jvp(combine, ({name: operands[name] for name in changes},), (changes,))
    return pool_p.bind(*primals, pooling=pooling), tangent


@with_default_promotion
def _pool_batch(args: Sequence[jax.Array], axes: _MappedAxes, *, pooling: Pooling) -> tuple[jax.Array, int]:
    """Folds the mapped axis into the bags, and into the table's rows if the table is mapped too."""
    size, table = _mapped_size(args, axes), args[0]
    ids, weights, *bags = (
        batching.bdim_at_front(*pair, size) for pair in zip(args[1:], axes[1:], strict=True)
    )

    def renumbered(indices: jax.Array, length: int) -> jax.Array:
        """Returns indices into `size` arrays of this length, end to end. Padding stays out of range."""
        offsets = length * jax.lax.broadcasted_iota(indices.dtype, indices.shape, 0)
        return jnp.where(indices < length, indices + offsets, size * length)

    if axes[0] is not None:
        table = jnp.moveaxis(table, axes[0], 0)
        ids = renumbered(ids, table.shape[1])
        table = jax.lax.collapse(table, 0, 2)
    entries = [ids, weights, *(renumbered(indices, pooling.num_bags) for indices in bags)]
    folded = dataclasses.replace(pooling, num_bags=size * pooling.num_bags)
    pooled = pool_p.bind(table, *(jax.lax.collapse(array, 0, 2) for array in entries), pooling=folded)
    return pooled.reshape(size, pooling.num_bags, table.shape[1]), 0


pool_p.def_impl(jax.jit(pool_forward, static_argnames="pooling"))
pool_p.def_abstract_eval(_pool_type)
mlir.register_lowering(pool_p, mlir.lower_fun(pool_forward, multiple_results=False))
ad.primitive_jvps[pool_p] = _pool_jvp
batching.primitive_batchers[pool_p] = _pool_batch
