"""Finding repeated ids, at a cost that depends on their number alone.

A CPU sorts slowly, so it hashes. Hashing takes a loop, for which an accelerator would wait, so that sorts.
"""

import functools

import jax
import jax.numpy as jnp

_DIRECT = 16  # up to this many rows an id, a scratch entry for every row beats both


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
    if bound is not None and bound <= _DIRECT * n:
        return _first_in_bucket(keys[0], bound + 1)
    return jax.lax.platform_dependent(*keys, cpu=_first_by_hashing, default=_first_by_sorting)
