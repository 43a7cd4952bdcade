"""Walks over rows of any length in chunks of one static shape.

Each row's entries are cut into tiles of a few entries, so a row is padded by less than a tile. A chunk is as
many whole rows as fit into a fixed number of tiles. A row that is longer than that has a chunk to itself,
and is read in several rounds. On a mesh the devices divide each chunk, as `_shares` describes.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from .. import _placement as placement
from .._placement import Spread
from ._layout import TILE, Side
from ._shares import add_at, dealt, joined, on_each_device, share, take_dealt

T = TypeVar("T")
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def einsum(subscripts: str, *operands: jax.Array) -> jax.Array:
    """Accelerators multiply in TF32 or bfloat16 by default, which is too coarse for normal equations."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


def take(table: jax.Array, ids: jax.Array, keep: jax.Array) -> jax.Array:
    """`table[ids]` in float32 at least, with zeros where `keep` is false. The ids must be in range."""
    # XLA's CPU code for a scaled gather is three times as fast as for a plain or a selected one.
    return table.at[ids].get(**_IN_BOUNDS) * keep.astype(jnp.promote_types(table.dtype, "float32"))[..., None]


class Tiles(NamedTuple):
    """Stored entries of a chunk's rows. Padding has zero values, weights and vectors."""

    slot: jax.Array  # [tiles], which of the chunk's rows each tile belongs to
    stored: jax.Array  # [tiles, width], false for padding
    columns: jax.Array  # [tiles, width]
    values: jax.Array  # [tiles, width]
    weights: jax.Array  # [tiles, width]
    vectors: jax.Array  # [tiles, width, rank], the columns' factors
    spread: Spread  # the devices that hold the chunk's other tiles, if any

    def predict(self, rows: jax.Array) -> jax.Array:
        """Each entry's `u_i·v_j`, from the chunk's `[slots, rank]` factors."""
        rows = joined(self.spread, rows)
        return einsum("twr,tr->tw", self.vectors, take(rows, self.slot, self.stored[:, 0]))

    def combine(self, coefficients: jax.Array) -> jax.Array:
        """Each tile's sum of vectors, given a coefficient for each entry."""
        return einsum("twr,tw->tr", self.vectors, coefficients)


class Chunk(NamedTuple):
    """Some rows, one in each slot. Inside `divided`, it is one device's share of the slots and tiles."""

    position: jax.Array  # of the first slot among the ids asked for
    length: jax.Array  # how many of those ids the whole chunk covers
    ids: jax.Array  # [slots], always in range
    used: jax.Array  # [slots], false for padding and for rows that had to wait for the next chunk
    filled: jax.Array  # [slots], true for used rows that have entries
    fold: Callable[[Callable[[Any, Tiles], Any], Any], Any]  # folds a function over the rounds
    spread: Spread  # the devices that hold the other shares, if any
    walk: "_Walk"

    def read(self, table: jax.Array, keep: jax.Array) -> jax.Array:
        """The rows' factors, with zeros where `keep` is false."""
        if not self.walk.consecutive or placement.may_be_sharded(table):
            return take(table, self.ids, keep)  # a slice of a sharded table would all-gather it
        slots = len(self.ids)  # a slice streams from memory, ten times as fast as the gather on a CPU
        start = jnp.minimum(self.position, len(table) - slots)
        window = jnp.pad(lax.dynamic_slice_in_dim(table, start, slots), ((0, slots), (0, 0)))
        rows = lax.dynamic_slice_in_dim(window, self.position - start, slots)
        return jnp.where(keep[:, None], rows, 0).astype(jnp.promote_types(table.dtype, "float32"))

    def add(self, start: jax.Array, per_tile: Callable[[Tiles], jax.Array]) -> jax.Array:
        """Adds a value computed for each tile to its row of `start`."""
        return self.fold(lambda total, tiles: add_at(self.spread, total, tiles.slot, per_tile(tiles)), start)

    def divided(
        self, function: Callable[..., tuple[Any, Any]], rows: jax.Array, *args: Any
    ) -> tuple[Any, Any]:
        """Calls `function(chunk, rows, *args)` on each device, with its shares of the chunk and of `rows`.

        The function must not close over arrays. It returns an array by slot and a tree of sums, either of
        which may be None. Returns the arrays of all devices joined, and the totals of their sums.
        """
        spread, slots = self.walk.spread, len(self.ids)
        if not spread:
            return function(self, rows, *args)

        def on_share(hand: jax.Array, walk: _Walk, position: jax.Array, rows: jax.Array, *args: Any) -> Any:
            by_slot, sums = function(walk.chunk(position, hand, spread), share(spread, rows), *args)
            return None if by_slot is None else joined(spread, by_slot)[:slots], spread.total(sums)

        return on_each_device(
            spread,
            on_share,
            self.walk.dealt_cols,
            dataclasses.replace(self.walk, dealt_cols=None),
            self.position,
            rows,
            *args,
        )


