"""Loops over a sparse matrix's rows, of any lengths, in chunks of one static shape.

The solvers, the loss and the recommendations all use `for_each_chunk`. It reads a `Side`, which is the matrix
laid out by rows or transposed, and in which each row's entries are cut into *blocks* of a few entries. A
*chunk* is as many whole rows as fit into a fixed number of blocks. A row that is longer than that has a chunk
to itself, and is read in several *rounds*.

On a mesh, each device takes an equal *share* of the chunk's blocks, and an equal share of its rows. It sums
over its blocks, receives the others' sums for its rows, and solves those rows. So a very long row keeps all
devices equally busy. The chunks are the same as on one device, and must be, since conjugate gradients stop
chunk by chunk. A `Spread` names the mesh's devices, and is false where there is no mesh.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .. import _placement as placement
from .._placement import Spread
from .._rows import exchange
from ._problem import BLOCK_SIZE, Side

T = TypeVar("T")
WeightScales = tuple[jax.Array | None, jax.Array | None]  # the weights' multipliers, by row and by column
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    """Multiplies at full precision. An accelerator's TF32 or bfloat16 is too coarse for normal equations."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def take_rows(table: jax.Array, ids: jax.Array, mask: jax.Array) -> jax.Array:
    """Returns `table[ids]` in float32 at least, times `mask`. Ids must be in range."""
    # XLA's CPU code for a scaled gather is three times as fast as for a plain or a selected one.
    return _gather(table, ids) * mask.astype(jnp.promote_types(table.dtype, "float32"))[..., None]


