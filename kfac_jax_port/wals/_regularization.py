"""The default λ.

λ removes every direction of the weighted matrix whose singular value is below it, and shrinks the others by
as much. So on a matrix that is small, or whose values or weights are, it must be small too.
"""

import numpy as np

from ._entries import Entries
from ._objective import DEFAULTS, Objective

_ITERATIONS = 10


def default_regularization(entries: Entries, gains: np.ndarray, objective: Objective) -> float:
    """For entries that weigh `gains` more than an unobserved cell."""
    unobserved, exponent = objective.unobserved_weight, objective.frequency_exponent
    values = (unobserved + gains) * entries.values
    ridge = DEFAULTS.regularization
    if largest := float(abs(values).max(initial=0)):
        # A toy matrix is there to be reproduced. A larger one must generalise, which takes more.
        share = min(0.25, 0.03 * len(values) ** 0.5)
        ridge *= min(1, largest)
        ridge = min(ridge, share * _largest_singular_value(entries, values, enough=ridge / share))
    if exponent and len(gains):  # the rows and columns then get that λ on average
        for ids, cells in (entries.rows, entries.shape[1]), (entries.cols, entries.shape[0]):
            totals = unobserved * cells + np.bincount(np.unique(ids, return_inverse=True)[1], gains)
            ridge /= np.mean(np.maximum(totals, 0) ** exponent) ** 0.5 or 1
    return ridge


def _largest_singular_value(entries: Entries, values: np.ndarray, enough: float) -> float:
    """An estimate from below, by power iteration, which stops once it has reached `enough`."""
    if 1 in entries.shape:
        return float(np.sqrt(values @ values))
    rows, cols = entries.rows, entries.cols
    if max(entries.shape) > len(values):  # so that time and memory follow the entries
        rows, cols = (np.unique(ids, return_inverse=True)[1] for ids in (rows, cols))
    squares = np.bincount(cols, values * values)
    vector, strength = np.arange(len(squares)) == squares.argmax(), np.sqrt(squares.max())
    for _ in range(_ITERATIONS):
        if not 0 < strength < enough:
            break
        image: np.ndarray = np.bincount(rows, values * vector[cols])
        strength = np.linalg.norm(image)
        vector, rows, cols = image / strength, cols, rows
    return float(strength)
