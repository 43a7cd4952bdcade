"""A sparse matrix with its weights and regularization."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from ._entries import Entries, to_entries
from ._inputs import non_negative
from ._layout import TILE, HostSide, Side, default_chunk_tiles, on_device
from ._limits import MOST_CHUNK, at_most
from ._objective import DEFAULTS, Objective
from ._regularization import default_regularization
from ._terms import check_least_gain

# Laying out a few rows takes far longer than projecting them. So a problem waits with that until a step
# needs it, if it has at most this many rows or columns, and entries.
FEW_LINES, _FEW_ENTRIES = 64, 2**16


@dataclasses.dataclass(frozen=True, repr=False)
class Problem:
    """A matrix with its weights and regularization, made by `problem`: a pytree of private layout."""

    _by_row: Side | HostSide
    _by_col: Side | HostSide

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's shape."""
        return self._by_row.shape

    def __repr__(self) -> str:
        return f"Problem(shape={self.shape})"


def stored_sides(problem: Problem) -> tuple[Side | HostSide, Side | HostSide]:
    """The problem by rows and by columns, whether or not they are laid out yet."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a wals.Problem; got {type(problem).__name__}. "
            "Make one with wals.problem(matrix)."
        )
    return problem._by_row, problem._by_col


def sides(problem: Problem) -> tuple[Side, Side]:
    """The problem by rows and by columns, laid out."""
    by_row, by_col = stored_sides(problem)
    return on_device(by_row), on_device(by_col)


jax.tree_util.register_pytree_with_keys(
    Problem,
    lambda problem: (list(zip(map(GetAttrKey, ("_by_row", "_by_col")), sides(problem), strict=True)), None),
    lambda _, children: Problem(*children),
    lambda problem: (sides(problem), None),
)


def problem(
    matrix: Any,
    *,
    unobserved_weight: float | None = None,
    row_weights: ArrayLike | None = None,
    col_weights: ArrayLike | None = None,
    entry_weights: Any = None,
    regularization: float | None = None,
    frequency_exponent: float | None = None,
    chunk_size: int | None = None,
) -> Problem:
    """Checks a matrix and its weights on the host, and lays them out for the pure steps.

    Cell `(i, j)` weighs `unobserved_weight`, plus `row_weights[i] * col_weights[j] * entry_weights[i, j]`
    where it is stored. An option that is left out is taken from the factors that the problem is used with.
    The defaults below are for factors that have not been fitted yet.

    Args:
        matrix: any SciPy sparse matrix or a `BCOO`. Repeated entries add up, booleans by "or". A stored zero
            is observed, except in a dense block, as of a BSR matrix.
        unobserved_weight: the weight that every cell has, 0.05. With 0, only stored entries are fitted.
        row_weights: a scalar, 1, or one weight for each row.
        col_weights: a scalar, 1, or one weight for each column.
        entry_weights: a sparse matrix of weights for entries of `matrix`; those it leaves out get 0. They
            may be negative, as long as no cell's total is. Being data, they are not taken from the factors.
        regularization: λ, 2. λ removes every direction that is weaker than itself, so for `n` entries the
            default is the least of 2, twice the largest `|W_ij M_ij|`, and `min(0.03 √n, 0.25)` times the
            largest singular value of `W ∘ M`. With ν, rows and columns get that on average. A λ too small for
            the dtype, 0 included, is raised to the level of rounding error.
        frequency_exponent: ν, 0. A row's or column's λ is multiplied by the sum of its weights to this power
            (Rendle et al., "Revisiting the performance of iALS on item recommendation benchmarks").
        chunk_size: entries worked on at once, which bounds memory: by default 4,096 on a CPU, else 262,144.
            The exact solver needs about `2 × chunk_size × rank` numbers. The devices of a mesh share each
            chunk and wait for each other several times in it, so a larger one suits them.
    """
    tiles = _chunk_tiles(chunk_size)
    entries = to_entries("matrix", matrix)
    rows, cols, values, (height, width) = entries
    given = Objective(unobserved_weight, regularization, frequency_exponent, row_weights, col_weights)
    checked = zip(Objective._fields, given, (None, None, None, height, width), strict=True)
    stated = Objective(*[None if x is None else non_negative(name, x, size) for name, x, size in checked])
    unfitted = stated.over(DEFAULTS)
    weights = np.empty(len(values))
    weights[:] = _of_lines(unfitted.row_weights, rows) * _of_lines(unfitted.col_weights, cols)
    negative = False
    if entry_weights is not None:
        weights *= _aligned(to_entries("entry_weights", entry_weights), entries)
        negative = bool(weights.min(initial=0) < 0)
    if negative and all(x is not None for x in (unobserved_weight, row_weights, col_weights)):
        least = weights.argmin()
        check_least_gain(stated.unobserved_weight, weights[least], f"({rows[least]}, {cols[least]})")
    if len(values) and not (unfitted.unobserved_weight or weights.any()):
        raise ValueError("Every weight is 0, so nothing would be fitted. Raise unobserved_weight above 0.")
    dtype = jax.dtypes.canonicalize_dtype(np.float64) if matrix.dtype == np.float64 else np.float32
    ridge = default_regularization(entries, weights, unfitted) if regularization is None else 0.0
    options = negative, ridge, tiles, dtype
    result = Problem(
        HostSide(rows, cols, values, weights, (height, width), stated, False, *options),
        HostSide(cols, rows, values, weights, (width, height), stated.transposed, True, *options),
    )
    waits = min(height, width) <= FEW_LINES and len(values) <= _FEW_ENTRIES
    return result if waits else Problem(*sides(result))


def unweighted_side(entries: Entries) -> Side:
    """The rows' side alone, for a step that reads only which cells are stored."""
    rows, cols, values, shape = entries
    zeros = np.zeros(len(values))
    options = Objective(), False, False, 0.0, default_chunk_tiles(), np.float32
    return on_device(HostSide(rows, cols, zeros, zeros, shape, *options))


def _chunk_tiles(chunk_size: int | None) -> int:
    """The tiles of a chunk of this many entries, or of the default number."""
    if chunk_size is None:
        return default_chunk_tiles()
    remedy = "It bounds the working memory, and not the size of the matrix; leave it out."
    return -(-at_most("chunk_size", chunk_size, 1, MOST_CHUNK, remedy) // TILE)


def _of_lines(weights: Any, ids: np.ndarray) -> Any:
    """The weights of these rows or columns, or the scalar that all have."""
    return weights if isinstance(weights, float) else weights[ids]


def _aligned(weights: Entries, matrix: Entries) -> np.ndarray:
    """The weight of each stored entry of `matrix`, in its order."""
    if weights.shape != matrix.shape:
        raise ValueError(f"entry_weights has shape {weights.shape}; give it the matrix's, {matrix.shape}.")
    found, positions = matrix.find(weights.cells())
    if not found.all():
        stray = np.argmin(found)
        raise ValueError(
            f"entry_weights has an entry at ({weights.rows[stray]}, {weights.cols[stray]}), where the matrix "
            "has none. Remove it, or store a zero in the matrix to weigh that cell."
        )
    aligned = np.zeros(len(matrix.values))
    aligned[positions] = weights.values
    return aligned
