"""Merging repeated ids, at a cost that depends on their number alone.

A CPU sorts slowly and scatters well, so it groups by hashing. An accelerator serializes a scatter to
repeated ids, so it sorts.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._rows.row_sparse import RowSparse

_DIRECT = 16  # up to this many rows an id, a scratch entry for every row beats hashing


def scramble(bits: jax.Array) -> jax.Array:
    """A bijection of uint32 that spreads each bit over all the others."""
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> shift)) * jnp.uint32(multiplier)
    return bits ^ (bits >> 16)


def _first_in_bucket(buckets: jax.Array, size: int) -> jax.Array:
    n = len(buckets)
    first = jnp.full(size, n, jnp.int32).at[buckets].min(jnp.arange(n, dtype=jnp.int32), mode="drop")
    return first.at[buckets].get(mode="clip")


def _first_by_hashing(*keys: jax.Array) -> jax.Array:
    n = len(keys[0])
    size = 1 << (8 * n - 1).bit_length()

    # Each round settles every key equal to the first of its bucket; the rest are hashed anew.
    def one_round(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        salt, first = carry
        bits = salt
        for key in keys:
            bits = scramble(bits + key.astype(jnp.uint32))
        unsettled = first == n
        owner = _first_in_bucket(jnp.where(unsettled, (bits & (size - 1)).astype(jnp.int32), size), size)
        for key in keys:
            unsettled &= key.at[owner].get(mode="clip") == key
        return salt + jnp.uint32(0x9E3779B9), jnp.where(unsettled, owner, first)

    first = jnp.full_like(sum(keys[1:], keys[0]), n)
    salt = jnp.zeros_like(first, jnp.uint32, shape=())
    return jax.lax.while_loop(lambda carry: (carry[1] == n).any(), one_round, (salt, first))[1]


def _first_by_sorting(*keys: jax.Array) -> jax.Array:
    positions = jnp.arange(len(keys[0]), dtype=jnp.int32)
    *ordered, order = jax.lax.sort((*keys, positions), num_keys=len(keys), is_stable=True)
    starts = functools.reduce(jnp.logical_or, [key != jnp.roll(key, 1) for key in ordered])
    first = order[jax.lax.cummax(jnp.where(starts, positions, 0))]
    return jnp.zeros_like(first).at[order].set(first, unique_indices=True)


@functools.partial(jax.jit, static_argnames="bound")
def first_occurrence(*keys: jax.Array, bound: int | None = None) -> jax.Array:
    """For each position, the first position with the same keys. A single key may be at most `bound`."""
    n = len(keys[0])
    if n == 0:
        return keys[0]

    def on_cpu(*keys: jax.Array) -> jax.Array:
        if bound is not None and bound <= _DIRECT * n:
            return _first_in_bucket(keys[0], bound + 1)
        return _first_by_hashing(*keys)

    return jax.lax.platform_dependent(*keys, cpu=on_cpu, default=_first_by_sorting)


def _sum_by_sorting(values: jax.Array, slots: jax.Array, size: int) -> jax.Array:
    positions = jnp.arange(len(slots), dtype=jnp.int32)
    slots, order = jax.lax.sort((slots, positions), num_keys=1)
    column = (-1, *[1] * (values.ndim - 1))

    def double(level: jax.Array, sums: jax.Array) -> jax.Array:  # a prefix sum within each run
        earlier = positions - (1 << level)
        same = (earlier >= 0) & (slots[earlier] == slots)
        return sums + jnp.where(same.reshape(column), sums[earlier], 0)

    sums = jax.lax.fori_loop(0, (len(slots) - 1).bit_length(), double, values[order])
    last = (slots != jnp.roll(slots, -1)) | (positions == len(slots) - 1)
    targets = jnp.where(last & (slots < size), slots, size + positions)
    zeros = jnp.zeros((size, *values.shape[1:]), values.dtype)
    return zeros.at[targets].add(sums, mode="drop", unique_indices=True)


@functools.partial(jax.jit, static_argnames="size")
def sum_by_slot(values: jax.Array, slots: jax.Array, size: int) -> jax.Array:
    """`segment_sum`, in the form that suits the platform. Slots from `size` on are dropped."""
    if len(slots) == 0:
        return jnp.zeros((size, *values.shape[1:]), values.dtype)
    return jax.lax.platform_dependent(
        values,
        slots,
        cpu=lambda values, slots: jax.ops.segment_sum(values, slots, size),
        default=lambda values, slots: _sum_by_sorting(values, slots, size),
    )


class Merged(NamedTuple):
    ids: jax.Array  # distinct; `num_rows` in the unused slots
    rows: jax.Array  # zero in the unused slots
    slots: jax.Array  # where each of the other ids is in `ids`, or a slot that is unused or past the end


def merge(value: RowSparse, others: jax.Array | None = None) -> Merged:
    """Adds up the repeated rows of `value`, and finds the ids `others` among them.

    Merging the result again leaves every row in its place.
    """
    ids, rows, num_rows = placement.replicate(value.ids), placement.replicate(value.rows), value.num_rows
    others = ids[:0] if others is None else placement.replicate(others)
    n = len(ids)
    if num_rows <= n:
        touched = sum_by_slot(jnp.ones_like(ids), ids, num_rows) > 0
        distinct = jnp.where(touched, jnp.arange(num_rows, dtype=jnp.int32), num_rows)
        return Merged(distinct, sum_by_slot(rows, ids, num_rows), others)
    first = first_occurrence(jnp.concatenate([ids, others]), bound=num_rows)
    slots = jnp.where(ids < num_rows, first[:n], n)
    distinct = jnp.where(slots == jnp.arange(n), ids, num_rows)
    return Merged(distinct, sum_by_slot(rows, slots, n), first[n:])
