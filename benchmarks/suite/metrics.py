"""The test metrics that take more than a line."""

from collections.abc import Iterable

import jax
import numpy as np
import scipy.sparse
import scipy.stats


def auc(scores: np.ndarray, labels: np.ndarray) -> float:
    """The chance that a positive example scores above a negative one; a tie counts half."""
    positive, negative = scores[labels == 1].astype(float), scores[labels == 0].astype(float)
    return float(scipy.stats.mannwhitneyu(positive, negative).statistic / (len(positive) * len(negative)))


def indicator(rows: Iterable[Iterable[int]], columns: int) -> scipy.sparse.csr_matrix:
    """A matrix that is true in the columns that each row lists."""
    lists = [sorted(set(row)) for row in rows]
    indices = [column for row in lists for column in row]
    offsets = np.cumsum([0, *map(len, lists)])
    return scipy.sparse.csr_matrix((np.ones(len(indices), bool), indices, offsets), (len(lists), columns))


def recall(scores: jax.Array, seen: scipy.sparse.csr_matrix, test: scipy.sparse.csr_matrix, k: int) -> float:
    """The share of a user's test items among the `k` best that the user has not seen, averaged over users."""
    unseen = np.array(scores)
    unseen[seen.nonzero()] = -np.inf
    best = np.asarray(jax.lax.top_k(unseen, k)[1])
    hits = test[np.arange(len(best))[:, None], best].getnnz(axis=1)
    return float(np.mean(hits / test.getnnz(axis=1)))
