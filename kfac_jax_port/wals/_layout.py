"""One side of a problem: as a list of entries on the host, and as tiles on the device."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.sparse

from .._placement import default_platform
from ._limits import MOST_ENTRIES, RENUMBER, check_memory
from ._objective import Objective

TILE = 8  # each row's entries are padded to a multiple of this
_HISTORY = 4096  # a single row or column has one layout's shape up to this many entries


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Side:
    """The problem seen by rows, as CSR of tiles. The columns' side is that of the transposed problem."""

    offsets: jax.Array  # [rows + 1], each row's first tile
    owners: jax.Array  # [tiles], each tile's row; a chunk's worth of empty tiles follows the last row's
    columns: jax.Array  # [tiles, TILE], -1 for padding
    values: jax.Array  # [tiles, TILE]
    weights: jax.Array  # [tiles, TILE], what an entry adds to the unobserved weight, by the stated options
    gains: jax.Array  # [rows], the sum of those
    stated: Objective  # in this side's orientation
    default_regularization: jax.Array
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(metadata={"static": True})
    chunk_tiles: int = dataclasses.field(metadata={"static": True})
    has_long_rows: bool = dataclasses.field(metadata={"static": True})  # longer than a chunk
    has_negative_weights: bool = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class HostSide:
    """What a `Side` is made from. Within each row, the entries come in order of column."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    shape: tuple[int, int]
    stated: Objective
    transposed: bool
    has_negative_weights: bool
    default_regularization: float
    chunk_tiles: int
    dtype: Any
    _laid_out: Side | None = None


def default_chunk_tiles() -> int:
    return (2**12 if default_platform() == "cpu" else 2**18) // TILE


def on_device(side: Side | HostSide) -> Side:
    """The side as tiles, laid out at most once."""
    if not isinstance(side, HostSide):
        return side
    if side._laid_out is not None:
        return side._laid_out
    tiled = jax.device_put(_tiled(side))
    # A trace, a mesh or a change of `jax_enable_x64` shapes this copy, and may end before the next call.
    leaf = tiled.values
    if not isinstance(leaf, jax.core.Tracer) and not leaf.committed and leaf.dtype == side.dtype:
        side._laid_out = tiled
    return tiled


def _tiled(side: HostSide) -> Side:
    """The side with NumPy arrays as its leaves."""
    height, dtype, size = side.shape[0], side.dtype, len(side.rows)
    if size > MOST_ENTRIES:
        raise ValueError(
            f"matrix has {size:,} entries, and the limit is {MOST_ENTRIES:,}. Sample or split it."
        )
    what = f"Laying out {size:,} entries in {height:,} {'columns' if side.transposed else 'rows'}"
    check_memory(what, 64 * height + 48 * size, f"{RENUMBER} Else sample or split the matrix.")
    # A value and its weight are sorted as one complex number: gathering them afterwards would miss the cache.
    pairs = np.empty(size, np.result_type(dtype, np.complex64))
    pairs.real, pairs.imag = side.values, side.weights
    by_row = scipy.sparse.csr_array((pairs, (side.rows, side.columns)), side.shape)
    lengths = np.diff(by_row.indptr)
    tiles = -(-lengths // TILE)
    offsets: Any = np.concatenate([[0], np.cumsum(tiles)])
    capacity = _capacity(int(offsets[-1]), side.shape)
    chunk_tiles = min(side.chunk_tiles, max(capacity, default_chunk_tiles()))  # more would be all padding
    capacity += chunk_tiles
    spans = np.stack([lengths, tiles * TILE - lengths], axis=1).ravel()  # each row's entries and padding
    stored = np.repeat(np.tile([True, False], height), spans)

    def tiled(entries: np.ndarray, padding: int, dtype: Any) -> Any:
        array = np.full(capacity * TILE, padding, dtype)
        array[: len(stored)][stored] = entries
        return array.reshape(capacity, TILE)

    owners: Any = np.repeat(np.arange(height + 1, dtype=np.int32), np.diff(offsets, append=capacity))
    weights = tiled(by_row.data.imag, 0, dtype)
    gains: Any = np.bincount(owners, np.einsum("tw->t", weights))[:height]
    numbers: Any = jax.tree.map(lambda x: np.asarray(x, dtype), (side.stated, side.default_regularization))
    return Side(
        offsets=offsets.astype(np.int32),
        owners=owners,
        columns=tiled(by_row.indices, -1, np.int32),
        values=tiled(by_row.data.real, 0, dtype),
        weights=weights,
        gains=gains.astype(dtype),
        stated=numbers[0],
        default_regularization=numbers[1],
        shape=side.shape,
        transposed=side.transposed,
        chunk_tiles=chunk_tiles,
        has_long_rows=bool(tiles.max() > chunk_tiles),
        has_negative_weights=side.has_negative_weights,
    )


def _capacity(tiles: int, shape: tuple[int, int]) -> int:
    """The next of a few sizes, so that matrices with about as many entries share compiled code."""
    if 1 in shape:  # histories come in every length
        least = min(_HISTORY // TILE if shape[0] == 1 else _HISTORY, max(shape))
        return least if tiles <= least else 2 ** (tiles - 1).bit_length()
    step = max(128, 2 ** (tiles.bit_length() - 4))
    return (tiles // step + 1) * step
