"""Sums over long segments that stay accurate.

`segment_sum` adds one entry after the other, and a million times 0.1 comes to 100,958. Here a long segment
is first dealt out to partial sums of about a thousand entries each.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

_RUN = 1024


class Segments(NamedTuple):
    levels: list[tuple[jax.Array, int]]  # where each term goes, and the number of sums that this makes

    @classmethod
    def of(cls, ids: jax.Array, size: int, longest: int | None = None) -> "Segments":
        """For `size` segments of at most `longest` terms. An entry whose id is `size` is in none."""
        levels, longest = [], len(ids) if longest is None else min(longest, len(ids))
        while longest > _RUN and size:
            lanes = 1 + jax.ops.segment_sum(jnp.ones_like(ids), ids, size) // _RUN  # sums for each segment
            ends, total = jnp.cumsum(lanes), size + len(ids) // _RUN
            # Multiples of the golden ratio spread a segment's entries evenly, whatever their stride.
            spread = (jnp.arange(len(ids), dtype=jnp.uint32) * jnp.uint32(0x9E3779B9) >> 8).astype(ids.dtype)
            levels.append((jnp.where(ids < size, ends[ids] - 1 - spread % lanes[ids], total), total))
            ids = jnp.cumsum(jax.ops.segment_sum(jnp.ones_like(ends), ends, total))
            longest = longest // _RUN + 1
        return cls([*levels, (ids, size)])

    def sum(self, data: jax.Array) -> jax.Array:
        for ids, size in self.levels:
            data = jax.ops.segment_sum(data, ids, size)
        return data

    def spread(self, totals: jax.Array) -> jax.Array:
        """Each entry's segment's value. Going level by level makes its gradient an accurate sum too."""
        for ids, _ in reversed(self.levels):
            totals = totals.at[ids].get(mode="clip")
        return totals
