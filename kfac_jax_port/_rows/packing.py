"""The gradients of tables of one width as one matrix, so that a program need not grow with their number."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows.merging import first_occurrence
from kfac_jax_port._rows.row_sparse import RowSparse
from kfac_jax_port._rows.tiling import Tiling
from kfac_jax_port._trees import working_dtype

_MOST_IDS = 2**31 - 1
_SMALL = 2**16  # entries of a dense gradient that cost less to copy, or to send to all devices, than a kernel

_Ids = Mapping[str, jax.Array]  # by table; its length stands for no row


class Merged(NamedTuple):
    """One table's part of a pack."""

    ids: jax.Array  # distinct; -1 in the unused slots
    rows: jax.Array  # zero in the unused slots


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Pack:
    """A table has a slot for each of its rows, or for each entry of its gradient if those are fewer."""

    names: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    tiling: Tiling = dataclasses.field(metadata={"static": True})
    rows: jax.Array  # (slots, width), of all tables but the last few
    apart: list[jax.Array]  # the rows of those: large dense gradients, which are not copied
    ids: jax.Array | None  # of each slot's row in its own table, if the gradients are row-sparse
    found: jax.Array  # the slot of each id that was asked for, table after table; else an unused one or none

    def squares(self) -> jax.Array:
        """Each slot's squared norm, as `(tiles, tile)`."""
        joined, *apart = (jnp.sum(rows * rows, axis=1) for rows in (self.rows, *self.apart))
        return self.tiling.tiled(jnp.concatenate([joined, *self.tiling.pad(apart, first=self._joined)]))

    def map_tiles(self, fn: Callable[[jax.Array, np.ndarray], jax.Array]) -> "Pack":
        """With other rows. `fn` takes them as `(tiles, tile, width)`, and each tile's place in `names`."""
        tiles = self.tiling.tiled(self.rows)
        rows = fn(tiles, self.tiling.owners[: len(tiles)]).reshape(self.rows.shape)
        apart = [fn(own[None], np.array([place]))[0] for place, own in enumerate(self.apart, self._joined)]
        return dataclasses.replace(self, rows=rows, apart=apart)

    def scaled(self, scales: jax.Array) -> list[jax.Array]:
        """Each table's rows, times a number for each slot."""
        tables = zip(
            self.tiling.split(self.rows) + self.apart, self.tiling.split(scales.ravel()), strict=True
        )
        return [rows * scale[:, None] for rows, scale in tables]

    @property
    def _joined(self) -> int:
        return len(self.names) - len(self.apart)

    def merged(self, values: Mapping[str, RowSparse]) -> dict[str, Merged]:
        """By table, with rows shaped like those of `values`."""
        assert self.ids is not None
        parts = zip(self.names, self.tiling.split(self.ids), self.tiling.split(self.rows), strict=True)
        return {n: Merged(ids, rows.reshape(len(ids), *values[n].shape[1:])) for n, ids, rows in parts}


def pack_sparse(values: Mapping[str, RowSparse], wanted: _Ids | None = None) -> list[Pack]:
    """Adds up repeated rows, and finds the `wanted` ids. Merging a result again leaves each row in place."""
    if wanted is None:
        wanted = dict.fromkeys(values, jnp.zeros(0, jnp.int32))
    groups = _groups({name: value.num_rows for name, value in values.items()}, _MOST_IDS)
    return [_merge({name: values[name] for name in names}, wanted) for names in groups]


def pack_dense(matrices: Mapping[str, jax.Array], wanted: _Ids) -> list[Pack]:
    most = _SMALL if any(map(placement.may_be_sharded, matrices.values())) else _MOST_IDS
    packs = []
    for names in _groups({name: matrix.size for name, matrix in matrices.items()}, most):
        own = [matrices[name] for name in names]
        tiling = Tiling.of([len(matrix) for matrix in own], own[0].shape[1])
        spans = zip(names, tiling.edges, tiling.lengths, strict=False)
        found = [_shifted(wanted[name], length, start, tiling.edges[-1]) for name, start, length in spans]
        small = [matrix for matrix in own if matrix.size <= _SMALL] or own[:1]
        rows = tiling.join(small)
        packs.append(Pack(tuple(names), tiling, rows, own[len(small) :], None, jnp.concatenate(found)))
    return packs


def _groups(sizes: Mapping[str, int], most: int) -> list[list[str]]:
    """Names in the order of their sizes, which add up to `most` at most. A larger one is alone."""
    groups: list[list[str]] = []
    room = -1
    for name in sorted(sizes, key=sizes.__getitem__):
        if sizes[name] > room:
            groups, room = [*groups, []], most
        groups[-1].append(name)
        room -= sizes[name]
    return groups


@jax.jit  # traced once for all tables
def _shifted(ids: jax.Array, length: int, start: int, nowhere: int) -> jax.Array:
    return jnp.where(ids < length, ids + start, nowhere)


def _merge(values: Mapping[str, RowSparse], wanted: _Ids) -> Pack:
    """In a short table a row's slot is its id. In a long one it is the place where the id first occurs."""
    width = math.prod(next(iter(values.values())).shape[1:])
    ids = {name: placement.replicate(value.ids) for name, value in values.items()}
    rows = {name: placement.replicate(x.rows).reshape(len(x.rows), width) for name, x in values.items()}
    lengths = {name: value.num_rows for name, value in values.items()}
    long = [name for name in values if lengths[name] > len(ids[name])]
    short = [name for name in values if name not in long]
    tiling = Tiling.of([min(lengths[name], len(ids[name])) for name in long + short], width)
    border, size = tiling.edges[len(long)], tiling.edges[-1]

    def shifted(ids: _Ids, names: list[str], starts: list[int], nowhere: int) -> list[jax.Array]:
        spans = zip(names, starts, strict=False)
        return [_shifted(ids[name], lengths[name], start, nowhere) for name, start in spans]

    slots, found, distinct = [], [], []
    if long:  # their ids are laid end to end, so that one search serves all
        *starts, bound = itertools.accumulate((lengths[name] for name in long), initial=0)
        keys = jnp.concatenate(tiling.pad(shifted(ids, long, starts, bound), bound))
        first = first_occurrence(jnp.concatenate([keys, *shifted(wanted, long, starts, bound)]), bound=bound)
        slots.append(jnp.where(keys < bound, first[:border], size))
        found.append(jnp.where(first[border:] < border, first[border:], size))
        distinct.append(jnp.where(slots[0] == jnp.arange(border), tiling.join([ids[n] for n in long]), -1))
    if short:
        starts = tiling.edges[len(long) :]
        slots.append(jnp.concatenate(shifted(ids, short, starts, size)))
        found += shifted(wanted, short, starts, size)
        unused = jnp.full(size - border, -1, jnp.int32).at[slots[-1] - border]
        distinct.append(unused.set(jnp.concatenate([ids[name] for name in short]), mode="drop"))
    entries = jnp.concatenate([*tiling.pad([rows[name] for name in long]), *(rows[name] for name in short)])
    sums = jax.ops.segment_sum(entries.astype(working_dtype(entries.dtype)), jnp.concatenate(slots), size)
    return Pack((*long, *short), tiling, sums, [], jnp.concatenate(distinct), jnp.concatenate(found))
