"""Ranks with WALS's fitted factors, and measures the rankings.

`recommend` finds a row's best columns, `similar` its nearest neighbours, and `evaluate` says how well the
recommendations find held-out entries. Rankings are computed for a batch of rows at a time, so that the scores
of all rows never exist at once. For a single id on a CPU, starting XLA's threads would cost more than they
save, so NumPy ranks. Those functions return None where they leave a case to the compiled code.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from .. import _placement as placement
from .._checks import check_table_length, with_default_promotion
from ._chunks import Blocks, Chunk, einsum, for_each_chunk, take_rows
from ._factors import (
    Factors,
    checked_tables,
    has_factors_past,
    is_finite,
    numpy_can_read,
    once_per_table,
    placed_like,
)
from ._inputs import (
    MOST_ROWS,
    Array,
    Ids,
    SparseMatrix,
    candidate_mask,
    check_memory,
    checked_integer,
    entries_of_rows,
    one_or_more_ids,
    select_rows,
    shape_of_matrix,
    to_entries,
)
from ._problem import Problem, Side, default_chunk_blocks, on_device, problem, sides_of

Ranking = tuple[jax.Array, jax.Array]  # ids and their scores, best first

_LEAST_LISTED = 4096  # lists of seen entries are filled up to this length at least, to share compiled code
_GROUP = 32  # neighbouring scores that `_top_k` first reduces to their maximum


@with_default_promotion
def recommend(
    factors: Factors,
    seen: SparseMatrix | Problem,
    ids: Ids | None = None,
    *,
    k: int = 10,
    allowed: Ids | None = None,
    banned: Ids | None = None,
) -> Ranking:
    """Returns the `k` columns of highest `u_i·v_j` for each row, leaving out its stored entries.

    Only a few rows' scores exist at a time, however many rows are asked for: about 2 million numbers on a
    CPU, or 8 rows if that is more. Outside `jit`, filters of any length share one compiled program, as do
    single histories of up to 4,096 entries.

    Args:
        factors: the model. For projected rows, pass `factors._replace(rows=projected)`.
        seen: the entries to leave out, of the model's shape: a sparse matrix, or a `Problem`, which works
            under `jit` and is not converted again at each call. Of a CSR matrix, only the rows `ids` are
            read. To ban columns for one row, store them here; to leave out none, pass an empty matrix.
        ids: the rows to recommend for, by default all: one id, or a vector in which -1 is padding. An id out
            of range is an error, or padding if it is traced.
        k: how many columns for each row, at most the number of columns.
        allowed: the only columns to choose from, as ids or as a boolean mask. If it is empty, none is.
        banned: columns never to choose, even if allowed, as ids or as a boolean mask.

    Returns:
        Column ids and scores, both `[len(ids), k]` or `[k]` for one id, best first and the lower id first
        in a tie. Where fewer than `k` columns are left, and for padding, the id is -1 and the score `-inf`.
        The same holds for a zero factor, like that of a row with no entries, which prefers no column.

    Examples:
        >>> import scipy.sparse
        >>> from kfac_jax_port import wals
        >>> factors = wals.Factors(jnp.array([[1.0]]), jnp.array([[4.0], [3.0], [2.0], [1.0]]))
        >>> seen = scipy.sparse.csr_array([[1, 0, 0, 0]])
        >>> ids, scores = wals.recommend(factors, seen, 0, k=3, banned=[2])
        >>> ids.tolist(), scores.tolist()
        ([1, 3, -1], [3.0, 1.0, -inf])
    """
    height, width = _shape_of_seen(seen)
    if (k := checked_integer("k", k, 1)) > width:
        raise ValueError(f"k is {k}, and there are only {width} columns; lower it.")
    rows, cols = checked_tables(factors, (height, width))
    ids, is_single = (None, False) if ids is None else one_or_more_ids(ids, height)
    _check_ranking_fits(height if ids is None else len(ids), k)
    candidates = candidate_mask(allowed, banned, width)
    seen, ids = _seen_by(seen, ids)
    ranking = None
    if is_single and isinstance(seen, _Listed) and numpy_can_read(rows) and numpy_can_read(cols):
        ranking = _best_unseen_on_host(k, rows, cols, seen, ids, candidates)
    return ranking or _ranking(_best_unseen, k, is_single, rows, cols, seen, ids, candidates)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Listed:
    """The entries of the rows that are asked for. Listing them takes far less time than making a `Side`."""

    entries: Array  # [2, entries]: ascending indices into the ids, and columns; padding is past all ids
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})  # the whole matrix's
    chunk_blocks: int = dataclasses.field(metadata={"static": True})  # as in a `Side`


_Argument = Array | Side | _Listed | None


def _seen_by(seen: SparseMatrix | Problem, ids: Array | None) -> tuple[Side | _Listed, Array | None]:
    """Returns the entries for `_best_unseen` to leave out, and its ids. None stands for all rows.

    The entries are listed, unless the ids are traced or `seen` is laid out on the device already.
    """
    if isinstance(ids, jax.core.Tracer):
        seen = seen if isinstance(seen, Problem) else problem(seen, regularization=0)
        return on_device(sides_of(seen)[0]), ids
    side = sides_of(seen)[0] if isinstance(seen, Problem) else None
    if isinstance(side, Side):
        return side, ids
    ids = np.arange(seen.shape[0], dtype=np.int32) if ids is None else np.asarray(ids)
    owners, columns = (
        select_rows(side.rows, side.columns, ids) if side else entries_of_rows("seen", seen, ids)
    )
    entries = np.full((2, max(_LEAST_LISTED, 1 << (len(owners) - 1).bit_length())), MOST_ROWS, np.int32)
    entries[0, : len(owners)], entries[1, : len(owners)] = owners, columns
    return _Listed(entries, seen.shape, side.chunk_blocks if side else default_chunk_blocks()), ids


def _best_unseen(
    k: int,
    rows: jax.Array,
    cols: jax.Array,
    seen: Side | _Listed,
    ids: jax.Array | None,
    candidates: jax.Array | None,
) -> Ranking:
    """Returns the `k` best unseen columns for the rows `ids`, or for all. `candidates` masks the columns."""
    width = seen.shape[1]
    # A sharded table may end in padding, which is no candidate.
    if candidates is not None:
        candidates = jnp.pad(candidates, (0, len(cols) - width))
    elif len(cols) > width:
        candidates = jnp.arange(len(cols)) < width

    def rank(batch: jax.Array, is_used: jax.Array, hide_seen: Callable[[jax.Array], jax.Array]) -> Ranking:
        scores = einsum("nr,cr->nc", batch, cols)
        if candidates is not None:
            scores = jnp.where(candidates, scores, -jnp.inf)
        best, scores = _top_k(hide_seen(scores), k)
        return best, jnp.where((is_used & (batch != 0).any(axis=1))[:, None], scores, -jnp.inf)

    def rank_batch(listed: _Listed, batch: jax.Array, first: jax.Array) -> Ranking:
        hide_seen = functools.partial(_hide_listed, listed, first)
        return rank(take_rows(rows, jnp.maximum(batch, 0), batch >= 0), batch >= 0, hide_seen)

    def rank_chunk(ranking: Ranking, chunk: Chunk) -> Ranking:
        hide_seen = functools.partial(chunk.fold, _hide_blocks)
        best, scores = rank(chunk.read_rows(rows, chunk.is_used), chunk.is_used, hide_seen)
        # The next chunk overwrites the results of the rows that this one had no room for.
        return (
            lax.dynamic_update_slice_in_dim(ranking[0], best, chunk.position, 0),
            lax.dynamic_update_slice_in_dim(ranking[1], scores, chunk.position, 0),
        )

    num_ids = seen.shape[0] if ids is None else len(ids)
    batch_size = _batch_size(seen.chunk_blocks, len(cols))
    if isinstance(seen, _Listed):
        best, scores = _in_batches(functools.partial(rank_batch, seen), jnp.asarray(ids), batch_size)
    else:
        shape = num_ids + batch_size, k  # with room for the last chunk's padding
        empty = jnp.zeros(shape, "int32"), jnp.zeros(shape, jnp.result_type(rows, cols, "float32"))
        best, scores = for_each_chunk(rank_chunk, empty, seen, cols, ids, chunk_height=batch_size)
    # NaN marks the factors of a larger matrix, since `jit` cannot raise.
    return best[:num_ids], jnp.where(has_factors_past(cols, width), jnp.nan, scores[:num_ids])


@np.errstate(all="ignore")
def _best_unseen_on_host(
    k: int, rows: jax.Array, cols: jax.Array, seen: _Listed, ids: Ids, candidates: Array | None
) -> Ranking | None:
    """Ranks like `_best_unseen` for one id, by NumPy."""
    factor = np.asarray(rows)[ids[0]]
    scores = np.asarray(cols)[: seen.shape[1]] @ factor
    owners, columns = seen.entries
    scores[columns[: owners.searchsorted(np.int32(1))]] = -np.inf
    if not np.count_nonzero(factor):
        scores[:] = -np.inf
    return _ranking_on_host(k, cols, scores, candidates)


def _hide_blocks(scores: jax.Array, blocks: Blocks) -> jax.Array:
    columns = jnp.where(blocks.is_stored, blocks.columns, scores.shape[1])
    return scores.at[blocks.chunk_rows[:, None], columns].set(-jnp.inf, mode="drop")


def _hide_listed(seen: _Listed, first: jax.Array, scores: jax.Array) -> jax.Array:
    """Returns the scores of the ids from index `first` on, with -inf for their entries."""
    entries = jnp.asarray(seen.entries)
    start, stop = jnp.searchsorted(entries[0], jnp.stack([first, first + len(scores)]))
    size = min(entries.shape[1], max(256, 32 * len(scores)))

    def hide_some(index: jax.Array, scores: jax.Array) -> jax.Array:
        owners, columns = lax.dynamic_slice_in_dim(entries, start + index * size, size, axis=1)
        return scores.at[owners - first, columns].set(-jnp.inf, mode="drop", wrap_negative_indices=False)

    return lax.fori_loop(0, (stop - start + size - 1) // size, hide_some, scores)


@with_default_promotion
def similar(
    vectors: ArrayLike,
    ids: Ids | None = None,
    *,
    k: int = 10,
    allowed: Ids | None = None,
    banned: Ids | None = None,
    query: ArrayLike | None = None,
) -> Ranking:
    """Returns the `k` nearest other rows of a table, by cosine, for each row of `ids` or of `query`.

    A row of zeros has no direction, so it has no neighbours and is nobody's neighbour. Only a few rows'
    scores exist at a time, however many rows are asked for. On a CPU, the rows' norms are computed once for
    a JAX array. A NumPy array may change, so pass it through `jax.device_put` once.

    Args:
        vectors: `factors.cols` for similar items, `factors.rows` for similar users, or any other table.
        ids: one id, or a vector in which -1 is padding. An id out of range is an error, or padding if it is
            traced.
        k: how many neighbours for each row, at most the table's height.
        allowed: the only rows to choose from, as ids or as a boolean mask. If it is empty, none is.
        banned: rows never to choose, even if allowed, as ids or as a boolean mask.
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
    table = vectors if isinstance(vectors, jax.Array) else jnp.asarray(vectors)
    check_table_length("vectors", max(table.shape, default=0))
    if table.ndim != 2 or 0 in table.shape:
        raise ValueError(f"vectors has shape {table.shape}; it needs two axes, neither of them empty.")
    if not jnp.issubdtype(table.dtype, jnp.floating):
        raise TypeError(f"vectors has dtype {table.dtype}; cast it to a floating type.")
    if (k := checked_integer("k", k, 1)) > len(table):
        raise ValueError(f"k is {k}, and vectors has only {len(table)} rows; lower it.")
    if (ids is None) == (query is None):
        raise TypeError("Pass either ids, for rows of the table, or query, for other vectors.")
    if query is None:
        ids_or_queries, is_single = one_or_more_ids(ids, len(table), " For a vector, pass query=.")
    else:
        ids_or_queries = _checked_queries(query, table)
        is_single = np.ndim(query) == 1
    _check_ranking_fits(len(ids_or_queries), k)
    candidates = candidate_mask(allowed, banned, len(table))
    norms = _host_norms(table) if numpy_can_read(table) else None
    ranking = None
    if is_single and isinstance(ids_or_queries, np.ndarray) and norms is not None:
        ranking = _nearest_on_host(k, table, norms, ids_or_queries[0], candidates)
    return ranking or _ranking(_nearest, k, is_single, table, norms, ids_or_queries, candidates)


