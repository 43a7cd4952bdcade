"""The gradients of many tables as a few matrices, so that a program need not grow with their number."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _placement as placement
from kfac_jax_port._placement import Spread
from kfac_jax_port._rows import exchange
from kfac_jax_port._rows.access import by_segment
from kfac_jax_port._rows.merging import first_occurrence
from kfac_jax_port._rows.row_sparse import RowSparse, unchecked
from kfac_jax_port._rows.tiling import Tiling
from kfac_jax_port._trees import working_dtype

_MOST_IDS = 2**31 - 1
_SMALL = 2**16  # entries of a dense gradient that cost less to copy, or to send to all devices, than a kernel

_Ids = Mapping[str, jax.Array]  # by table; its length stands for no row
_Kind = Callable[[str], Hashable]  # tables share a matrix if this is equal, and their width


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

    def on_each_device(self, fn: Callable[..., tuple[Any, Any]], *by_slot: Any) -> tuple[Any, Any]:
        """`fn(pack, *by_slot)`, which gives arrays with an entry for each slot, and totals."""
        return self._slots.map(fn, self, *by_slot)

    def across_devices(self, value: Any) -> Any:
        return self._slots.total(value)

    def total(self, values: Sequence[jax.Array]) -> jax.Array:
        """Each slot's sum of `values`, which are by table, one for each id that was asked for."""
        slots = self.tiling.edges[-1] * self._slots.devices
        return by_segment(self.spread.join(values), self.found, slots)

    def _parts(self) -> Iterator[tuple[int, Tiling, jax.Array]]:
        edges = itertools.pairwise(itertools.accumulate(self.counts, initial=0))
        return ((a, self.tiling.part(a, b), rows) for (a, b), rows in zip(edges, self.rows, strict=True))

    @functools.cached_property
    def squares(self) -> jax.Array:
        """Each slot's squared norm, as `(tiles, tile)`."""
        sums = [(tiling, jnp.sum(rows * rows, axis=1)) for _, tiling, rows in self._parts()]
        padded = [own if len(own) == tiling.edges[-1] else tiling.join([own]) for tiling, own in sums]
        return self.tiling.tiled(jax.lax.concatenate(padded, 0))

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


def merged(value: RowSparse) -> Merged:
    (pack,) = pack_sparse({"": value})
    return pack.merged({"": value})[""]


def pack_sparse(
    values: Mapping[str, RowSparse], wanted: _Ids | None = None, kind: _Kind = type
) -> list[Pack]:
    """Adds up repeated rows, and finds the `wanted` ids. Merging a result again leaves each row in place."""
    if wanted is None:
        wanted = dict.fromkeys(values, jnp.zeros(0, jnp.int32))
    spread, packs = Spread.of(values, wanted), []
    if spread and (short := {n: x for n, x in values.items() if x.num_rows <= spread.padded(len(x.rows))}):
        packs, values = _whole(short, wanted, kind), {n: x for n, x in values.items() if n not in short}
    for names in _groups(values, lambda value: value.num_rows, _MOST_IDS):
        own, asked = {name: values[name] for name in names}, {name: wanted[name] for name in names}
        packs.append(_shared_out(own, asked, kind, spread) if spread else _merge(own, asked, kind, spread))
    return packs


def _whole(values: Mapping[str, RowSparse], wanted: _Ids, kind: _Kind) -> list[Pack]:
    """On a mesh, short tables are summed as dense ones. A column of ones shows which rows are used."""
    matrices, ids = {}, {}
    for name, value in values.items():
        rows = value.rows.reshape(len(value.rows), math.prod(value.shape[1:])).astype(
            working_dtype(value.dtype)
        )
        sums = by_segment(jnp.pad(rows, [(0, 0), (0, 1)], constant_values=1), value.ids, value.num_rows)
        sums = placement.replicate(sums) if len(sums) * Spread.of(sums).devices <= len(rows) else sums
        matrices[name], ids[name] = (
            sums[:, :-1],
            jnp.where(sums[:, -1] > 0, jnp.arange(len(sums), dtype=jnp.int32), -1),
        )
    return [
        dataclasses.replace(x, ids=[ids[name] for name in x.names])
        for x in pack_dense(matrices, wanted, kind)
    ]


def _shared_out(values: Mapping[str, RowSparse], wanted: _Ids, kind: _Kind, spread: Spread) -> Pack:
    """Each id's rows add up on one of the devices that looked it up. Its owner may have no room for all."""
    lengths = {name: value.num_rows for name, value in values.items()}

    def own(entries: Any, wanted: _Ids) -> tuple[Pack, None]:
        shares = {name: unchecked(ids, rows, lengths[name]) for name, (ids, rows) in entries.items()}
        return _merge(shares, wanted, kind, spread), None

    entries = {name: (spread.pad(x.ids, lengths[name]), spread.pad(x.rows)) for name, x in values.items()}
    asked = {name: spread.pad(ids, lengths[name]) for name, ids in wanted.items()}
    return jax.jit(functools.partial(spread.map, own))(entries, asked)[0]


