"""Kronecker statistics of lookups and bags. The input factor is a diagonal of counts."""

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._rows import by_segment, representatives
from kfac_jax_port._tracing import Entries, Lookup, Taps

_SHORT_BAG = 32  # comparing all pairs in a bag of up to this length beats hashing


def output_sums(
    layer: Lookup, taps: Taps, cotangent: jax.Array, full: bool, fast: bool
) -> tuple[jax.Array, jax.Array]:
    """`Σ gᵀg` over the rows that read the table, and which of them have any weight."""
    entries, gradients = layer.entries(taps), layer.gradients(taps, cotangent)
    reads = (entries.ids < layer.folding.shape[1]) & (entries.weights != 0)
    if layer.kind == "bag":
        reads = jax.ops.segment_sum(reads.astype(jnp.int32), entries.rows, layer.num_rows) > 0
    gradients = jnp.where(reads[:, None], gradients, 0)
    return factors.second_moment(gradients[None], full, fast), factors.nonzero_rows(gradients)


def squared_weights(layer: Lookup, entries: Entries) -> jax.Array:
    """What each entry adds to its id's count. Repeats within a bag add up before they are squared."""
    weights = jnp.where(entries.ids < layer.folding.shape[1], entries.weights, 0)
    if not (layer.is_padded and len(weights) == layer.num_rows):
        weights = by_segment(weights, representatives(entries.ids, entries.rows), len(weights))
    return weights * weights


def count_shares(layer: Lookup, entries: Entries) -> jax.Array:
    """Terms with the same sum for each id as `squared_weights`, by a cheaper way for short bags."""
    if layer.kind != "bag":  # an id that is out of range has no count to add to
        return jnp.ones(len(entries.ids), jnp.float32)
    length = len(entries.ids) // max(layer.num_rows, 1)
    if not (layer.is_padded and 1 < length <= _SHORT_BAG):
        return squared_weights(layer, entries)
    ids, weights = (part.reshape(-1, length) for part in (entries.ids, entries.weights))
    # Spelled out, the sum is one pass. As a reduction, a CPU would store all pairs first.
    columns = zip(*(jnp.split(part, length, axis=1) for part in (ids, weights)), strict=True)
    totals = sum(jnp.where(ids == column, weight, 0) for column, weight in columns)
    return jnp.where(ids < layer.folding.shape[1], weights * totals, 0).ravel()


def live_entries(layer: Lookup, entries: Entries, live: jax.Array) -> jax.Array:
    return live.at[entries.rows].get(mode="clip") if layer.kind == "bag" else live


def _live_squares(layer: Lookup, entries: Entries, live: jax.Array, dtype: jnp.dtype) -> jax.Array:
    return jnp.where(live_entries(layer, entries, live), squared_weights(layer, entries), 0).astype(dtype)


def input_sums(layer: Lookup, taps: Taps, live: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The diagonal of `Σ aᵀa` over the live rows, and their number."""
    entries = layer.entries(taps)
    counts = jax.ops.segment_sum(
        _live_squares(layer, entries, live, dtype), entries.ids, layer.folding.shape[1]
    )
    return counts[None], live.sum(dtype=dtype)[None]


def input_totals(layer: Lookup, taps: Taps, live: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, ...]:
    """The number of live rows, the trace of `Σ aᵀa` and its number of terms: nothing as long as the table."""
    if layer.kind != "bag":  # a live row is one entry of weight 1
        return (live.sum(dtype=dtype)[None],) * 3
    squares = _live_squares(layer, layer.entries(taps), live, dtype)
    return tuple(x.sum(dtype=dtype)[None] for x in (live, squares, squares > 0))
