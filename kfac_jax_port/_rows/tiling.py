"""Arrays of different lengths as one, so that one operation serves them all."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The arrays lie end to end, each padded to whole tiles. So every tile has one owner."""

    lengths: tuple[int, ...]
    tile: int

    @classmethod
    def of(cls, lengths: Sequence[int], least: int) -> "Tiling":
        """About an eighth is padding, unless that takes tiles shorter than `least`."""
        longest, mean = max(lengths), sum(lengths) // len(lengths)
        tile = longest if 7 * longest <= 8 * mean else min(longest, max(mean // 4, least))
        return cls(tuple(lengths), max(tile, 1))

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

    def pad(self, arrays: Sequence[jax.Array], fill: Any = 0, first: int = 0) -> list[jax.Array]:
        """Some consecutive arrays, from the `first` on, each with its padding."""
        gaps = [tiles * self.tile - len(x) for tiles, x in zip(self._tiles[first:], arrays, strict=False)]
        return [
            jax.lax.pad(x, np.array(fill, x.dtype), [(0, gap, 0), *[(0, 0, 0)] * (x.ndim - 1)]) if gap else x
            for x, gap in zip(arrays, gaps, strict=True)
        ]

    def join(self, arrays: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(self.pad(arrays))

    def split(self, joined: jax.Array) -> list[jax.Array]:
        """The arrays that `joined` is long enough for."""
        spans = ((at, n) for at, n in zip(self.edges, self.lengths, strict=False) if at < len(joined))
        return [jax.lax.slice_in_dim(joined, start, start + length) for start, length in spans]

    def tiled(self, joined: jax.Array) -> jax.Array:
        """As `(tiles, tile, ...)`."""
        return joined.reshape(len(joined) // self.tile, self.tile, *joined.shape[1:])

    def totals(self, tiled: jax.Array) -> jax.Array:
        """Each array's sum, from `(tiles, tile)`."""
        sums, count = tiled.sum(1), len(self.lengths)
        if len(sums) == count:
            return sums
        return jnp.where(self.owners == np.arange(count)[:, None], sums, 0).sum(1)


def pick(values: jax.Array, places: np.ndarray) -> jax.Array:
    """`values[places]`, with no gather where that changes nothing."""
    if np.array_equal(places, np.arange(len(places))):
        return values[: len(places)]
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)
