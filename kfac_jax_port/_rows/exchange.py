"""Sending ids and rows to the devices that own them, for several tables at once.

Shapes are static, and ids are skewed. So a device sends each distinct id once, in a buffer with equal room
for every other device, and what does not fit goes in another round. No array is much longer than its ids.
The tables of one exchange share the sort of their ids, the buffer and the rounds.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._placement import replicate
from kfac_jax_port._rows.merging import scramble

Axes = tuple[Hashable, ...]
Arrays = Sequence[jax.Array]  # one for each table
_ROOM = 1.25  # over an even share; 256 random ids for each device fit in one round 9,999 times in 10,000
_EMPTY = -2


@dataclasses.dataclass(frozen=True)
class Owners:
    """The devices that hold the tables' rows, seen from inside a `shard_map` whose `axes` split them.

    An exchange reaches devices and tables only through these methods. `HiddenOwners` has them for tables that
    cannot enter a `shard_map`.
    """

    axes: Axes

    def on_each(self, fn: Callable[..., tuple[Any, Any]], *shares: Any) -> tuple[Any, Any]:
        """Runs `fn` on each device. It gives that device's results, and some that all agree on."""
        return fn(*shares)

    def at_owner(self, fn: Callable[..., jax.Array], table: jax.Array, *received: jax.Array) -> jax.Array:
        """Runs `get` or `put` on each device's shard of `table`, with the ids and rows that it received."""
        return fn(table, *received)

    def shard_length(self, length: int) -> int:
        """Returns the number of rows that one device holds, given the `len` of the table."""
        return length

    def locate(self, ids: jax.Array, length: int) -> tuple[jax.Array, jax.Array]:
        """Returns the device that each id is sent to, and its row there. A device out of range is none."""
        devices, rows = jnp.divmod(ids, length)
        return jnp.where(devices == jax.lax.axis_index(self.axes), -1, devices), rows

    def unsent(self, fn: Callable[..., jax.Array], table: jax.Array, ids: jax.Array, *rows: Any) -> jax.Array:
        """Runs `get` or `put` for the ids that `locate` sends nowhere because this device owns them."""
        return fn(table, ids - jax.lax.axis_index(self.axes) * len(table), *rows)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Route:
    """When and where each entry is sent. Repeats share a slot.

    The buffer has a part for each device, and that has a segment for each table.
    """

    rounds: jax.Array  # negative for an entry that is not sent
    places: jax.Array  # in the buffer
    devices: int = dataclasses.field(metadata={"static": True})
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # of each table's entries
    rooms: tuple[int, ...] = dataclasses.field(metadata={"static": True})  # the lengths of the segments

    @classmethod
    def of(cls, owners: Arrays, keys: Arrays, devices: int, most: Sequence[int]) -> "_Route":
        """`keys` tell entries apart, and lie table after table. No owner gets over `most` of a table's."""
        counts, owner = tuple(map(len, owners)), _joined(owners)
        rooms = tuple(min(int(-(-_ROOM * n // devices)), n, m) for n, m in zip(counts, most, strict=True))

        def by_entry(by_table: Any) -> jax.Array:
            return _joined([jnp.full(n, x, jnp.int32) for n, x in zip(counts, by_table, strict=False)])

        is_sent = (owner >= 0) & (owner < devices)
        starts = jnp.where(is_sent, owner * sum(rooms) + by_entry(itertools.accumulate([0, *rooms])), -1)
        (segments, *ordered), order = _sorted(starts, *keys)
        numbers = jnp.cumsum(_starts(segments, *ordered), dtype=jnp.int32)
        ranks = _unsorted(numbers - jax.lax.cummax(jnp.where(_starts(segments), numbers, 0)), order)
        rounds, places = jax.lax.div(ranks, by_entry(rooms)), jax.lax.rem(ranks, by_entry(rooms))
        return cls(jnp.where(is_sent, rounds, -1), starts + places, devices, counts, rooms)

    @property
    def size(self) -> int:
        return self.devices * sum(self.rooms)

    def slots(self, round_: Any) -> jax.Array:
        """Past the buffer's end for an entry of another round."""
        return jnp.where(self.rounds == round_, self.places, self.size)

    def buffer(self, round_: Any, values: Arrays, fill: Any, how: str = "set") -> jax.Array:
        """Returns what is sent in that round. The `values` are one for each entry, in one or more arrays."""
        buffer = jnp.full((self.size, *values[0].shape[1:]), fill, values[0].dtype)
        for slots, own in zip(jax.lax.split(self.slots(round_), [*map(len, values)]), values, strict=True):
            buffer = put(buffer, slots, own, how)
        return buffer

    def by_table(self, buffer: jax.Array) -> Arrays:
        """Returns each table's segments of a buffer, device after device."""
        parts = jax.lax.split(buffer.reshape(self.devices, -1, *buffer.shape[1:]), self.rooms, 1)
        return [jax.lax.collapse(part, 0, 2) for part in parts]

    def from_tables(self, segments: Arrays) -> jax.Array:
        """Undoes `by_table`."""
        parts = [x.reshape(self.devices, -1, *x.shape[1:]) for x in segments]
        return jax.lax.collapse(jax.lax.concatenate(parts, 1), 0, 2)


def _joined(arrays: Arrays) -> jax.Array:
    return jax.lax.concatenate(arrays, 0)


def _sorted(*keys: jax.Array) -> tuple[Sequence[jax.Array], jax.Array]:
    *ordered, order = jax.lax.sort((*keys, jnp.arange(len(keys[0]), dtype=jnp.int32)), num_keys=len(keys))
    return ordered, order


def _unsorted(values: jax.Array, order: jax.Array) -> jax.Array:
    return jnp.zeros_like(values).at[order].set(values, unique_indices=True)


def _starts(*ordered: jax.Array) -> jax.Array:
    changes = functools.reduce(jnp.logical_or, [key != jnp.roll(key, 1) for key in ordered])
    return changes | (jnp.arange(len(changes)) == 0)


def _swapped(buffer: jax.Array, axes: Axes) -> jax.Array:
    return jax.lax.all_to_all(buffer, axes, 0, 0, tiled=True)


def get(table: jax.Array, ids: jax.Array) -> jax.Array:
    """On one device. The bounds are checked apart, which a CPU does faster."""
    inside = (ids >= 0) & (ids < len(table))
    rows = table.at[jnp.where(inside, ids, 0)].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(inside.reshape(*ids.shape, *[1] * (table.ndim - 1)), rows, 0)


def put(table: jax.Array, ids: jax.Array, rows: jax.Array, how: str) -> jax.Array:
    """On one device. `how` is "add", "set" or "max"."""
    return getattr(table.at[ids], how)(rows, mode="drop", wrap_negative_indices=False)


@with_default_promotion
def without_exchange(how: str, table: jax.Array, ids: jax.Array, *rows: jax.Array) -> jax.Array:
    """Reads rows if `how` is "take", or else writes them as `put` does. A mesh is left to the compiler."""
    if how == "take":
        return get(table, ids)
    # Else the compiler may move the table to meet the rows.
    return put(table, replicate(ids), replicate(rows[0]), how)


def completed(how: str, owners: Owners, by_table: Sequence[Any]) -> list[jax.Array]:
    """Returns each table's result. An entry is that already, or a tuple of the table, its ids and any rows.

    The tuples share one `take`, or one `write`.
    """
    waiting, results = [entry for entry in by_table if isinstance(entry, tuple)], iter(list[jax.Array]())
    if waiting:
        tables, ids, *rows = zip(*waiting, strict=True)
        results = iter(write(tables, ids, rows[0], owners, how) if rows else take(tables, ids, owners))
    return [next(results) if isinstance(entry, tuple) else entry for entry in by_table]


def _routed(tables: Arrays, ids: Arrays, owners: Owners) -> tuple[tuple[_Route, jax.Array], jax.Array]:
    """Returns the route of the ids with each one's row at its owner; and the number of rounds."""
    lengths = [*map(len, tables)]

    def route(ids: Arrays) -> tuple[tuple[_Route, jax.Array], jax.Array]:
        devices, rows = zip(*map(owners.locate, ids, lengths), strict=True)
        most, keys = [*map(owners.shard_length, lengths)], _joined(rows)
        found = _Route.of(devices, [keys], jax.lax.axis_size(owners.axes), most)
        return (found, keys), jax.lax.pmax(found.rounds.max() + 1, owners.axes)

    return owners.on_each(route, ids)


def take(tables: Arrays, ids: Arrays, owners: Owners) -> list[jax.Array]:
    """Returns each table's rows for its flat ids, with zeros for those out of range."""
    if not owners.axes:
        return [*map(get, tables, ids)]
    (route, wanted), rounds = _routed(tables, ids, owners)

    def one_round(round_: jax.Array, rows: list[jax.Array]) -> list[jax.Array]:
        def ask(route: _Route, wanted: jax.Array) -> tuple[Arrays, None]:
            return route.by_table(_swapped(route.buffer(round_, [wanted], 0), owners.axes)), None

        def receive(route: _Route, answers: Arrays, rows: Arrays) -> tuple[list[jax.Array], None]:
            buffer = _swapped(route.from_tables(answers), owners.axes)

            def answered(slots: jax.Array, so_far: jax.Array) -> jax.Array:
                is_answered = jnp.expand_dims(slots < route.size, range(1, buffer.ndim))
                return jnp.where(is_answered, _get_in_range(buffer, slots), so_far)

            return [*map(answered, jax.lax.split(route.slots(round_), route.counts), rows)], None

        asked, _ = owners.on_each(ask, route, wanted)
        answers = [owners.at_owner(_get_in_range, *pair) for pair in zip(tables, asked, strict=True)]
        return owners.on_each(receive, route, answers, rows)[0]

    first = [owners.unsent(get, *pair) for pair in zip(tables, ids, strict=True)]
    return jax.lax.fori_loop(0, rounds, one_round, first)


def _get_in_range(table: jax.Array, ids: jax.Array) -> jax.Array:
    return table.at[ids].get(mode="clip", wrap_negative_indices=False)


def write(tables: Arrays, ids: Arrays, rows: Arrays, owners: Owners, how: str) -> list[jax.Array]:
    """Returns the tables after all devices' `rows` have gone to their `ids`. `how` is as in `put`."""
    change = functools.partial(put, how=how)
    if not owners.axes:
        return [*map(change, tables, ids, rows)]
    (route, places), rounds = _routed(tables, ids, owners)

    def one_round(round_: jax.Array, tables: list[jax.Array]) -> list[jax.Array]:
        def send(route: _Route, places: jax.Array, rows: Arrays) -> tuple[list[Arrays], None]:
            fill = -jnp.inf if how == "max" else 0
            buffers = route.buffer(round_, [places], -1), route.buffer(round_, rows, fill, how)
            return [route.by_table(_swapped(buffer, owners.axes)) for buffer in buffers], None

        received, _ = owners.on_each(send, route, places, rows)
        return [owners.at_owner(change, *each) for each in zip(tables, *received, strict=True)]

    first = [owners.unsent(change, *each) for each in zip(tables, ids, rows, strict=True)]
    return jax.lax.fori_loop(0, rounds, one_round, first)


def add(shard: jax.Array, ids: jax.Array, rows: jax.Array, axes: Axes) -> jax.Array:
    """Inside `shard_map`, adds all devices' `rows` to a table that `axes` split, and returns the shard."""
    if not (axes and len(ids)):
        return put(shard, ids, rows, "add")
    length = len(shard) * jax.lax.axis_size(axes)
    if length > len(ids):
        return write([shard], [ids], [rows], Owners(axes), "add")[0]
    # The whole table is no larger than a buffer.
    whole = put(jnp.zeros_like(shard, shape=(length, *shard.shape[1:])), ids, rows, "add")
    return shard + jax.lax.psum_scatter(whole, axes, tiled=True)


def elect(keys: Sequence[jax.Array], offers: jax.Array, asks: jax.Array, axes: Axes) -> tuple[Any, Any]:
    """For each entry that `asks`, a device with an entry of the same keys, and that entry's offer.

    All entries with these keys get the same answer. A negative offer is none, and so is -1 as an answer.
    The copies of a key meet on the device that their hash names, which spreads the winners evenly too.
    """
    devices, bits = jax.lax.axis_size(axes), jnp.uint32(0)
    for key in keys:
        bits = scramble(bits + key.astype(jnp.uint32))
    owners = (bits % devices).astype(jnp.int32)
    favoured = (bits // devices % devices).astype(jnp.int32)

    def one_round(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        found = carry[1]
        route = _Route.of([jnp.where(found[:, 1] == _EMPTY, owners, -1)], keys, devices, [len(owners)])
        slots, message = route.slots(0), jnp.stack([*keys, favoured, jnp.maximum(offers, -1)], 1)
        received = _swapped(route.buffer(0, [message], -(2**31), "max"), axes)
        answers = _swapped(_winners(*jnp.unstack(received, axis=1), room=route.rooms[0]), axes)
        found = jnp.where((slots < route.size)[:, None], get(answers, slots), found)
        return jax.lax.psum((found[:, 1] == _EMPTY).sum(), axes) > 0, found

    first = jnp.stack([jnp.zeros_like(offers), jnp.where(asks, _EMPTY, -1).astype(jnp.int32)], 1)
    device, offer = jnp.unstack(jax.lax.while_loop(lambda x: x[0], one_round, (True, first))[1], axis=1)
    return device, offer


def _winners(*columns: jax.Array, room: int) -> jax.Array:
    """Each received slot's answer. Keys past the last of any full buffer must wait: a copy may be missing."""
    *keys, favoured, offers = columns
    senders, places = jnp.divmod(jnp.arange(len(offers), dtype=jnp.int32), room)
    devices, is_empty = len(offers) // room, offers < -1
    (*ordered, _), order = _sorted(
        is_empty, *keys, jnp.where(offers < 0, devices, (senders - favoured) % devices)
    )
    starts = jax.lax.cummax(jnp.where(_starts(*ordered), jnp.arange(len(order)), 0))
    is_last = (~is_empty & (places == room - 1))[order]
    waits, winners = (jnp.cumsum(is_last) - is_last)[starts] > 0, order[starts]
    return _unsorted(jnp.stack([senders[winners], jnp.where(waits, _EMPTY, offers[winners])], 1), order)