def _checked_queries(query: ArrayLike, table: jax.Array) -> jax.Array:
    """Returns one vector or several as a matrix, in the table's dtype or float32 if that is wider."""
    query = jnp.asarray(query)
    if query.ndim not in (1, 2) or query.shape[-1] != table.shape[1] or query.dtype.kind == "c":
        raise ValueError(
            f"query is {query.dtype} of shape {query.shape}; pass a real vector of length {table.shape[1]}, "
            "like the table's rows, or a matrix of them."
        )
    return jnp.atleast_2d(query).astype(jnp.promote_types(table.dtype, "float32"))


def _nearest(
    k: int, table: jax.Array, norms: jax.Array | None, ids_or_queries: jax.Array, candidates: jax.Array | None
) -> Ranking:
    """Returns the `k` candidate rows of highest cosine, for a vector of ids or for a matrix of queries."""
    table = table.astype(jnp.promote_types(table.dtype, "float32"))
    norms = _row_norms(table) if norms is None else norms
    is_candidate = norms > 0 if candidates is None else candidates & (norms > 0)

    def rank_batch(batch: jax.Array, _: jax.Array) -> Ranking:
        queries, may_be_chosen = batch, is_candidate
        if batch.ndim == 1:  # ids, none of which is its own neighbour
            is_valid = (batch >= 0) & (batch < len(table))
            queries = take_rows(table, jnp.where(is_valid, batch, 0), is_valid)
            may_be_chosen &= jnp.arange(len(table)) != batch[:, None]
        lengths = _row_norms(queries)[:, None]
        directions = queries / jnp.where(lengths > 0, lengths, 1)
        cosines = jnp.clip(einsum("nr,cr->nc", directions, table) / jnp.where(norms > 0, norms, 1), -1, 1)
        best, scores = _top_k(jnp.where(may_be_chosen, cosines, -jnp.inf), k)
        return best, jnp.where(jnp.isfinite(lengths), jnp.where(lengths > 0, scores, -jnp.inf), jnp.nan)

    best, scores = _in_batches(rank_batch, ids_or_queries, _batch_size(default_chunk_blocks(), len(table)))
    return best, jnp.where(jnp.isfinite(norms).all(), scores, jnp.nan)  # `jit` cannot raise


