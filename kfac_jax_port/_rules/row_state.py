"""What a table keeps of each row: three numbers side by side, so that one read gets them all.

Counts are multiples of a unit that grows on each step, which decays them all without touching any. The unit
starts again in each era. A row notes the era of its last visit, and so can be converted when it is next read.
Eras repeat after 2²⁶ steps, so a row that is idle for just that long has too high a count on its next visits.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _settings as settings
from kfac_jax_port._rows import Merged, Pack, take_rows, write_rows
from kfac_jax_port._trees import Leaves

ERA = 4096  # steps; the unit reaches 2**60, far from float32's end at 2**128
_VISITS, _ERAS = 2**10, 2**14  # they share one number, and float32 holds every integer up to their product


class Row(NamedTuple):
    """Zeros stand for one that was never visited."""

    count: Any  # its decayed total of lookups, times the `unit`
    visits: Any  # the batches that gave it a gradient, as far as they matter
    size: Any  # the mean over those of one lookup's squared `∇ G⁻¹`, as a multiple of its table's


def log_decay(dtype: Any) -> jax.Array:
    return jnp.log1p(jnp.asarray(settings.COUNT_DECAY - 1, dtype))


def unit(steps: Any, dtype: Any) -> jax.Array:
    return jnp.exp(-log_decay(dtype) * (steps & (ERA - 1)).astype(dtype))


def _era(steps: Any, dtype: Any) -> Any:
    return (steps >> (ERA.bit_length() - 1) & (_ERAS - 1)).astype(dtype)


def decoded(stored: jax.Array, steps: jax.Array) -> Row:
    """As of so many `steps`."""
    count, both, size = jnp.unstack(stored, axis=-1)
    era, now = jnp.floor(both / _VISITS), _era(steps, stored.dtype)
    eras = now - era + jnp.where(now < era, _ERAS, 0)
    return Row(count * jnp.exp(log_decay(stored.dtype) * ERA * eras), both - era * _VISITS, size)


def encoded(row: Row, steps: Any) -> jax.Array:
    both = jnp.minimum(row.visits, _VISITS - 1) + _VISITS * _era(steps, row.count.dtype)
    return jnp.stack([row.count, both, row.size], axis=-1)


def read(pack: Pack, stored: Leaves, merged: dict[str, Merged]) -> list[jax.Array]:
    """By table, each slot's numbers."""
    return [
        take_rows(stored[name], merged[name].ids) if slots < len(stored[name]) else stored[name]
        for name, slots in zip(pack.names, pack.tiling.lengths, strict=True)
    ]


def written(
    pack: Pack, slots: list[jax.Array], stored: Leaves, merged: dict[str, Merged], finite: jax.Array
) -> Leaves:
    """Undoes `read`."""
    tables = {}
    for name, own in zip(pack.names, slots, strict=True):
        if len(own) < len(stored[name]):
            tables[name] = write_rows(stored[name], merged[name].ids, own, add=False)
        else:  # made from the old array, so that the compiler gives it the same sharding
            tables[name] = jnp.where(finite, own, stored[name])
    return tables
