"""The best columns for each row, without those already seen."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _placement as placement
from .._checks import with_default_promotion
from ._chunks import Chunk, Tiles, einsum, for_each_chunk
from ._factors import Factors, overhangs, tables
from ._inputs import batch_ids, count
from ._problem import Problem, Side, problem, sides

Ranking = tuple[jax.Array, jax.Array]


@with_default_promotion
def recommend(factors: Factors, seen: Any, ids: Any = None, *, k: int = 10) -> Ranking:
    """The `k` columns of highest `u_i·v_j` for each row, leaving out its stored entries.

    Only a few rows' scores exist at a time, however many rows are asked for.

    Args:
        factors: the model. For projected rows, pass `factors._replace(rows=projected)`.
        seen: the entries to leave out, of the model's shape: a sparse matrix, or a `Problem`, which works
            under `jit` and is not converted again at each call.
        ids: the rows to recommend for, by default all; -1 is padding.
        k: how many columns for each row.

    Returns:
        Column ids and scores, both `[len(ids), k]`, best first. Where a row has fewer than `k` unseen
        columns, and for padding, the id is -1 and the score `-inf`.
    """
    side, _ = sides(seen if isinstance(seen, Problem) else problem(seen))
    if (k := count("k", k, 1)) > side.shape[1]:
        raise ValueError(f"k is {k}, and there are only {side.shape[1]} columns; lower it.")
    return _jitted_recommend(k, *tables(factors, side.shape), side, batch_ids("ids", ids, side.shape[0]))


def _recommend(k: int, rows: jax.Array, cols: jax.Array, side: Side, ids: jax.Array | None) -> Ranking:
    num_ids = side.shape[0] if ids is None else len(ids)
    slots = max(8, min(512, 4096 * side.chunk_tiles // len(cols)))
    dtype = jnp.result_type(rows, cols, "float32")
    is_column = jnp.arange(len(cols)) < side.shape[1]

    def hide(scores: jax.Array, tiles: Tiles) -> jax.Array:
        columns = jnp.where(tiles.stored, tiles.columns, len(cols))
        return scores.at[tiles.slot[:, None], columns].set(-jnp.inf, mode="drop")

    def rank(ranking: Ranking, chunk: Chunk) -> Ranking:
        scores = einsum("nr,cr->nc", chunk.read(rows, chunk.used), cols)
        if len(cols) > side.shape[1]:
            scores = jnp.where(is_column, scores, -jnp.inf)
        scores, best = lax.top_k(chunk.fold(hide, scores), k)
        scores = jnp.where(chunk.used[:, None], scores, -jnp.inf)
        # The next chunk overwrites the slots that this one had no room for.
        return (
            lax.dynamic_update_slice_in_dim(ranking[0], best, chunk.position, 0),
            lax.dynamic_update_slice_in_dim(ranking[1], scores, chunk.position, 0),
        )

    empty = jnp.zeros((num_ids + slots, k), "int32"), jnp.zeros((num_ids + slots, k), dtype)
    best, scores = (part[:num_ids] for part in for_each_chunk(rank, empty, side, cols, ids, slots=slots))
    scores = jnp.where(overhangs(cols, side.shape[1]), jnp.nan, scores)  # cannot raise under jit
    return jnp.where(scores > -jnp.inf, best, -1), scores


@functools.partial(jax.jit, static_argnums=0)
def _jitted_recommend(k: int, *args: Any) -> Ranking:
    return placement.auto_sharded(functools.partial(_recommend, k), *args)