def pack_dense(matrices: Mapping[str, jax.Array], wanted: _Ids, kind: _Kind) -> list[Pack]:
    """A large gradient is not copied: it is a matrix of its own."""
    most, packs = _SMALL if any(map(placement.may_be_sharded, matrices.values())) else _MOST_IDS, []
    for group in _groups(matrices, lambda matrix: matrix.size, most):
        parts = _alike(group, lambda name: (kind(name), name if matrices[name].size > _SMALL else None))
        names = [name for part in parts for name in part]
        tiling = Tiling.of(*zip(*(matrices[name].shape for name in names), strict=True))
        asked, spread = [wanted[name] for name in names], Spread.of(matrices, wanted)
        found = _shifted(asked, tiling.lengths, tiling.edges, tiling.edges[-1], spread)
        own = [[matrices[name] for name in part] for part in parts]
        rows = [Tiling(tuple(map(len, x)), tiling.tile).join(x) if x[1:] else x[0] for x in own]
        packs.append(Pack(tuple(names), tiling, tuple(map(len, parts)), rows, [], found, spread))
    return packs


def _alike(names: Sequence[str], key: _Kind) -> list[list[str]]:
    groups: dict[Hashable, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return list(groups.values())


def _groups(values: Mapping[str, Any], size: Callable[[Any], int], most: int) -> list[list[str]]:
    """Names of one dtype, whose sizes add up to `most` at most. A larger one is alone."""
    groups: list[list[str]] = []
    for names in _alike(list(values), lambda name: working_dtype(values[name].dtype)):
        room = -1
        for name in sorted(names, key=lambda name: size(values[name])):
            if size(values[name]) > room:
                groups, room = [*groups, []], most
            groups[-1].append(name)
            room -= size(values[name])
    return groups


def _shifted(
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


def _merge(values: Mapping[str, RowSparse], wanted: _Ids, kind: _Kind, spread: Spread) -> Pack:
    """In a short table a row's slot is its id. In a long one it is a place where the id occurs.

    With a `spread` this is one device's part, and slots are numbered device after device.
    """
    ids = {name: placement.replicate(value.ids) for name, value in values.items()}
    lengths = {name: value.num_rows for name, value in values.items()}
    widths = {name: math.prod(value.shape[1:]) for name, value in values.items()}
    is_long = {name: lengths[name] > len(ids[name]) for name in values}
    parts = _alike(sorted(values, key=is_long.__getitem__, reverse=True), lambda x: (kind(x), widths[x]))
    names = [name for part in parts for name in part]
    tiling = Tiling.of([min(lengths[x], len(ids[x])) for x in names], [widths[x] for x in names])
    search = _Search(
        {name: ids[name] for name in names if is_long[name]}, wanted, lengths, tiling.tile, spread.axes
    )

    matrices, found, distinct, size = [], [], search.distinct(), tiling.edges[-1]
    for part in parts:
        first = names.index(part[0])
        own, start, targets = tiling.part(first, first + len(part)), tiling.edges[first], []
        count = own.edges[-1] if part[1:] else own.lengths[0]
        long, short = ([name for name in part if is_long[name] == flag] for flag in (True, False))
        if long:
            slots, hits = search.slots(long, count, size)
            targets.append(slots)
            found.append(jnp.where(hits >= 0, start + hits, -1))
        if short:
            ends, edges = [lengths[name] for name in short], np.array(own.edges[len(long) : -1])
            targets.append(_shifted([ids[name] for name in short], ends, edges, count))
            found.append(_shifted([wanted[name] for name in short], ends, start + edges, size))
            unused = jnp.full(count, -1, jnp.int32).at[targets[-1]]
            used = unused.set(jax.lax.concatenate([ids[name] for name in short], 0), mode="drop")
            distinct |= zip(short, own.split(used)[len(long) :], strict=True)
        rows = [placement.replicate(values[x].rows).reshape(len(ids[x]), widths[x]) for x in part]
        rows[: len(long)] = own.pad(rows[: len(long)]) if part[1:] else rows[: len(long)]
        entries = jax.lax.concatenate([x.astype(working_dtype(x.dtype)) for x in rows], 0)
        zeros, slots = jnp.zeros((count, entries.shape[1]), entries.dtype), jax.lax.concatenate(targets, 0)
        matrices.append(exchange.write(zeros, slots[: len(entries)], entries, spread.axes, "add"))
    counts, by_table = tuple(map(len, parts)), [distinct[name] for name in names]
    return Pack(
        tuple(names), tiling, counts, matrices, by_table, jax.lax.concatenate(found, 0), spread, bool(spread)
    )


class _Search:
    """One search for the slots in all long tables, whose ids are laid end to end."""

    def __init__(
        self, ids: _Ids, wanted: _Ids, lengths: Mapping[str, int], tile: int, axes: exchange.Axes
    ) -> None:
        self.ids, self.names, self.tiling = ids, list(ids), Tiling(tuple(map(len, ids.values())), tile)
        ends, asked, border = [lengths[x] for x in ids], [wanted[x] for x in ids], self.tiling.edges[-1]
        self.asked = list(itertools.accumulate(map(len, asked), initial=border))
        if ids:
            *starts, bound = itertools.accumulate(ends, initial=0)
            both = self.tiling.pad(list(ids.values()), _MOST_IDS) + asked
            keys = _shifted(both, ends * 2, starts * 2, bound)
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