@np.errstate(all="ignore")
def _nearest_on_host(
    k: int, table: jax.Array, norms: np.ndarray, row: int, candidates: Array | None
) -> Ranking | None:
    """Ranks like `_nearest` for one row, by NumPy. Returns None if the table is not finite."""
    if not norms.max() < np.inf:
        return None
    vectors = np.asarray(table)
    cosines = vectors @ (vectors[row] / norms[row])
    cosines /= norms
    cosines.clip(-1, 1, out=cosines)
    cosines[norms == 0] = cosines[row] = -np.inf
    if norms[row] == 0:
        cosines[:] = -np.inf
    return _ranking_on_host(k, table, cosines, candidates)


@once_per_table
def _host_norms(table: jax.Array) -> np.ndarray:
    with jax.ensure_compile_time_eval():  # the caller may be a `jit` that closes over the table
        return np.asarray(_row_norms(table))


@jax.jit
def _row_norms(vectors: jax.Array) -> jax.Array:
    vectors = vectors.astype(jnp.promote_types(vectors.dtype, "float32"))
    # Regularization can shrink a factor until its squares underflow, so each is scaled before it is squared.
    largest = abs(vectors).max(axis=1)
    scaled = vectors / jnp.where(largest > 0, largest, 1)[:, None]
    return largest * jnp.sqrt((scaled**2).sum(axis=1))


