"""The gradients of many tables as a few matrices, so that a program need not grow with their number."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._placement import Spread, replicate
from kfac_jax_port._rows.access import by_segment
from kfac_jax_port._rows.row_sparse import RowSparse
from kfac_jax_port._rows.tiling import Tiling


class Merged(NamedTuple):
    """One table's part of a pack."""

    ids: jax.Array  # distinct; -1 in the unused slots
    rows: jax.Array  # zero in the unused slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pack:
    """A table has a slot for each of its rows, or for each entry of its gradient if those are fewer.

    On a mesh, each device has a pack of its own entries in the long tables. Its arrays are that device's
    share of these, and all methods but `merged` and `total` belong inside `on_each_device`.
    """

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    tiling: Tiling = dataclasses.field(metadata={"static": True})  # of the slots
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of the tables in each matrix
    rows: list[jax.Array]  # (slots, width). A table that has a matrix to itself is not padded
    ids: list[jax.Array]  # by table, of each slot's row, if the gradients are row-sparse
    found: jax.Array  # the slot of each id that was asked for, table after table; else an unused one or none
    spread: Spread = dataclasses.field(metadata={"static": True})  # of the ids that were asked for
    is_split: bool = dataclasses.field(default=False, metadata={"static": True})  # whether of the slots too

    @property
    def _slots(self) -> Spread:
        return self.spread if self.is_split else Spread()

    @property
    def is_everywhere(self) -> bool:
        """Whether every device should hold all of it. Tables that share a whole pack are small."""
        return not self.is_split and len(self.names) > 1

    def on_each_device(self, fn: Callable[..., tuple[Any, Any]], *by_slot: Any) -> tuple[Any, Any]:
        """`fn(pack, *by_slot)`, which gives arrays with an entry for each slot, and totals."""
        return self._slots.map(fn, self, *by_slot)

    def across_devices(self, value: Any) -> Any:
        return self._slots.total(value)

    def total(self, values: Sequence[jax.Array]) -> jax.Array:
        """Each slot's sum of `values`, which are by table, one for each id that was asked for."""
        slots = self.tiling.edges[-1] * self._slots.devices
        sums = by_segment(self.spread.join(values), self.found, slots)
        return replicate(sums) if self.is_everywhere else sums

    def _parts(self) -> Iterator[tuple[int, Tiling, jax.Array]]:
        edges = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        return ((a, self.tiling.part(a, b), rows) for (a, b), rows in zip(edges, self.rows, strict=True))

    def by_slot(self, fn: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """`fn` of each matrix of rows, which gives a few numbers for each row, as `(tiles, tile, ...)`."""
        found = [(tiling, fn(rows)) for _, tiling, rows in self._parts()]
        padded = [own if len(own) == tiling.edges[-1] else tiling.join([own]) for tiling, own in found]
        return self.tiling.tiled(jax.lax.concatenate(padded, 0))

    @functools.cached_property
    def squares(self) -> jax.Array:
        """Each slot's squared norm, as `(tiles, tile)`."""
        return self.by_slot(lambda rows: jnp.sum(rows * rows, axis=1))

    @functools.cached_property
    def sums(self) -> jax.Array:
        """Each tile's squared norm."""
        return self.squares.sum(1)

    def map_tiles(self, fn: Callable[[jax.Array, slice], jax.Array]) -> "Pack":
        """With other rows. `fn` takes some as `(tiles, tile, width)`, and their span among all tiles."""
        found = []
        for first, tiling, rows in self._parts():
            start, tiles = (
                self.tiling.edges[first] // tiling.tile,
                rows[None] if len(tiling.lengths) == 1 else tiling.tiled(rows),
            )
            found.append(fn(tiles, slice(start, start + len(tiles))).reshape(rows.shape))
        return dataclasses.replace(self, rows=found)

    def tables(self) -> list[jax.Array]:
        """Each one's rows."""
        return [own for _, tiling, rows in self._parts() for own in tiling.split(rows)]

    def merged(self, values: Mapping[str, RowSparse]) -> dict[str, Merged]:
        """By table, with rows shaped like those of `values`."""
        parts = zip(
            self.names, self.ids, self.on_each_device(lambda own: (own.tables(), None))[0], strict=True
        )
        return {n: Merged(ids, rows.reshape(len(ids), *values[n].shape[1:])) for n, ids, rows in parts}
