"""The nearest rows of one table, by cosine."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from .. import _placement as placement
from .._checks import with_default_promotion
from ._chunks import einsum, take
from ._factors import Factors
from ._inputs import count, one_or_more_ids
from ._problem import chunk_tiles
from ._recommend import Ranking, rows_at_once


@with_default_promotion
def similar(vectors: ArrayLike, ids: Any, *, k: int = 10) -> Ranking:
    """The `k` nearest other rows of a table, by cosine, for each row of `ids`.

    A row of zeros has no direction, so it has no neighbours and is nobody's neighbour. Only a few rows'
    scores exist at a time, however many rows are asked for.

    Args:
        vectors: `factors.cols` for similar items, `factors.rows` for similar users, or any other table.
        ids: one id, or a vector in which -1 is padding. An id out of range is an error, or padding if it is
            traced.
        k: how many neighbours for each row, at most the table's height.

    Returns:
        Row ids and cosines, both `[len(ids), k]` or `[k]` for one id, nearest first and the lower id first in
        a tie. Where a row has fewer than `k` neighbours, and for padding, the id is -1 and the score `-inf`.
        If the table is not finite, every id is -1 and every score NaN.

    Examples:
        >>> from kfac_jax_port import wals
        >>> ids, scores = wals.similar(jnp.array([[1.0, 0.0], [0.0, 2.0], [5.0, 0.0]]), 0, k=2)
        >>> ids.tolist(), scores.tolist()
        ([2, 1], [1.0, 0.0])
    """
    if isinstance(vectors, Factors):
        raise TypeError("vectors is a wals.Factors. Pass factors.cols for items, or factors.rows for users.")
    table = jnp.asarray(vectors)
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"vectors has shape {table.shape}; it needs two axes, neither of them empty.")
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"vectors has dtype {table.dtype}; cast it to a floating type.")
    if (k := count("k", k, 1)) > len(table):
        raise ValueError(f"k is {k}, and vectors has only {len(table)} rows; lower it.")
    ids, single = one_or_more_ids(ids, len(table))
    return _jitted_similar(k, single, table, jax.device_put(ids))


def _similar(k: int, table: jax.Array, ids: jax.Array) -> Ranking:
    table = table.astype(jnp.promote_types(table.dtype, "float32"))
    # Regularization can shrink a factor until its squares underflow, so each is scaled before it is squared.
    largest = abs(table).max(axis=1)
    scaled = table / jnp.where(largest > 0, largest, 1)[:, None]
    norms = largest * jnp.sqrt((scaled**2).sum(axis=1))
    has_direction, divisors = norms > 0, jnp.where(norms > 0, norms, 1)

    def nearest(ids: jax.Array) -> Ranking:
        valid = (ids >= 0) & (ids < len(table))
        ids = jnp.where(valid, ids, 0)
        directions = take(table, ids, valid) / divisors[ids][:, None]
        cosines = jnp.clip(einsum("nr,cr->nc", directions, table) / divisors, -1, 1)
        others = has_direction & (jnp.arange(len(table)) != ids[:, None])
        scores, best = lax.top_k(jnp.where(others, cosines, -jnp.inf), k)
        return best, jnp.where((valid & has_direction[ids])[:, None], scores, -jnp.inf)

    slots = max(1, min(len(ids), rows_at_once(chunk_tiles(None), len(table))))
    batches = jnp.pad(ids, (0, -len(ids) % slots), constant_values=-1).reshape(-1, slots)
    best, scores = (part.reshape(-1, k)[: len(ids)] for part in lax.map(nearest, batches))
    scores = jnp.where(jnp.isfinite(norms).all(), scores, jnp.nan)  # cannot raise under jit
    return jnp.where(scores > -jnp.inf, best, -1), scores


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted_similar(k: int, single: bool, table: jax.Array, ids: jax.Array) -> Ranking:
    best, scores = placement.auto_sharded(functools.partial(_similar, k), table, ids)
    return (best[0], scores[0]) if single else (best, scores)
