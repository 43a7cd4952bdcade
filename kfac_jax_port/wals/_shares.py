"""Divides the work on a chunk of rows among the devices of a mesh.

Each device takes an equal share of the chunk's entries, and an equal share of its rows. It sums over its
entries, receives the others' sums for its rows, and solves those rows. So a very long row keeps all devices
equally busy. The chunks are the same as on one device, and must be: conjugate gradients stop chunk by chunk.

Without a mesh, `share`, `joined` and `add_at` do what one device would.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._placement import Spread
from .._rows import exchange


def on_each_device(spread: Spread, function: Callable[..., Any], table: jax.Array, *args: Any) -> Any:
    """Calls `function` with each device's shard of `table` and all of `args`. All must return the same."""
    specs = jax.P(spread.axes), *[jax.P()] * len(args)
    return jax.shard_map(function, mesh=spread.mesh, in_specs=specs, out_specs=jax.P(), check_vma=False)(
        table, *args
    )


def share(spread: Spread, array: jax.Array) -> jax.Array:
    """Returns this device's part of an array that all devices hold. Zeros fill up the last parts."""
    if not spread:
        return array
    parts = spread.pad(array).reshape(spread.devices, -1, *array.shape[1:])
    return lax.dynamic_index_in_dim(parts, lax.axis_index(spread.axes), keepdims=False)


def joined(spread: Spread, part: jax.Array) -> jax.Array:
    """Returns all devices' parts, end to end."""
    return lax.all_gather(part, spread.axes, tiled=True) if spread else part


def add_at(spread: Spread, part: jax.Array, index: jax.Array, terms: jax.Array) -> jax.Array:
    """Adds every device's `terms` at their `index` in the joined parts, and returns this device's part."""
    sums = jnp.zeros((spread.devices * len(part), *part.shape[1:]), part.dtype) if spread else part
    sums = sums.at[index].add(terms, mode="promise_in_bounds", wrap_negative_indices=False)
    return part + lax.psum_scatter(sums, spread.axes, tiled=True) if spread else sums


def dealt(spread: Spread, table: jax.Array) -> jax.Array:
    """Deals out each shard's rows to all devices in turn, for `take_dealt` to read.

    Ids are often numbered by popularity, and a long row's entries come in order. In a table that is cut into
    blocks, one device would then have to send most of a chunk's vectors.
    """

    def deal(shard: jax.Array) -> tuple[jax.Array, None]:
        hands = spread.pad(shard).reshape(-1, spread.devices, shard.shape[1])
        return lax.collapse(lax.all_to_all(hands, spread.axes, 1, 0, tiled=True), 0, 2), None

    return spread.map(deal, spread.pad(table))[0]


def take_dealt(spread: Spread, hand: jax.Array, height: int, ids: jax.Array) -> jax.Array:
    """Fetches rows of a table of `height` rows, of which this device was dealt `hand`. -1 gives zeros."""
    shard, row = jnp.divmod(ids, spread.padded(height) // spread.devices)
    turn, device = jnp.divmod(row, spread.devices)
    places = jnp.where(ids < 0, -1, device * len(hand) + shard * (len(hand) // spread.devices) + turn)
    (rows,) = exchange.take([hand], [places.ravel()], exchange.Owners(spread.axes))
    return rows.reshape(*ids.shape, -1)
