"""Arrays of weighted sums of a table's rows, described by each sum's ids and weights.

The description has no axis for the features, and a last axis for the terms of a sum. So a move of the array
moves the lists, a product scales their weights, and a sum joins them. None of it depends on the vocabulary.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.ties import Shape


class Flat(NamedTuple):
    """The terms of sums of any lengths. Ids and sums count from 1, so that a zero fills a gap."""

    ids: jax.Array
    weights: jax.Array
    sums: jax.Array
    size: int  # the number of sums


class Lists(NamedTuple):
    ids: jax.Array  # counted from 1
    weights: jax.Array
    of: Flat | None = None  # if the ids are not those of rows, but of these sums. Each then occurs once


Listing = dict[Hashable, Lists]  # a part for the table's own rows, under None, and one for each `Flat`


def numbered(shape: Shape) -> jax.Array:
    return jnp.arange(1, math.prod(shape) + 1, dtype=jnp.int32).reshape(shape)


def of_flat(key: Hashable, flat: Flat, sums: jax.Array) -> Listing:
    return {key: Lists(sums[..., None], jnp.ones((*sums.shape, 1), jnp.float32), flat)}


def mapped(fn: Callable[[jax.Array], jax.Array], listing: Listing) -> Listing:
    return {key: own._replace(ids=fn(own.ids), weights=fn(own.weights)) for key, own in listing.items()}


def moved(fn: Callable[..., jax.Array], listings: Sequence[Listing], shapes: Sequence[Shape]) -> Listing:
    """`fn` moves the elements of arrays of those `shapes`, and fills any gaps with zeros."""
    result = {}
    for key, (_, _, flat) in {key: own for listing in listings for key, own in listing.items()}.items():
        parts = [listing.get(key) for listing in listings]
        length = max(own.ids.shape[-1] for own in parts if own)
        dtype = jnp.result_type(*(own.weights for own in parts if own))
        filled = [_filled(own, (*shape, length), dtype) for own, shape in zip(parts, shapes, strict=True)]
        ids, weights = (jax.vmap(fn, -1, -1)(*arrays) for arrays in zip(*filled, strict=True))
        result[key] = Lists(ids, weights, flat)
    return result


def _filled(own: Lists | None, shape: Shape, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    if own is None:
        return jnp.zeros(shape, jnp.int32), jnp.zeros(shape, dtype)
    gaps = [(0, size - present) for size, present in zip(shape, own.ids.shape, strict=True)]
    return jnp.pad(own.ids, gaps), jnp.pad(own.weights.astype(dtype), gaps)


def weighed(listing: Listing, fn: Callable[[jax.Array], jax.Array]) -> Listing:
    """With the weights that `fn` makes of the old ones. It may broadcast them."""
    result = {}
    for key, own in listing.items():
        weights = fn(own.weights)
        result[key] = own._replace(ids=jnp.broadcast_to(own.ids, weights.shape), weights=weights)
    return result


def added(listings: Sequence[Listing]) -> Listing:
    result = {}
    for key in dict.fromkeys(key for listing in listings for key in listing):
        parts = [listing[key] for listing in listings if key in listing]
        ids, weights, flats = zip(*parts, strict=True)
        result[key] = Lists(jnp.concatenate(ids, -1), jnp.concatenate(weights, -1), flats[0])
    return result


def summed(listing: Listing, axes: Sequence[int]) -> Listing:
    def join(array: jax.Array) -> jax.Array:
        first = array.ndim - 1 - len(axes)
        return jax.lax.collapse(jnp.moveaxis(array, axes, range(first, array.ndim - 1)), first)

    return mapped(join, listing)


def flattened(listing: Listing) -> Flat:
    parts = []
    for ids, weights, flat in listing.values():
        size = ids[..., 0].size
        sums = jnp.broadcast_to(numbered(ids.shape[:-1])[..., None], ids.shape).ravel()
        ids, weights = ids.ravel(), weights.ravel()
        if flat:  # each of its terms goes where its sum went, if anywhere
            places = jnp.zeros(flat.size + 1, jnp.int32).at[ids].set(numbered(ids.shape))
            places = jnp.where(flat.sums > 0, places[flat.sums], 0)
            ids = jnp.where(places > 0, flat.ids, 0)
            weights, sums = flat.weights * weights[places - 1], sums[places - 1]
        parts.append((ids, weights, sums))
    ids, weights, sums = map(jnp.concatenate, zip(*parts, strict=True))
    return Flat(ids, jnp.where(ids > 0, weights, 0), sums, size)
