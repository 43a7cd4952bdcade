"""A sparse matrix with its weights and regularization."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike

from ._entries import Entries, to_entries
from ._inputs import count, non_negative
from ._layout import TILE, HostSide, Side, on_device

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
            "Make one with wals.problem(matrix, ...), with the options that the factors are fitted with."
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
    unobserved_weight: float = 0.05,
    row_weights: ArrayLike = 1.0,
    col_weights: ArrayLike = 1.0,
    entry_weights: Any = None,
    regularization: float = 2.0,
    frequency_exponent: float = 0.0,
    chunk_size: int | None = None,
) -> Problem:
    """Checks a matrix and its weights on the host, and lays them out for the pure steps.

    Cell `(i, j)` weighs `unobserved_weight`, plus `row_weights[i] * col_weights[j] * entry_weights[i, j]`
    where it is stored.

    Args:
        matrix: any SciPy sparse matrix or a `BCOO`. Repeated entries add up; a stored zero is observed.
        unobserved_weight: the weight that every cell has. With 0, only stored entries are fitted.
        row_weights: a scalar, or one weight for each row.
        col_weights: a scalar, or one weight for each column.
        entry_weights: a sparse matrix of weights for entries of `matrix`; those it leaves out get 0.
        regularization: λ.
        frequency_exponent: ν. A row's or column's λ is multiplied by the sum of its weights to this power
            (Rendle et al., "Revisiting the performance of iALS on item recommendation benchmarks").
        chunk_size: entries worked on at once, which bounds memory: by default 4,096 on a CPU, else 262,144.
    """
    entries = to_entries("matrix", matrix)
    rows, cols, values, (height, width) = entries
    unobserved = non_negative("unobserved_weight", unobserved_weight)
    ridge = non_negative("regularization", regularization)
    exponent = non_negative("frequency_exponent", frequency_exponent)
    of_rows = _of_lines("row_weights", row_weights, height, rows)
    weights = np.empty(len(values))
    weights[:] = of_rows * _of_lines("col_weights", col_weights, width, cols)
    if entry_weights is not None:
        weights *= _aligned(to_entries("entry_weights", entry_weights), entries)
    if len(values) and not (unobserved or weights.any()):
        raise ValueError("Every weight is 0, so nothing would be fitted. Raise unobserved_weight above 0.")
    dtype = jax.dtypes.canonicalize_dtype(np.float64) if matrix.dtype == np.float64 else np.float32
    options = unobserved, ridge, exponent, chunk_tiles(chunk_size), dtype
    result = Problem(
        HostSide(rows, cols, values, weights, (height, width), *options),
        HostSide(cols, rows, values, weights, (width, height), *options),
    )
    waits = min(height, width) <= FEW_LINES and len(values) <= _FEW_ENTRIES
    return result if waits else Problem(*sides(result))


def unweighted_side(entries: Entries) -> Side:
    """The rows' side alone, for a step that reads only which cells are stored."""
    rows, cols, values, shape = entries
    zeros = np.zeros(len(values))
    return on_device(HostSide(rows, cols, zeros, zeros, shape, 0.0, 0.0, 0.0, chunk_tiles(None), np.float32))


def chunk_tiles(chunk_size: int | None) -> int:
    """The tiles of a chunk of this many entries, or of the default number."""
    if chunk_size is None:
        return (2**12 if jax.default_backend() == "cpu" else 2**18) // TILE
    return -(-count("chunk_size", chunk_size, 1) // TILE)


def _of_lines(name: str, weights: ArrayLike, size: int, ids: np.ndarray) -> Any:
    """The weights of these rows or columns, or the scalar that all have."""
    checked = non_negative(name, weights, size)
    return checked if isinstance(checked, float) else checked[ids]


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
    aligned[positions] = non_negative("entry_weights", weights.values, len(positions))
    return aligned