def _gather(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(**_IN_BOUNDS)


class Blocks(NamedTuple):
    """One round of a chunk's stored entries. Padding has zero values, weights and vectors."""

    chunk_rows: jax.Array  # [blocks], the index of each block's row within the chunk
    is_stored: jax.Array  # [blocks, width], false for padding
    columns: jax.Array  # [blocks, width]
    values: jax.Array  # [blocks, width]
    weights: jax.Array  # [blocks, width], what each entry adds to the unobserved weight
    vectors: jax.Array  # [blocks, width, rank], the factors of the entries' columns
    spread: Spread  # the devices that hold the chunk's other blocks, if any

    def predict(self, rows: jax.Array) -> jax.Array:
        """Returns each entry's `u_i·v_j`, given the factors of the chunk's rows."""
        rows = _all_shares(self.spread, rows)
        return einsum("bwr,br->bw", self.vectors, take_rows(rows, self.chunk_rows, self.is_stored[:, 0]))

    def weighted_sum(self, coefficients: jax.Array) -> jax.Array:
        """Returns each block's sum of vectors, given a coefficient for each entry."""
        return einsum("bwr,bw->br", self.vectors, coefficients)


class Chunk(NamedTuple):
    """A fixed number of rows. Inside `on_each_device`, it is one device's share of the rows and blocks."""

    position: jax.Array  # the index of its first row among the ids asked for
    length: jax.Array  # how many of those ids the whole chunk covers
    ids: jax.Array  # [rows], always in range
    is_used: jax.Array  # [rows], false for padding, and for rows that must wait for the next chunk
    has_entries: jax.Array  # [rows], true for used rows that are not empty
    # `fold(f, x)` returns `x` after `x = f(x, blocks)` for the blocks of each round.
    fold: Callable[[Callable[[Any, Blocks], Any], Any], Any]
    spread: Spread  # the devices that hold the other shares, if any
    source: "_ChunkSource"

    def read_rows(self, table: jax.Array, mask: jax.Array) -> jax.Array:
        """Returns the chunk's rows of `table` in float32 at least, with zeros where `mask` is false."""
        if not self.source.is_consecutive or placement.may_be_sharded(table):
            return take_rows(table, self.ids, mask)  # a slice of a sharded table would all-gather it
        # A slice streams from memory, ten times as fast as the gather on a CPU. One that would pass the
        # table's end starts earlier, and is shifted back.
        size = len(self.ids)
        start = jnp.minimum(self.position, len(table) - size)
        window = jnp.pad(lax.dynamic_slice_in_dim(table, start, size), ((0, size), (0, 0)))
        rows = lax.dynamic_slice_in_dim(window, self.position - start, size)
        return jnp.where(mask[:, None], rows, 0).astype(jnp.promote_types(table.dtype, "float32"))

    def add_by_row(self, start: jax.Array, per_block: Callable[[Blocks], jax.Array]) -> jax.Array:
        """Returns `start`, with the result of `per_block` for each block added to that block's row."""

        def add_round(sums: jax.Array, blocks: Blocks) -> jax.Array:
            return _scatter_add(self.spread, sums, blocks.chunk_rows, per_block(blocks))

        return self.fold(add_round, start)

    def on_each_device(
        self, function: Callable[..., tuple[Any, Any]], rows: jax.Array, *args: Any
    ) -> tuple[Any, Any]:
        """Calls `function(chunk, rows, *args)` on each device, with its shares of the chunk and of `rows`.

        The function must not close over arrays. It returns an array by row and a tree of sums, either of
        which may be None. Returns the arrays of all devices joined, and the totals of their sums.
        """
        spread = self.source.spread
        if not spread:
            return function(self, rows, *args)

        def on_share(
            cols: jax.Array, source: _ChunkSource, position: jax.Array, rows: jax.Array, *args: Any
        ) -> tuple[Any, Any]:
            by_row, sums = function(source.chunk(position, cols, spread), _share(spread, rows), *args)
            return None if by_row is None else _all_shares(spread, by_row)[: len(rows)], spread.total(sums)

        source = dataclasses.replace(self.source, interleaved_cols=None)
        replicated = source, self.position, rows, *args
        in_specs = jax.P(spread.axes), *[jax.P()] * len(replicated)
        mapped: Callable[..., tuple[Any, Any]] = jax.shard_map(
            on_share, mesh=spread.mesh, in_specs=in_specs, out_specs=jax.P(), check_vma=False
        )
        return mapped(self.source.interleaved_cols, *replicated)


def for_each_chunk(
    body: Callable[[T, Chunk], T],
    carry: T,
    side: Side,
    cols: jax.Array,
    ids: jax.Array | None,
    *,
    joined_blocks: int = 1,
    chunk_height: int | None = None,
    scales: WeightScales = (None, None),
    span: tuple[jax.Array, jax.Array] | None = None,
) -> T:
    """Returns `carry` after `carry = body(carry, chunk)` for each chunk in turn.

    Args:
        body: The loop's body.
        carry: The loop's first state.
        side: The matrix.
        cols: The factors of the matrix's columns.
        ids: The rows to loop over, or None for all. An id out of range is padding.
        joined_blocks: How many of the side's blocks make one of the chunk's.
        chunk_height: The most rows in a chunk, by default `usual_chunk_height`.
        scales: Multipliers of the entries' weights, by row and by column, or None for 1.
        span: The positions among the ids of the first chunk to visit and of the first to leave, or None.
    """
    num_ids = side.shape[0] if ids is None else len(ids)
    if num_ids == 0:
        return carry
    chunk_height = min(chunk_height or usual_chunk_height(side, joined_blocks), num_ids)
    queue = jnp.arange(num_ids, dtype="int32") if ids is None else ids
    spread = Spread.of(cols, side, carry)
    source = _ChunkSource(
        side=side,
        queue=jnp.pad(queue, (0, chunk_height), constant_values=-1),
        scales=scales,
        interleaved_cols=_interleave(spread, cols) if spread else None,
        spread=spread,
        num_cols=len(cols),
        is_consecutive=ids is None,
        chunk_height=chunk_height,
        joined_blocks=joined_blocks,
    )

    def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        position, carry = state
        # This is the whole chunk. On a mesh, `on_each_device` makes each device's share from `position` anew.
        chunk = source.chunk(position, cols, Spread())
        return position + chunk.length, body(carry, chunk)

    first, stop = span or (jnp.int32(0), num_ids)
    return lax.while_loop(lambda state: state[0] < stop, step, (first, carry))[1]


def usual_chunk_height(side: Side, joined_blocks: int) -> int:
    """Returns a little more than the number of rows of the mean length that fill a chunk."""
    mean_blocks = (len(side.block_rows) - side.chunk_blocks) / side.shape[0] + (joined_blocks - 1) / 2
    return int(1.1 * side.chunk_blocks / max(joined_blocks, mean_blocks)) + 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _ChunkSource:
    """What all chunks of one call of `for_each_chunk` are made from. It is a pytree, for `shard_map`."""

    side: Side
    queue: jax.Array  # the ids asked for, and a chunk's worth of padding
    scales: WeightScales
    interleaved_cols: jax.Array | None  # the columns' factors from `_interleave`, or None without a mesh
    spread: Spread = dataclasses.field(metadata={"static": True})
    num_cols: int = dataclasses.field(metadata={"static": True})  # the table's height, with any padding
    is_consecutive: bool = dataclasses.field(metadata={"static": True})  # whether all rows are asked for
    chunk_height: int = dataclasses.field(metadata={"static": True})
    joined_blocks: int = dataclasses.field(metadata={"static": True})

    def chunk(self, position: jax.Array, cols: jax.Array, spread: Spread) -> Chunk:
        """Returns the chunk that starts at this position of the queue.

        With a `spread`, it is this device's share, and `cols` is this device's part of `interleaved_cols`.
        """
        row_scales, col_scales = self.scales
        round_size = -(-self.side.chunk_blocks // self.joined_blocks) * self.joined_blocks
        if self.is_consecutive and self.joined_blocks == 1:
            plan = _plan_consecutive_rows(self.side, position, self.chunk_height)
        else:
            ids = lax.dynamic_slice_in_dim(self.queue, position, self.chunk_height)
            plan = _plan_any_rows(self.side, ids, round_size, self.joined_blocks)
        chunk_rows = _share(spread, plan.chunk_rows)

        def read_round(skip: jax.Array | int) -> Blocks:
            is_in_chunk, (columns, values, weights) = plan.read(skip, spread)
            is_stored = is_in_chunk & (columns >= 0)
            if spread:
                vectors = _take_interleaved(spread, cols, self.num_cols, jnp.where(is_stored, columns, -1))
                vectors = vectors.astype(jnp.promote_types(cols.dtype, "float32"))
            else:
                vectors = take_rows(cols, jnp.maximum(columns, 0), is_stored)
            if row_scales is not None:
                weights *= _gather(_gather(row_scales, plan.ids), chunk_rows)[:, None]
            if col_scales is not None:
                weights *= _gather(col_scales, jnp.maximum(columns, 0))
            values, weights = (jnp.where(is_stored, x, 0).astype(vectors.dtype) for x in (values, weights))
            return Blocks(chunk_rows, is_stored, columns, values, weights, vectors, spread)

        first_round = read_round(0)  # read once, however often the chunk is folded: the gather costs most

        def fold(function: Callable[[T, Blocks], T], carry: T) -> T:
            carry = function(carry, first_round)
            if not self.side.has_long_rows:
                return carry
            rounds = (plan.row_blocks[0] + round_size - 1) // round_size  # only a first row can be long
            return lax.fori_loop(
                jnp.int32(1), rounds, lambda i, carry: function(carry, read_round(i * round_size)), carry
            )

        is_used = plan.is_valid & plan.fits
        return Chunk(
            position=position,
            length=plan.fits.sum(dtype="int32"),
            ids=_share(spread, plan.ids),
            is_used=_share(spread, is_used),
            has_entries=_share(spread, is_used & (plan.row_blocks > 0)),
            fold=fold,
            spread=spread,
            source=self,
        )


class _Plan(NamedTuple):
    """Which rows fit into one chunk, and where the side stores their entries."""

    ids: jax.Array  # [rows], with those out of range replaced by one in range
    is_valid: jax.Array  # [rows], whether the id was in range
    fits: jax.Array  # [rows], true for a leading run of at least one
    row_blocks: jax.Array  # [rows], how many of the side's blocks each row has
    chunk_rows: jax.Array  # [blocks], the index of each block's row within the chunk
    # `read(skip, spread)` returns this device's share of the round that follows the first `skip` blocks: a
    # mask of what belongs to the chunk, and the columns, values and weights.
    read: Callable[[jax.Array | int, Spread], tuple[jax.Array, list[jax.Array]]]


def _plan_consecutive_rows(side: Side, first_row: jax.Array, chunk_height: int) -> _Plan:
    """Returns the plan of the chunk that starts at `first_row`, when all rows are taken in order.

    Consecutive rows have consecutive blocks, so it reads by slices, which are far cheaper than gathers.
    """
    rows = first_row + jnp.arange(chunk_height, dtype="int32")
    ids = jnp.minimum(rows, side.shape[0] - 1)
    start = side.row_starts[first_row]
    stops = _gather(side.row_starts, ids + 1)
    fits = (stops - start <= side.chunk_blocks) | (rows == first_row)

    def window(array: jax.Array, skip: jax.Array | int) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, start + skip, side.chunk_blocks, allow_negative_indices=False)

    def read(skip: jax.Array | int, spread: Spread) -> tuple[jax.Array, list[jax.Array]]:
        is_in_chunk = window(side.block_rows, skip) < first_row + fits.sum(dtype="int32")
        arrays = [_share(spread, window(x, skip)) for x in (side.columns, side.values, side.weights)]
        return _share(spread, is_in_chunk)[:, None], arrays

    chunk_rows = jnp.minimum(window(side.block_rows, 0) - first_row, chunk_height - 1)
    return _Plan(ids, rows < side.shape[0], fits, stops - _gather(side.row_starts, ids), chunk_rows, read)


def _plan_any_rows(side: Side, rows: jax.Array, round_size: int, joined_blocks: int) -> _Plan:
    """Returns the plan of a chunk of the ids `rows`, which it reads by gathers.

    A round has `round_size` of the side's blocks. Each `joined_blocks` of them make one block of the chunk.
    """
    is_valid = (rows >= 0) & (rows < side.shape[0])
    ids = jnp.where(is_valid, rows, 0)
    starts = _gather(side.row_starts, ids)
    row_blocks = jnp.where(is_valid, _gather(side.row_starts, ids + 1) - starts, 0)
    # The rows lie end to end in the chunk. These two count the chunk's joined blocks.
    lengths = (row_blocks + joined_blocks - 1) // joined_blocks
    ends = jnp.cumsum(lengths)
    fits = (ends * joined_blocks <= round_size) | (jnp.arange(len(rows)) == 0)
    # A block's row is the number of rows that end at or before the block.
    chunk_rows = jnp.cumsum(jnp.zeros(round_size // joined_blocks, "int32").at[ends[:-1]].add(1, mode="drop"))
    # For each of the chunk's blocks: the side's blocks that make it up, and where its row stops in the side.
    side_blocks = _gather(starts - (ends - lengths) * joined_blocks, chunk_rows)[:, None]
    side_blocks += jnp.arange(round_size, dtype="int32").reshape(-1, joined_blocks)
    stops = _gather(starts + row_blocks, chunk_rows)[:, None]

    def read(skip: jax.Array | int, spread: Spread) -> tuple[jax.Array, list[jax.Array]]:
        is_in_chunk = _share(spread, (side_blocks + skip < stops) & _gather(fits, chunk_rows)[:, None])
        index = jnp.where(is_in_chunk, _share(spread, side_blocks) + skip, 0)
        width = joined_blocks * BLOCK_SIZE
        arrays = [_gather(x, index).reshape(-1, width) for x in (side.columns, side.values, side.weights)]
        return jnp.repeat(is_in_chunk, BLOCK_SIZE, axis=1), arrays

    return _Plan(ids, is_valid, fits, row_blocks, chunk_rows, read)


# Communication between devices. Without a mesh, the first three functions do what one device would.


def _share(spread: Spread, array: jax.Array) -> jax.Array:
    """Returns this device's share of an array that all devices hold. Zeros fill up the last shares."""
    if not spread:
        return array
    shares = spread.pad(array).reshape(spread.devices, -1, *array.shape[1:])
    return lax.dynamic_index_in_dim(shares, lax.axis_index(spread.axes), keepdims=False)


def _all_shares(spread: Spread, share: jax.Array) -> jax.Array:
    """Returns all devices' shares, end to end."""
    return lax.all_gather(share, spread.axes, tiled=True) if spread else share


def _scatter_add(spread: Spread, share: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """Adds every device's `terms` at their `index` in the whole array, and returns this device's share."""
    if not spread:
        return share.at[index].add(terms, **_IN_BOUNDS)
    sums = jnp.zeros((spread.devices * len(share), *share.shape[1:]), share.dtype)
    return share + lax.psum_scatter(sums.at[index].add(terms, **_IN_BOUNDS), spread.axes, tiled=True)


def _interleave(spread: Spread, table: jax.Array) -> jax.Array:
    """Sends the rows of each shard of `table` to all devices in turn, for `_take_interleaved` to read.

    Ids are often numbered by popularity, and a long row's entries come in order. In a table that is cut into
    contiguous shards, one device would then have to send most of a chunk's vectors.
    """

    def send(shard: jax.Array) -> tuple[jax.Array, None]:
        by_device = spread.pad(shard).reshape(-1, spread.devices, shard.shape[1])
        return lax.collapse(lax.all_to_all(by_device, spread.axes, 1, 0, tiled=True), 0, 2), None

    return spread.map(send, spread.pad(table))[0]


def _take_interleaved(spread: Spread, part: jax.Array, height: int, ids: jax.Array) -> jax.Array:
    """Fetches rows of an interleaved table of `height` rows, given this device's `part`. -1 gives zeros."""
    old_shard, row_in_shard = jnp.divmod(ids, spread.padded(height) // spread.devices)
    turn, device = jnp.divmod(row_in_shard, spread.devices)
    new_ids = jnp.where(ids < 0, -1, device * len(part) + old_shard * (len(part) // spread.devices) + turn)
    (rows,) = exchange.take([part], [new_ids.ravel()], exchange.Owners(spread.axes))
    return rows.reshape(*ids.shape, -1)
