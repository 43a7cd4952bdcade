"""Finding the slots of a pack that ids go to."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._checks import MOST_ROWS
from kfac_jax_port._placement import Spread
from kfac_jax_port._rows import exchange
from kfac_jax_port._rows.merging import first_occurrence
from kfac_jax_port._rows.tiling import Tiling

Ids = Mapping[str, jax.Array]  # by table; its length stands for no row


def shifted(
    ids: Sequence[jax.Array], lengths: Sequence[int], starts: Any, nowhere: int, spread: Spread | None = None
) -> jax.Array:
    """Some tables' ids, each moved to its table's start. Neighbours that have as many share a kernel."""
    if spread:
        triples = zip(ids, lengths, starts, strict=False)
        return spread.join(
            [jnp.where(x < length, x + start, nowhere) for x, length, start in triples], nowhere
        )
    parts = []
    for _, run in itertools.groupby(zip(ids, lengths, starts, strict=False), lambda x: len(x[0])):
        own, *numbers = zip(*run, strict=True)
        joined, (length, start) = jax.lax.concatenate(own, 0), np.array(numbers, np.int32)[..., None]
        joined = joined.reshape(len(own), len(own[0]))
        parts.append(jnp.where(joined < length, joined + start, nowhere).ravel())
    return jax.lax.concatenate(parts, 0)


class Search:
    """One search for the slots in all long tables, whose ids are laid end to end."""

    def __init__(
        self, ids: Ids, wanted: Ids, lengths: Mapping[str, int], tile: int, axes: exchange.Axes
    ) -> None:
        self.ids, self.names, self.tiling = ids, list(ids), Tiling(tuple(map(len, ids.values())), tile)
        ends, asked, border = [lengths[x] for x in ids], [wanted[x] for x in ids], self.tiling.edges[-1]
        self.asked = list(itertools.accumulate(map(len, asked), initial=border))
        if ids:
            *starts, bound = itertools.accumulate(ends, initial=0)
            both = self.tiling.pad(list(ids.values()), MOST_ROWS) + asked
            keys = shifted(both, ends * 2, starts * 2, bound)
            if axes:
                places = jnp.arange(len(keys), dtype=jnp.int32)
                offers = jnp.where(places < border, places, -1)
                self.device, self.first = exchange.elect([keys], offers, keys < bound, axes)
                self.own = jnp.where(self.device == jax.lax.axis_index(axes), self.first, -1)
            else:
                first = first_occurrence(keys, bound=bound)
                self.device, self.first = None, jnp.where((keys < bound) & (first < border), first, -1)
                self.own = self.first

    def slots(self, names: list[str], *strides: int) -> Iterator[jax.Array]:
        """Of some neighbours' entries and of their wanted ids, from the first table's on; else negative.

        Each of the two counts its `strides` slots for a device.
        """
        start, stop = self.names.index(names[0]), self.names.index(names[-1]) + 1
        for edges, stride in zip((self.tiling.edges, self.asked), strides, strict=True):
            slots = self.first[edges[start] : edges[stop]] - self.tiling.edges[start]
            if self.device is not None:
                slots += jnp.where(slots >= 0, self.device[edges[start] : edges[stop]] * stride, 0)
            yield slots

    def distinct(self) -> dict[str, jax.Array]:
        """By table, its `Merged.ids`."""
        if not self.ids:
            return {}
        ids = self.tiling.join(list(self.ids.values()))
        ids = jnp.where(self.own[: len(ids)] == jnp.arange(len(ids)), ids, -1)
        return dict(zip(self.names, self.tiling.split(ids), strict=True))