def _in_batches(
    rank_batch: Callable[[jax.Array, jax.Array], Ranking], requests: jax.Array, most: int
) -> Ranking:
    """Ranks for `most` requests at a time, by `rank_batch(batch, index of its first request)`."""
    count, *request_shape = requests.shape
    num_batches = -(-count // most)
    size = -(-count // num_batches) if count else 1
    padded = jnp.concatenate([requests, jnp.zeros((-count % size, *request_shape), requests.dtype)])
    batches = padded.reshape(num_batches, size, *request_shape), size * jnp.arange(num_batches, dtype="int32")
    best, scores = lax.map(lambda batch: rank_batch(*batch), batches)
    return lax.collapse(best, 0, 2)[:count], lax.collapse(scores, 0, 2)[:count]


def _top_k(scores: jax.Array, k: int) -> Ranking:
    """Returns the indices and values of each row's `k` highest scores, the lower index first in a tie."""
    count, width = scores.shape

    def directly(scores: jax.Array) -> Ranking:
        top, best = lax.top_k(scores, k)
        return best, top

    def by_groups(scores: jax.Array) -> Ranking:
        # The best scores lie in the `k` groups of highest maximum, and a CPU finds maxima far faster.
        bits = jnp.iinfo(f"int{8 * scores.dtype.itemsize}")

        def flip(x: jax.Array) -> jax.Array:  # these integers have `top_k`'s order, even for NaN
            return jnp.where(x < 0, x ^ bits.max, x)

        padding = (0, 0), (0, -width % _GROUP)
        keys = jnp.pad(flip(scores.view(bits.dtype)), padding, constant_values=bits.min)
        maxima = keys.reshape(count, -1, _GROUP).max(axis=2)
        groups = jnp.sort(directly(flip(maxima).view(scores.dtype))[0])
        members = (_GROUP * groups[..., None] + jnp.arange(_GROUP, dtype="int32")).reshape(count, -1)
        best, top = directly(jnp.take_along_axis(scores, members, 1, mode="fill", fill_value=-jnp.inf))
        return jnp.take_along_axis(members, best, 1), top

    if width < 4 * _GROUP * k or placement.Spread.of(scores):
        return directly(scores)
    return lax.platform_dependent(scores, cpu=by_groups, default=directly)


def _ranking_on_host(
    k: int, table: jax.Array, scores: np.ndarray, candidates: Array | None
) -> Ranking | None:
    """Returns the best of a vector of scores like `_ranking`, or None for NaN or for a traced filter."""
    if isinstance(candidates, jax.core.Tracer) or math.isnan(scores.max()):
        return None
    if candidates is not None:
        scores = np.where(candidates, scores, -np.inf)
    # `k` scores reach the `k`th highest maximum of some groups, so lower ones need no sorting.
    num_groups = min(len(scores), max(256, 8 * k))
    maxima = scores[: len(scores) // num_groups * num_groups].reshape(-1, num_groups).max(axis=0)
    maxima.sort()
    (contenders,) = (scores >= maxima[-k]).nonzero()
    best = contenders[(-scores[contenders]).argsort(kind="stable")[:k]]
    top, best = scores[best], best.astype(np.int32)
    best[top == -np.inf] = -1
    return placed_like(table, (best, top))


def _ranking(rank: Callable[..., Ranking], k: int, is_single: bool, *arguments: _Argument) -> Ranking:
    """Returns `rank(k, *arguments)`, with the id -1 for a score of -inf or NaN. `is_single` drops an axis."""
    with jax.transfer_guard_host_to_device("allow"):  # `jit` moves NumPy's arrays faster than `device_put`
        return _jitted_ranking(rank, k, is_single, *arguments)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jitted_ranking(rank: Callable[..., Ranking], k: int, is_single: bool, *arguments: _Argument) -> Ranking:
    def marked(*arguments: _Argument) -> Ranking:
        best, scores = rank(k, *arguments)
        return jnp.where(scores > -jnp.inf, best, -1), scores

    best, scores = placement.auto_sharded(marked, *arguments)
    return (best[0], scores[0]) if is_single else (best, scores)


def _batch_size(chunk_blocks: int, num_candidates: int) -> int:
    """Returns for how many rows to hold scores at once. Like a chunk's size, it bounds the working memory."""
    return max(8, min(512, 4096 * chunk_blocks // num_candidates))


def _check_ranking_fits(num_rows: int, k: int) -> None:
    check_memory(
        f"The best {k:,} for each of {num_rows:,} rows", 8 * num_rows * k, "Ask for fewer at a time."
    )


def _shape_of_seen(seen: SparseMatrix | Problem) -> tuple[int, int]:
    return seen.shape if isinstance(seen, Problem) else shape_of_matrix("seen", seen)


@with_default_promotion
def evaluate(
    factors: Factors,
    seen: SparseMatrix | Problem,
    held_out: SparseMatrix,
    *,
    k: int = 10,
    allowed: Ids | None = None,
    banned: Ids | None = None,
) -> dict[str, float]:
    """Returns Recall@k, NDCG@k and MAP@k of `recommend`, as means over the rows with held-out entries.

    For a row with `n` held-out entries, of which `h` are recommended, at ranks `r_1 < … < r_h` from 1:

    - recall is `h / n`;
    - NDCG is `Σ_i 1 / log₂(1 + r_i)`, divided by that sum for the ranks 1 to `min(n, k)`;
    - average precision is `Σ_i i / r_i`, divided by `min(n, k)`.

    NDCG and MAP are those of `implicit`. Its "precision" is `Σ h / Σ min(n, k)` over all rows, which is
    neither this recall nor `h / k`.

    Args:
        factors: the model.
        seen: the entries never to recommend, usually the training matrix. It may be a `Problem`.
        held_out: a sparse matrix of the same shape. Every stored entry counts alike, whatever its value.
            One that is also seen, or is filtered out, counts as missed.
        k: how many columns to recommend for each row.
        allowed: the only columns to recommend, as ids or as a boolean mask.
        banned: columns never to recommend, as ids or as a boolean mask.

    Returns:
        Python floats under `"recall"`, `"ndcg"` and `"map"`. The host computes them, outside `jit`.

    Examples:
        >>> import scipy.sparse
        >>> from kfac_jax_port import wals
        >>> factors = wals.Factors(jnp.array([[1.0]]), jnp.array([[4.0], [3.0], [2.0], [1.0]]))
        >>> seen, held_out = scipy.sparse.csr_array([[1, 0, 0, 0]]), scipy.sparse.csr_array([[0, 0, 1, 1]])
        >>> {name: round(x, 3) for name, x in wals.evaluate(factors, seen, held_out, k=2).items()}
        {'recall': 0.5, 'ndcg': 0.387, 'map': 0.25}
    """
    relevant = to_entries("held_out", held_out)
    shape = _shape_of_seen(seen)
    if relevant.shape != shape:
        raise ValueError(f"held_out has shape {relevant.shape}; give it the shape of seen, {shape}.")
    rows, num_relevant = np.unique(relevant.rows, return_counts=True)
    if not len(rows):
        raise ValueError("held_out has no entries, so there is nothing to measure. Hold some out of the fit.")
    recommended, _ = recommend(factors, seen, rows, k=k, allowed=allowed, banned=banned)
    if isinstance(recommended, jax.core.Tracer):
        raise TypeError("evaluate is being traced, and it counts on the host. Call it outside jit.")
    if not all(map(is_finite, checked_tables(factors, shape))):
        raise FloatingPointError("The factors hold NaN or infinity, so they rank nothing. Fit them again.")

    columns = np.asarray(recommended)
    is_relevant, _ = relevant.find(rows.astype(np.int64)[:, None] * shape[1] + columns)
    hits = is_relevant & (columns >= 0)  # the cell of the id -1 is the last of the row before
    most_hits = np.minimum(num_relevant, k)
    ranks = np.arange(1, k + 1)
    discounts = 1 / np.log2(1 + ranks)
    return {
        "recall": float(np.mean(hits.sum(axis=1) / num_relevant)),
        "ndcg": float(np.mean(hits @ discounts / discounts.cumsum()[most_hits - 1])),
        "map": float(np.mean((hits * hits.cumsum(axis=1)) @ (1 / ranks) / most_hits)),
    }