class _Plan(NamedTuple):
    ids: jax.Array
    valid: jax.Array  # [slots]
    fits: jax.Array  # [slots], true for a leading run of at least one
    sizes: jax.Array  # [slots], in stored tiles
    slot: jax.Array  # [tiles]
    # From the number of tiles to skip, to this device's share of a mask and the columns, values and weights.
    read: Callable[[Any, Spread], tuple[jax.Array, list[jax.Array]]]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Walk:
    """What all chunks of one walk over the rows are made from."""

    side: Side
    queue: jax.Array  # the ids asked for, and a chunk's worth of padding
    scales: tuple[Any, Any]
    dealt_cols: Any  # the columns' factors, from `dealt`; None without a mesh
    spread: Spread = dataclasses.field(metadata={"static": True})
    num_cols: int = dataclasses.field(metadata={"static": True})  # the table's, which may be padded
    consecutive: bool = dataclasses.field(metadata={"static": True})
    slots: int = dataclasses.field(metadata={"static": True})
    join: int = dataclasses.field(metadata={"static": True})

    def chunk(self, position: jax.Array, cols: jax.Array, spread: Spread) -> Chunk:
        """Returns the chunk at `position`, or with a `spread` this device's share, from its dealt `cols`."""
        side, (row_scales, col_scales) = self.side, self.scales
        round_size = -(-side.chunk_tiles // self.join) * self.join
        if self.consecutive and self.join == 1:
            plan = _plan_run(side, position, self.slots)
        else:
            plan = _plan_any(
                side, lax.dynamic_slice_in_dim(self.queue, position, self.slots), round_size, self.join
            )
        slot = share(spread, plan.slot)

        def read(skip: jax.Array | int) -> Tiles:
            wanted, (columns, values, weights) = plan.read(skip, spread)
            stored = wanted & (columns >= 0)
            if spread:
                vectors = take_dealt(spread, cols, self.num_cols, jnp.where(stored, columns, -1))
                vectors = vectors.astype(jnp.promote_types(cols.dtype, "float32"))
            else:
                vectors = take(cols, jnp.maximum(columns, 0), stored)
            if row_scales is not None:
                weights *= _at(_at(row_scales, plan.ids), slot)[:, None]
            if col_scales is not None:
                weights *= _at(col_scales, jnp.maximum(columns, 0))
            values, weights = (jnp.where(stored, x, 0).astype(vectors.dtype) for x in (values, weights))
            return Tiles(slot, stored, columns, values, weights, vectors, spread)

        first_round = read(0)  # read once, however often the chunk is folded: the gather costs most

        def fold(function: Callable[[Any, Tiles], Any], total: Any) -> Any:
            total = function(total, first_round)
            if not side.has_long_rows:
                return total
            rounds = (plan.sizes[0] + round_size - 1) // round_size
            return lax.fori_loop(jnp.int32(1), rounds, lambda i, x: function(x, read(i * round_size)), total)

        used = plan.valid & plan.fits
        ids, used, filled = (share(spread, x) for x in (plan.ids, used, used & (plan.sizes > 0)))
        return Chunk(position, plan.fits.sum(dtype="int32"), ids, used, filled, fold, spread, self)


def for_each_chunk(
    body: Callable[[T, Chunk], T],
    carry: T,
    side: Side,
    cols: jax.Array,
    ids: jax.Array | None,
    *,
    join: int = 1,
    slots: int | None = None,
    scales: tuple[Any, Any] = (None, None),
) -> T:
    """Folds `body` over the rows `ids`, or over all, with `join` stored tiles as one. Bad ids are padding.

    `scales` multiply the entries' weights, by row and by column.
    """
    num_ids = side.shape[0] if ids is None else len(ids)
    if num_ids == 0:
        return carry
    if slots is None:  # a little more than rows of the mean size would fill
        mean_size = (len(side.owners) - side.chunk_tiles) / side.shape[0] + (join - 1) / 2
        slots = int(1.1 * side.chunk_tiles / max(join, mean_size)) + 1
    slots = min(slots, num_ids)
    queue = jnp.arange(num_ids, dtype="int32") if ids is None else ids
    queue = jnp.pad(queue, (0, slots), constant_values=-1)
    spread = Spread.of(cols, side, carry)
    dealt_cols = dealt(spread, cols) if spread else None
    walk = _Walk(side, queue, scales, dealt_cols, spread, len(cols), ids is None, slots, join)

    def step(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        position, carry = state
        chunk = walk.chunk(position, cols, Spread())
        return position + chunk.length, body(carry, chunk)

    return lax.while_loop(lambda state: state[0] < num_ids, step, (jnp.int32(0), carry))[1]


def _at(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(**_IN_BOUNDS)


def _plan_run(side: Side, first_row: jax.Array, slots: int) -> _Plan:
    """Consecutive rows have consecutive tiles, and slices are far cheaper than gathers."""
    height = side.shape[0]
    rows = first_row + jnp.arange(slots, dtype="int32")
    ids = jnp.minimum(rows, height - 1)
    start, stops = side.offsets[first_row], _at(side.offsets, ids + 1)
    fits = (stops - start <= side.chunk_tiles) | (rows == first_row)

    def window(array: jax.Array, skip: Any) -> jax.Array:
        return lax.dynamic_slice_in_dim(array, start + skip, side.chunk_tiles, allow_negative_indices=False)

    def read(skip: Any, spread: Spread) -> tuple[jax.Array, list[jax.Array]]:
        wanted = window(side.owners, skip) < first_row + fits.sum(dtype="int32")
        arrays = [share(spread, window(x, skip)) for x in (side.columns, side.values, side.weights)]
        return share(spread, wanted)[:, None], arrays

    slot = jnp.minimum(window(side.owners, 0) - first_row, slots - 1)
    return _Plan(ids, rows < height, fits, stops - _at(side.offsets, ids), slot, read)


def _plan_any(side: Side, rows: jax.Array, round_size: int, join: int) -> _Plan:
    valid = (rows >= 0) & (rows < side.shape[0])
    ids = jnp.where(valid, rows, 0)
    starts = _at(side.offsets, ids)
    sizes = jnp.where(valid, _at(side.offsets, ids + 1) - starts, 0)
    needed = (sizes + join - 1) // join
    ends = jnp.cumsum(needed)
    fits = (ends * join <= round_size) | (jnp.arange(len(rows)) == 0)
    # A tile's slot is the number of rows that end at or before it.
    slot = jnp.cumsum(jnp.zeros(round_size // join, "int32").at[ends[:-1]].add(1, mode="drop"))
    first = _at(starts - (ends - needed) * join, slot)[:, None]
    first += jnp.arange(round_size, dtype="int32").reshape(-1, join)
    stop = _at(starts + sizes, slot)[:, None]

    def read(skip: Any, spread: Spread) -> tuple[jax.Array, list[jax.Array]]:
        wanted = share(spread, (first + skip < stop) & _at(fits, slot)[:, None])
        tiles = jnp.where(wanted, share(spread, first) + skip, 0)
        arrays = [_at(x, tiles).reshape(-1, join * TILE) for x in (side.columns, side.values, side.weights)]
        return jnp.repeat(wanted, TILE, axis=1), arrays

    return _Plan(ids, valid, fits, sizes, slot, read)
