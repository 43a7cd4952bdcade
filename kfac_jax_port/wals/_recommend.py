"""The best columns for each row, without those already seen."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from .. import _placement as placement
from .._checks import with_default_promotion
from ._chunks import Chunk, Tiles, einsum, for_each_chunk, take
from ._entries import checked_shape, to_entries
from ._factors import Factors, overhangs, tables
from ._inputs import candidate_mask, count, one_or_more_ids
from ._layout import Side, on_device
from ._limits import check_memory
from ._problem import Problem, stored_sides, unweighted_side

Ranking = tuple[jax.Array, jax.Array]


@with_default_promotion
def recommend(
    factors: Factors, seen: Any, ids: Any = None, *, k: int = 10, allowed: Any = None, banned: Any = None
) -> Ranking:
    """The `k` columns of highest `u_i·v_j` for each row, leaving out its stored entries.

    Only a few rows' scores exist at a time, however many rows are asked for: about 2 million numbers on a
    CPU, or 8 rows if that is more. Outside `jit`, filters of any length share one compiled program, as do
    single histories of up to 4,096 entries.

    Args:
        factors: the model. For projected rows, pass `factors._replace(rows=projected)`.
        seen: the entries to leave out, of the model's shape: a sparse matrix, or a `Problem`, which works
            under `jit` and is not converted again at each call. For one id and a CSR matrix, only that row is
            converted. To ban columns for one row, store them here; to leave out none, pass an empty matrix.
        ids: the rows to recommend for, by default all: one id, or a vector in which -1 is padding. An id out
            of range is an error, or padding if it is traced.
        k: how many columns for each row, at most the number of columns.
        allowed: the only columns to choose from, as ids or as a boolean mask. If it is empty, none is.
        banned: columns never to choose, even if allowed, as ids or as a boolean mask.

    Returns:
        Column ids and scores, both `[len(ids), k]` or `[k]` for one id, best first and the lower id first
        in a tie. Where fewer than `k` columns are left, and for padding, the id is -1 and the score `-inf`.
        So it is for a zero factor, as that of a row with no entries, which prefers no column to another.

    Examples:
        >>> import scipy.sparse
        >>> from kfac_jax_port import wals
        >>> factors = wals.Factors(jnp.array([[1.0]]), jnp.array([[4.0], [3.0], [2.0], [1.0]]))
        >>> seen = scipy.sparse.csr_array([[1, 0, 0, 0]])
        >>> ids, scores = wals.recommend(factors, seen, 0, k=3, banned=[2])
        >>> ids.tolist(), scores.tolist()
        ([1, 3, -1], [3.0, 1.0, -inf])
    """
    height, width = shape = seen.shape if isinstance(seen, Problem) else checked_shape("seen", seen)
    if (k := count("k", k, 1)) > width:
        raise ValueError(f"k is {k}, and there are only {width} columns; lower it.")
    rows, cols = tables(factors, shape)
    ids, single = (None, False) if ids is None else one_or_more_ids(ids, height)
    check_ranking_fits(height if ids is None else len(ids), k)
    candidates = candidate_mask(allowed, banned, width)
    only = None
    if isinstance(seen, Problem):
        side = on_device(stored_sides(seen)[0])
    else:
        if single and isinstance(ids, np.ndarray) and scipy.sparse.issparse(seen) and seen.format == "csr":
            seen, only, ids = seen[ids[0] : ids[0] + 1], ids, None  # converts one row instead of all
        side = unweighted_side(to_entries("seen", seen))
    return _jitted_recommend(k, single, rows, cols, side, *jax.device_put((ids, only, candidates)))


def check_ranking_fits(num_rows: int, k: int) -> None:
    check_memory(
        f"The best {k:,} for each of {num_rows:,} rows", 8 * num_rows * k, "Ask for fewer at a time."
    )


def rows_at_once(chunk_tiles: int, num_columns: int) -> int:
    """For how many rows to hold scores."""
    return max(8, min(512, 4096 * chunk_tiles // num_columns))


def _recommend(
    k: int, rows: jax.Array, cols: jax.Array, side: Side, ids: Any, only: Any, candidates: Any
) -> Ranking:
    """If `side` holds only some of the model's rows, `only` has their ids."""
    if only is not None:
        rows = take(rows, only, only >= 0)
    num_ids = side.shape[0] if ids is None else len(ids)
    slots = rows_at_once(side.chunk_tiles, len(cols))
    dtype = jnp.result_type(rows, cols, "float32")
    if candidates is not None:
        candidates = jnp.pad(candidates, (0, len(cols) - side.shape[1]))
    elif len(cols) > side.shape[1]:
        candidates = jnp.arange(len(cols)) < side.shape[1]

    def hide(scores: jax.Array, tiles: Tiles) -> jax.Array:
        columns = jnp.where(tiles.stored, tiles.columns, len(cols))
        return scores.at[tiles.slot[:, None], columns].set(-jnp.inf, mode="drop")

    def rank(ranking: Ranking, chunk: Chunk) -> Ranking:
        batch = chunk.read(rows, chunk.used)
        scores = einsum("nr,cr->nc", batch, cols)
        if candidates is not None:
            scores = jnp.where(candidates, scores, -jnp.inf)
        scores, best = lax.top_k(chunk.fold(hide, scores), k)
        scores = jnp.where((chunk.used & (batch != 0).any(axis=1))[:, None], scores, -jnp.inf)
        # The next chunk overwrites the slots that this one had no room for.
        return (
            lax.dynamic_update_slice_in_dim(ranking[0], best, chunk.position, 0),
            lax.dynamic_update_slice_in_dim(ranking[1], scores, chunk.position, 0),
        )

    empty = jnp.zeros((num_ids + slots, k), "int32"), jnp.zeros((num_ids + slots, k), dtype)
    best, scores = (part[:num_ids] for part in for_each_chunk(rank, empty, side, cols, ids, slots=slots))
    scores = jnp.where(overhangs(cols, side.shape[1]), jnp.nan, scores)  # cannot raise under jit
    return jnp.where(scores > -jnp.inf, best, -1), scores


@functools.partial(jax.jit, static_argnums=(0, 1))
def _jitted_recommend(k: int, single: bool, *args: Any) -> Ranking:
    best, scores = placement.auto_sharded(functools.partial(_recommend, k), *args)
    return (best[0], scores[0]) if single else (best, scores)
