"""One side of a problem: as a list of entries on the host, and as tiles on the device."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.sparse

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
    weights: jax.Array  # [tiles, TILE], what a stored entry adds to the unobserved weight
    ridge: jax.Array  # [rows], each row's λ
    unobserved_weight: jax.Array
    mean_weights: jax.Array  # [rows], over all of a row's cells
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    chunk_tiles: int = dataclasses.field(metadata={"static": True})
    has_long_rows: bool = dataclasses.field(metadata={"static": True})  # longer than a chunk


@dataclasses.dataclass
class HostSide:
    """What a `Side` is made from. Within each row, the entries come in order of column."""

    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    weights: np.ndarray
    shape: tuple[int, int]
    unobserved_weight: float
    regularization: float
    frequency_exponent: float
    chunk_tiles: int
    dtype: Any
    _laid_out: Side | None = None

    def ridge(self, total_weight: Any) -> Any:
        """The λ of a row whose cells have this weight in all."""
        return self.regularization * total_weight**self.frequency_exponent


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
    (height, width), dtype, size = side.shape, side.dtype, len(side.rows)
    if size > 2**30:
        raise ValueError(f"matrix has {size} entries, and 32-bit offsets allow 2**30. Sample or split it.")
    positions = scipy.sparse.csr_array((np.arange(size), (side.rows, side.columns)), side.shape)
    lengths = np.diff(positions.indptr)
    tiles = -(-lengths // TILE)
    offsets: Any = np.concatenate([[0], np.cumsum(tiles)])
    capacity = _capacity(int(offsets[-1]), side.shape) + side.chunk_tiles
    places = np.arange(size) + np.repeat(offsets[:-1] * TILE - positions.indptr[:-1], lengths)

    def tiled(entries: np.ndarray, padding: int, dtype: Any) -> Any:
        array = np.full(capacity * TILE, padding, dtype)
        array[places] = entries
        return array.reshape(capacity, TILE)

    owners: Any = np.repeat(np.arange(height + 1, dtype=np.int32), np.diff(offsets, append=capacity))
    weights = tiled(side.weights[positions.data], 0, dtype)
    totals: Any = side.unobserved_weight * width + np.bincount(owners, np.einsum("tw->t", weights))[:height]
    unobserved: Any = np.asarray(side.unobserved_weight, dtype)
    return Side(
        offsets=offsets.astype(np.int32),
        owners=owners,
        columns=tiled(positions.indices, -1, np.int32),
        values=tiled(side.values[positions.data], 0, dtype),
        weights=weights,
        ridge=side.ridge(totals).astype(dtype),
        unobserved_weight=unobserved,
        mean_weights=(totals / width).astype(dtype),
        shape=side.shape,
        chunk_tiles=side.chunk_tiles,
        has_long_rows=bool(tiles.max() > side.chunk_tiles),
    )


def _capacity(tiles: int, shape: tuple[int, int]) -> int:
    """The next of a few sizes, so that matrices with about as many entries share compiled code."""
    if 1 in shape:  # histories come in every length
        least = min(_HISTORY // TILE if shape[0] == 1 else _HISTORY, max(shape))
        return least if tiles <= least else 2 ** (tiles - 1).bit_length()
    step = max(128, 2 ** (tiles.bit_length() - 4))
    return (tiles // step + 1) * step
