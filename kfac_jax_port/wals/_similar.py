"""The nearest rows of one table, by cosine."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .. import _placement as placement
from .._checks import check_table_length, with_default_promotion
from ._chunks import einsum, take
from ._factors import Factors
from ._inputs import candidate_mask, count, one_or_more_ids
from ._layout import default_chunk_tiles
from ._recommend import Ranking, check_ranking_fits, rows_at_once


@with_default_promotion
def similar(
    vectors: ArrayLike,
    ids: Any = None,
    *,
    k: int = 10,
    allowed: Any = None,
    banned: Any = None,
    query: Any = None,
) -> Ranking:
    """The `k` nearest other rows of a table, by cosine, for each row of `ids` or of `query`.

    A row of zeros has no direction, so it has no neighbours and is nobody's neighbour. Only a few rows'
    scores exist at a time, however many rows are asked for. Each call takes every row's norm, so ask for many
    ids at once.

    Args:
        vectors: `factors.cols` for similar items, `factors.rows` for similar users, or any other table.
        ids: one id, or a vector in which -1 is padding. An id out of range is an error, or padding if it is
            traced.
        k: how many neighbours for each row, at most the table's height.
        allowed: the only rows to choose from, as in `recommend`.
        banned: rows never to choose, as in `recommend`.
        query: in place of `ids`, one vector or a matrix of them, such as projected columns.

    Returns:
        Row ids and cosines, both `[len(ids), k]` or `[k]` for one id, nearest first and the lower id first in
        a tie. Where a row has fewer than `k` neighbours, and for padding, the id is -1 and the score `-inf`.
        If the table or a row of `query` is not finite, the ids are -1 and the scores NaN.

    Examples:
        >>> from kfac_jax_port import wals
        >>> ids, scores = wals.similar(jnp.array([[1.0, 0.0], [0.0, 2.0], [5.0, 0.0]]), 0, k=2)
        >>> ids.tolist(), scores.tolist()
        ([2, 1], [1.0, 0.0])
    """
    if isinstance(vectors, Factors):
        raise TypeError("vectors is a wals.Factors. Pass factors.cols for items, or factors.rows for users.")
    table = jnp.asarray(vectors)
    check_table_length("vectors", max(table.shape, default=0))
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"vectors has shape {table.shape}; it needs two axes, neither of them empty.")
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"vectors has dtype {table.dtype}; cast it to a floating type.")
    if (k := count("k", k, 1)) > len(table):
        raise ValueError(f"k is {k}, and vectors has only {len(table)} rows; lower it.")
    if (ids is None) == (query is None):
        raise TypeError("Pass either ids, for rows of the table, or query, for other vectors.")
    if query is None:
        asked, single = one_or_more_ids(ids, len(table), " For a vector, pass query=.")
    else:
        asked, single = _checked_query(query, table), np.ndim(query) == 1
    check_ranking_fits(len(asked), k)
    candidates = candidate_mask(allowed, banned, len(table))
    return _jitted_similar(k, single, table, *jax.device_put((asked, candidates)))


def _checked_query(query: Any, table: jax.Array) -> jax.Array:
    query = jnp.asarray(query)
    if query.ndim not in (1, 2) or query.shape[-1] != table.shape[1] or query.dtype.kind == "c":
        raise ValueError(
            f"query is {query.dtype} of shape {query.shape}; pass a real vector of length {table.shape[1]}, "
            "like the table's rows, or a matrix of them."
        )
    return jnp.atleast_2d(query).astype(jnp.promote_types(table.dtype, "float32"))


def _norms(vectors: jax.Array) -> jax.Array:
    # Regularization can shrink a factor until its squares underflow, so each is scaled before it is squared.
    largest = abs(vectors).max(axis=1)
    scaled = vectors / jnp.where(largest > 0, largest, 1)[:, None]
    return largest * jnp.sqrt((scaled**2).sum(axis=1))


def _similar(k: int, table: jax.Array, asked: jax.Array, candidates: Any) -> Ranking:
    """`asked` is a vector of ids, or a matrix of queries."""
    table = table.astype(jnp.promote_types(table.dtype, "float32"))
    norms = _norms(table)
    candidates = norms > 0 if candidates is None else candidates & (norms > 0)

    def nearest(asked: jax.Array) -> Ranking:
        queries, others = asked, candidates
        if asked.ndim == 1:
            valid = (asked >= 0) & (asked < len(table))
            queries = take(table, jnp.where(valid, asked, 0), valid)
            others &= jnp.arange(len(table)) != asked[:, None]
        lengths = _norms(queries)[:, None]
        directions = queries / jnp.where(lengths > 0, lengths, 1)
        cosines = jnp.clip(einsum("nr,cr->nc", directions, table) / jnp.where(norms > 0, norms, 1), -1, 1)
        scores, best = lax.top_k(jnp.where(others, cosines, -jnp.inf), k)
        return best, jnp.where(jnp.isfinite(lengths), jnp.where(lengths > 0, scores, -jnp.inf), jnp.nan)

    slots = max(1, min(len(asked), rows_at_once(default_chunk_tiles(), len(table))))
    padded = jnp.concatenate([asked, jnp.zeros((-len(asked) % slots, *asked.shape[1:]), asked.dtype)])
    batches = padded.reshape(len(padded) // slots, slots, *asked.shape[1:])
    best, scores = (part.reshape(-1, k)[: len(asked)] for part in lax.map(nearest, batches))
    scores = jnp.where(jnp.isfinite(norms).all(), scores, jnp.nan)  # cannot raise under jit
    return jnp.where(scores > -jnp.inf, best, -1), scores


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted_similar(k: int, single: bool, *args: Any) -> Ranking:
    best, scores = placement.auto_sharded(functools.partial(_similar, k), *args)
    return (best[0], scores[0]) if single else (best, scores)
