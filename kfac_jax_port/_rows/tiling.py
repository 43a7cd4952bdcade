"""Arrays of different lengths as one, so that one operation serves them all."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_WIDEST = 1024  # a wider row's factor is diagonal, and costs little to copy for each tile


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The arrays lie end to end, each padded to whole tiles. So every tile has one owner."""

    lengths: tuple[int, ...]
    tile: int

    @classmethod
    def of(cls, lengths: Sequence[int], widths: Sequence[int]) -> "Tiling":
        """About an eighth of the entries is padding, unless that takes tiles shorter than a row is wide."""
        longest, mean = max(lengths), int(np.average(lengths, weights=np.maximum(widths, 1)))
        tile = longest if 7 * longest <= 8 * mean else min(longest, max(mean // 4, min(max(widths), _WIDEST)))
        # Tables that are longer than the batch have equal lengths, which a divisor leaves unpadded.
        return cls(
            tuple(lengths),
            next((n for n in range(tile, tile * 2 // 3, -1) if longest % n == 0), max(tile, 1)),
        )

    def part(self, start: int, stop: int) -> "Tiling":
        return Tiling(self.lengths[start:stop], self.tile)

    @property
    def _tiles(self) -> list[int]:
        return [max(-(-length // self.tile), 1) for length in self.lengths]

    @property
    def edges(self) -> list[int]:
        """Where each array starts, and then where the padding of the last ends."""
        return (self.tile * np.cumsum([0, *self._tiles])).tolist()

    @property
    def owners(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.lengths), dtype=np.int32), self._tiles)

    def pad(self, arrays: Sequence[jax.Array], fill: Any = 0) -> list[jax.Array]:
        """The first arrays, each with its padding."""
        gaps = [tiles * self.tile - len(x) for tiles, x in zip(self._tiles, arrays, strict=False)]
        return [
            jax.lax.pad(x, np.array(fill, x.dtype), [(0, gap, 0), *[(0, 0, 0)] * (x.ndim - 1)]) if gap else x
            for x, gap in zip(arrays, gaps, strict=True)
        ]

    def join(self, arrays: Sequence[jax.Array], fill: Any = 0) -> jax.Array:
        return jax.lax.concatenate(self.pad(arrays, fill), 0)

    def place(self, arrays: Sequence[jax.Array]) -> jax.Array:
        """`join`, for rows that are being gathered. In a concatenation, a CPU does that entry by entry."""
        joined = jnp.zeros_like(arrays[0], shape=(self.edges[-1], *arrays[0].shape[1:]))
        for start, array in zip(self.edges, arrays, strict=False):
            joined = jax.lax.dynamic_update_slice_in_dim(joined, array, start, 0)
        return joined

    def split(self, joined: jax.Array) -> list[jax.Array]:
        spans = zip(self.edges, self.lengths, strict=False)
        return [jax.lax.slice_in_dim(joined, start, start + length) for start, length in spans]

    def tiled(self, joined: jax.Array) -> jax.Array:
        """As `(tiles, tile, ...)`."""
        return joined.reshape(len(joined) // self.tile, self.tile, *joined.shape[1:])
