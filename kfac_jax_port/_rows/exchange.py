"""One device's part in sending ids and rows to the devices that own them.

Shapes are static, and ids are skewed. So a device sends each distinct id once, in a buffer with equal room
for every other device, and what does not fit goes in another round. No array is much longer than its ids.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._rows.merging import scramble

Axes = tuple[Hashable, ...]
_ROOM = 1.25  # over an even share; 256 random ids for each device fit in one round 9,999 times in 10,000
_EMPTY = -2


class _Route(NamedTuple):
    """Where each entry goes. Repeats go to one slot."""

    owners: jax.Array
    ranks: jax.Array  # among the distinct keys for that owner, in their order; negative if it is not sent
    devices: int
    room: int

    @classmethod
    def of(cls, owners: jax.Array, keys: Sequence[jax.Array], devices: int, most: int) -> "_Route":
        """An owner of `devices` is none. No owner is sent more than `most` distinct keys."""
        (sorted_owners, *ordered), order = _sorted(owners, *keys)
        numbers = jnp.cumsum(_starts(sorted_owners, *ordered), dtype=jnp.int32)
        ranks = numbers - jax.lax.cummax(jnp.where(_starts(sorted_owners), numbers, 0))
        ranks = _unsorted(jnp.where(sorted_owners < devices, ranks, -1), order)
        return cls(owners, ranks, devices, min(int(-(-_ROOM * len(owners) // devices)), len(owners), most))

    @property
    def size(self) -> int:
        return self.devices * self.room

    def rounds(self, axes: Axes) -> jax.Array:
        return jax.lax.pmax(self.ranks.max() // self.room + 1, axes)

    def slots(self, round_: Any) -> jax.Array:
        """Past the buffer's end for an entry of another round."""
        places = self.ranks - round_ * self.room
        return jnp.where((places >= 0) & (places < self.room), self.owners * self.room + places, self.size)

    def buffer(self, slots: jax.Array, values: jax.Array, fill: Any, how: str = "set") -> jax.Array:
        return put(jnp.full((self.size, *values.shape[1:]), fill, values.dtype), slots, values, how)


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


def _to_others(shard: jax.Array, ids: jax.Array, axes: Axes) -> tuple[_Route, jax.Array, jax.Array]:
    """The route of the ids that other devices own; each id's row in its shard; and that, for this one's."""
    devices, length = jax.lax.axis_size(axes), len(shard)
    owners, rows = jnp.divmod(ids, length)
    is_own = owners == jax.lax.axis_index(axes)
    owners = jnp.where(is_own | (ids < 0), devices, jnp.minimum(owners, devices))
    return _Route.of(owners, [rows], devices, length), rows, jnp.where(is_own, rows, -1)


def take(shard: jax.Array, ids: jax.Array, axes: Axes) -> jax.Array:
    """The rows of flat `ids`, from a table that `axes` split. Ids out of range give zeros."""
    if not axes:
        return get(shard, ids)
    route, wanted, own = _to_others(shard, ids, axes)

    def one_round(round_: jax.Array, rows: jax.Array) -> jax.Array:
        slots = route.slots(round_)
        asked = _swapped(route.buffer(slots, wanted, 0), axes)
        answers = _swapped(jnp.take(shard, asked, 0, mode="clip"), axes)
        is_answered = jnp.expand_dims(slots < route.size, range(1, rows.ndim))
        return jnp.where(is_answered, jnp.take(answers, slots, 0, mode="clip"), rows)

    return jax.lax.fori_loop(0, route.rounds(axes), one_round, get(shard, own))


def write(shard: jax.Array, ids: jax.Array, rows: jax.Array, axes: Axes, how: str) -> jax.Array:
    """The shard after all devices' `rows` have gone to their `ids`."""
    if not (axes and len(ids)):
        return put(shard, ids, rows, how)
    length = len(shard) * jax.lax.axis_size(axes)
    if how == "add" and length <= len(ids):  # the whole table is no larger than a buffer
        whole = put(jnp.zeros_like(shard, shape=(length, *shard.shape[1:])), ids, rows, how)
        return shard + jax.lax.psum_scatter(whole, axes, tiled=True)
    route, places, own = _to_others(shard, ids, axes)

    def one_round(round_: jax.Array, shard: jax.Array) -> jax.Array:
        slots = route.slots(round_)
        sent = (
            route.buffer(slots, places, -1),
            route.buffer(slots, rows, -jnp.inf if how == "max" else 0, how),
        )
        return put(shard, _swapped(sent[0], axes), _swapped(sent[1], axes), how)

    return jax.lax.fori_loop(0, route.rounds(axes), one_round, put(shard, own, rows, how))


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
        route = _Route.of(jnp.where(found[:, 1] == _EMPTY, owners, devices), keys, devices, len(owners))
        slots, message = route.slots(0), jnp.stack([*keys, favoured, jnp.maximum(offers, -1)], 1)
        received = _swapped(route.buffer(slots, message, -(2**31), "max"), axes)
        answers = _swapped(_winners(*jnp.unstack(received, axis=1), room=route.room), axes)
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
