"""How well the recommendations find held-out entries."""

from typing import Any

import jax
import numpy as np

from .._checks import with_default_promotion
from ._entries import checked_shape, to_entries
from ._factors import Factors, is_finite, tables
from ._problem import Problem
from ._recommend import recommend


@with_default_promotion
def evaluate(
    factors: Factors, seen: Any, held_out: Any, *, k: int = 10, allowed: Any = None, banned: Any = None
) -> dict[str, float]:
    """Recall@k, NDCG@k and MAP@k of `recommend`, as means over the rows that have held-out entries.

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
        allowed: as in `recommend`.
        banned: as in `recommend`.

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
    shape = seen.shape if isinstance(seen, Problem) else checked_shape("seen", seen)
    if relevant.shape != shape:
        raise ValueError(f"held_out has shape {relevant.shape}; give it the shape of seen, {shape}.")
    rows, sizes = np.unique(relevant.rows, return_counts=True)
    if not len(rows):
        raise ValueError("held_out has no entries, so there is nothing to measure. Hold some out of the fit.")
    ranking = recommend(factors, seen, rows, k=k, allowed=allowed, banned=banned)
    if isinstance(ranking[0], jax.core.Tracer):
        raise TypeError("evaluate is being traced, and it counts on the host. Call it outside jit.")
    if not all(map(is_finite, tables(factors, shape))):
        raise FloatingPointError("The factors hold NaN or infinity, so they rank nothing. Fit them again.")
    best = np.asarray(ranking[0])
    hits = relevant.find(rows.astype(np.int64)[:, None] * shape[1] + best)[0] & (best >= 0)
    ranks, reachable = np.arange(1, k + 1), np.minimum(sizes, k)
    gains = 1 / np.log2(1 + ranks)
    return {
        "recall": float(np.mean(hits.sum(axis=1) / sizes)),
        "ndcg": float(np.mean(hits @ gains / gains.cumsum()[reachable - 1])),
        "map": float(np.mean((hits * hits.cumsum(axis=1)) @ (1 / ranks) / reachable)),
    }
