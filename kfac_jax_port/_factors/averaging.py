"""The running average of all blocks' statistics."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _settings as settings
from kfac_jax_port._factors import algebra as factors
from kfac_jax_port._factors.buckets import Buckets, Layout, for_each_row


class Comparison(NamedTuple):
    """Of a batch's statistics with their averages: whether, for each group, any of them is so."""

    broken: jax.Array  # not finite
    used: jax.Array
    fallen: jax.Array
    risen: jax.Array  # in some feature


def compare(layout: Layout, old: Buckets, new: Buckets, groups: int) -> Comparison:
    """A second moment is finite if its diagonal is, so only the diagonals are read."""

    def flags(old: jax.Array, new: jax.Array) -> jax.Array:
        before, now, risen = jnp.stack([old, new, new > settings.STALE_RISE * old]).sum(2)
        fallen = (now > 0) & (now < before / settings.STALE_TRACE)
        return jnp.stack([~jnp.isfinite(now), now > 0, fallen, risen > 0], axis=1)

    rows = for_each_row(flags, *([*map(factors.diagonal, own)] for own in (old, new)))
    return Comparison(*jnp.unstack(layout.any_by_group(rows, groups), axis=1))


def averaged(
    layout: Layout, old: Buckets, new: Buckets, count: jax.Array, wanted: jax.Array, decay: Any
) -> Buckets:
    """With `new` in, for the `wanted` groups. `count` is of the batches that each group's average holds."""
    shares = layout.by_row(jnp.where(wanted, factors.newest_share(decay, count + 1), 0))
    return [factors.blend(*pair, share, share > 0) for *pair, share in zip(old, new, shares, strict=True)]
