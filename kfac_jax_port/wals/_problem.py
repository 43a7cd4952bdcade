"""`problem`, which checks a sparse matrix and its weights, and lays them out for the solvers.

The solvers fit *factors*: a vector for each row and each column, whose products approximate the matrix.
A problem holds the matrix twice, as two *sides*: by rows, and transposed, by columns. Code that is written
for the rows of a side thus solves for the columns too.

On the device, each row's entries are cut into *blocks* of `BLOCK_SIZE`, so that arrays have static shapes and
a row is padded by less than a block. The solvers read a *chunk* of some hundreds of blocks at a time.

A stored cell weighs `unobserved_weight` like any other, plus its *extra weight*, the product of its row's,
its column's and its own entry weight.
"""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy.sparse
from jax.tree_util import GetAttrKey
from jax.typing import ArrayLike, DTypeLike

from .._placement import default_platform
from ._format import DEFAULTS, Objective
from ._inputs import (
    MOST_CHUNK_SIZE,
    MOST_ENTRIES,
    RENUMBER,
    Entries,
    SparseMatrix,
    check_memory,
    checked_integer,
    checked_non_negative,
    to_entries,
)

BLOCK_SIZE = 8
WEIGHT_TOLERANCE = 1e-6  # a total weight of 0 may be rounded to this share of the unobserved weight below 0

# Laying out a few rows takes far longer than projecting them on the host. So a problem of at most this many
# rows or columns, and entries, is laid out only when a step needs it.
FEW_ROWS = 64
_FEW_ENTRIES = 2**16

_SINGLE_ROW_ENTRIES = 4096  # one-row or one-column matrices up to this size share shapes, and compile once
_POWER_ITERATIONS = 10


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Side:
    """One side of a problem on the device, in CSR form with blocks in place of entries.

    At least a chunk's worth of empty blocks follows the last row's, so that any chunk can be sliced out.
    """

    row_starts: jax.Array  # [rows + 1], the index of each row's first block
    block_rows: jax.Array  # [blocks], each block's row; the number of rows for the empty blocks at the end
    columns: jax.Array  # [blocks, BLOCK_SIZE], each entry's column, or -1 for padding
    values: jax.Array  # [blocks, BLOCK_SIZE]
    weights: jax.Array  # [blocks, BLOCK_SIZE], the extra weights, without multipliers that the factors carry
    weight_sums: jax.Array  # [rows], the sum of each row's `weights`
    stated: Objective  # the options given to `problem`, transposed with the side; None for those left out
    default_regularization: jax.Array  # the λ for factors that are not fitted yet
    shape: tuple[int, int] = dataclasses.field(metadata={"static": True})
    transposed: bool = dataclasses.field(metadata={"static": True})  # whether its rows are the columns
    chunk_blocks: int = dataclasses.field(metadata={"static": True})  # how many blocks a chunk has
    has_long_rows: bool = dataclasses.field(metadata={"static": True})  # whether any row exceeds a chunk
    has_negative_weights: bool = dataclasses.field(metadata={"static": True})


@dataclasses.dataclass
class HostSide:
    """One side of a problem as a list of entries in NumPy, from which `on_device` makes a `Side`."""

    rows: np.ndarray  # each entry's row
    columns: np.ndarray  # each entry's column, ascending within a row
    values: np.ndarray
    weights: np.ndarray  # the extra weights, without the row or column weights that the factors carry
    shape: tuple[int, int]
    stated: Objective  # the options given to `problem`, transposed with the side; None for those left out
    transposed: bool  # whether its rows are the matrix's columns
    has_negative_weights: bool
    default_regularization: float  # the λ for factors that are not fitted yet
    chunk_blocks: int  # how many blocks a chunk may have
    dtype: DTypeLike  # of the values and weights on the device
    cached_layout: Side | None = None  # the result of `on_device`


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


def sides_of(problem: Problem) -> tuple[Side | HostSide, Side | HostSide]:
    """Returns the problem by rows and by columns, whether or not they are laid out yet."""
    if not isinstance(problem, Problem):
        raise TypeError(
            f"problem must be a wals.Problem; got {type(problem).__name__}. "
            "Make one with wals.problem(matrix)."
        )
    return problem._by_row, problem._by_col


def device_sides_of(problem: Problem) -> tuple[Side, Side]:
    """Returns the problem by rows and by columns, laid out on the device."""
    by_row, by_col = sides_of(problem)
    return on_device(by_row), on_device(by_col)


def _flatten_with_keys(problem: Problem) -> tuple[list[tuple[GetAttrKey, Side]], None]:
    by_row, by_col = device_sides_of(problem)
    return [(GetAttrKey("_by_row"), by_row), (GetAttrKey("_by_col"), by_col)], None


jax.tree_util.register_pytree_with_keys(
    Problem,
    _flatten_with_keys,
    unflatten_func=lambda _, sides: Problem(*sides),
    flatten_func=lambda problem: (device_sides_of(problem), None),
)


def problem(
    matrix: SparseMatrix,
    *,
    unobserved_weight: float | None = None,
    row_weights: ArrayLike | None = None,
    col_weights: ArrayLike | None = None,
    entry_weights: SparseMatrix | None = None,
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
        unobserved_weight: the weight that every cell has, by default 0.05. With 0, only stored entries are
            fitted.
        row_weights: a scalar, by default 1, or one weight for each row.
        col_weights: a scalar, by default 1, or one weight for each column.
        entry_weights: a sparse matrix of weights for entries of `matrix`; those it leaves out get 0. They
            may be negative, as long as no cell's total is. Being data, they are not taken from the factors.
        regularization: λ. It removes every direction whose singular value is below λ, so for `n` entries the
            default is the least of 2, twice the largest `|W_ij M_ij|`, and `min(0.03 √n, 0.25)` times the
            largest singular value of `W ∘ M`. With a `frequency_exponent`, rows and columns get that on
            average. A λ too small for the dtype, 0 included, is raised to the level of rounding error.
        frequency_exponent: ν, by default 0. A row's or column's λ is multiplied by the sum of its weights to
            this power (Rendle et al., "Revisiting the performance of iALS on item recommendation
            benchmarks").
        chunk_size: entries worked on at once, which bounds memory: by default 4,096 on a CPU, else 262,144.
            The exact solver needs about `2 × chunk_size × rank` numbers. The devices of a mesh share each
            chunk and wait for each other several times in it, so a larger one suits them. Outside `jit`, each
            core of a CPU works on a chunk of its own.
    """
    chunk_blocks = _checked_chunk_blocks(chunk_size)
    entries = to_entries("matrix", matrix)
    rows, cols, values, (height, width) = entries
    given = Objective(unobserved_weight, regularization, frequency_exponent, row_weights, col_weights)
    stated = _checked_objective(given, entries.shape)
    objective = stated.with_defaults(DEFAULTS)

    weights = _extra_weights(entries, objective, entry_weights)
    has_negative_weights = entry_weights is not None and bool(weights.min(initial=0) < 0)
    # If the factors supply any of these options, the totals can be checked only beside the factors.
    if has_negative_weights and all(x is not None for x in (unobserved_weight, row_weights, col_weights)):
        least = weights.argmin()
        check_total_weight(stated.unobserved_weight, weights[least], f"({rows[least]}, {cols[least]})")
    if len(values) and not (objective.unobserved_weight or weights.any()):
        raise ValueError("Every weight is 0, so nothing would be fitted. Raise unobserved_weight above 0.")

    dtype = jax.dtypes.canonicalize_dtype(np.float64) if matrix.dtype == np.float64 else np.float32
    default_ridge = _default_regularization(entries, weights, objective) if regularization is None else 0.0
    of_both_sides = has_negative_weights, default_ridge, chunk_blocks, dtype
    by_row = HostSide(rows, cols, values, weights, (height, width), stated, False, *of_both_sides)
    by_col = HostSide(cols, rows, values, weights, (width, height), stated.transposed, True, *of_both_sides)
    if min(height, width) <= FEW_ROWS and len(values) <= _FEW_ENTRIES:
        return Problem(by_row, by_col)
    return Problem(on_device(by_row), on_device(by_col))


def check_total_weight(unobserved_weight: float, extra_weight: float, cell: str = "an entry") -> None:
    """Refuses a cell whose negative extra weight outweighs the unobserved weight."""
    if extra_weight < -unobserved_weight * (1 + WEIGHT_TOLERANCE):
        raise ValueError(
            f"entry_weights gives {cell} the total weight {unobserved_weight + extra_weight:.6g}: "
            f"unobserved_weight {unobserved_weight:.6g}, and {extra_weight:.6g} of its own. No total may be "
            "negative, so raise one of the two. For implicit's negative confidences c, store a zero in the "
            "matrix and pass abs(c) - 1."
        )


def default_chunk_blocks() -> int:
    """Returns the number of blocks in a chunk of the default size on this platform."""
    return (2**12 if default_platform() == "cpu" else 2**18) // BLOCK_SIZE


def _checked_chunk_blocks(chunk_size: int | None) -> int:
    if chunk_size is None:
        return default_chunk_blocks()
    remedy = "It bounds the working memory, and not the size of the matrix; leave it out."
    return -(-checked_integer("chunk_size", chunk_size, 1, MOST_CHUNK_SIZE, remedy) // BLOCK_SIZE)


def _checked_objective(given: Objective, shape: tuple[int, int]) -> Objective:
    """Returns the options as floats or NumPy vectors, with None for those that were left out."""
    lengths = (None, None, None, *shape)  # only the rows' and the columns' weights may be vectors
    options = zip(Objective._fields, given, lengths, strict=True)
    return Objective(*[None if x is None else checked_non_negative(name, x, n) for name, x, n in options])


def _extra_weights(entries: Entries, objective: Objective, entry_weights: SparseMatrix | None) -> np.ndarray:
    """Returns the extra weight of each of `entries`, in their order."""
    by_row, by_col = objective.row_weights, objective.col_weights
    weights = np.empty(len(entries.values))
    weights[:] = (by_row if isinstance(by_row, float) else by_row[entries.rows]) * (
        by_col if isinstance(by_col, float) else by_col[entries.cols]
    )
    if entry_weights is None:
        return weights
    given = to_entries("entry_weights", entry_weights)
    if given.shape != entries.shape:
        raise ValueError(f"entry_weights has shape {given.shape}; give it the matrix's, {entries.shape}.")
    is_stored, positions = entries.find(given.cells())
    if not is_stored.all():
        stray = np.argmin(is_stored)
        raise ValueError(
            f"entry_weights has an entry at ({given.rows[stray]}, {given.cols[stray]}), where the matrix "
            "has none. Remove it, or store a zero in the matrix to weigh that cell."
        )
    by_entry = np.zeros(len(weights))
    by_entry[positions] = given.values
    weights *= by_entry
    return weights


def _default_regularization(entries: Entries, extra_weights: np.ndarray, objective: Objective) -> float:
    """Returns a λ that suits the matrix, by the formula in the docstring of `problem`.

    λ removes every direction of the weighted matrix whose singular value is below λ, and shrinks the others
    by as much. So on a matrix that is small, or whose values or weights are, λ must be small too.
    """
    weighted_values = (objective.unobserved_weight + extra_weights) * entries.values
    ridge = DEFAULTS.regularization
    if largest_value := float(abs(weighted_values).max(initial=0)):
        # A toy matrix is there to be reproduced. A larger one must generalise, which takes a larger λ.
        share = min(0.25, 0.03 * len(weighted_values) ** 0.5)
        ridge *= min(1, largest_value)
        ridge = min(ridge, share * _largest_singular_value(entries, weighted_values, enough=ridge / share))
    if objective.frequency_exponent and len(extra_weights):  # λ is then the geometric mean of the two sides'
        for ids, cells_each in (entries.rows, entries.shape[1]), (entries.cols, entries.shape[0]):
            extra_totals = np.bincount(np.unique(ids, return_inverse=True)[1], extra_weights)
            totals = np.maximum(objective.unobserved_weight * cells_each + extra_totals, 0)
            ridge /= np.mean(totals**objective.frequency_exponent) ** 0.5 or 1
    return ridge


def _largest_singular_value(entries: Entries, values: np.ndarray, enough: float) -> float:
    """Returns a lower bound on the largest singular value of the matrix with `values` at `entries`.

    It uses power iteration, and stops early once the bound reaches `enough`.
    """
    if 1 in entries.shape:
        return float(np.sqrt(values @ values))
    rows, cols = entries.rows, entries.cols
    if max(entries.shape) > len(values):  # without the empty rows and columns, time follows the entries
        rows, cols = (np.unique(ids, return_inverse=True)[1] for ids in (rows, cols))
    squared_norms = np.bincount(cols, values * values)
    vector = np.arange(len(squared_norms)) == squared_norms.argmax()  # picks the longest column
    estimate = np.sqrt(squared_norms.max())
    for _ in range(_POWER_ITERATIONS):
        if not 0 < estimate < enough:
            break
        product: np.ndarray = np.bincount(rows, values * vector[cols])
        estimate = np.linalg.norm(product)
        vector = product / estimate
        rows, cols = cols, rows  # the next product is with the transpose
    return float(estimate)


def on_device(side: Side | HostSide) -> Side:
    """Returns the side laid out in blocks on the device. A `HostSide` caches that result."""
    if not isinstance(side, HostSide):
        return side
    if side.cached_layout is not None:
        return side.cached_layout
    layout = jax.device_put(_lay_out(side))
    # A trace, a mesh or a change of `jax_enable_x64` shapes this copy, and may end before the next call.
    values = layout.values
    if not isinstance(values, jax.core.Tracer) and not values.committed and values.dtype == side.dtype:
        side.cached_layout = layout
    return layout


def _lay_out(side: HostSide) -> Side:
    """Returns the side in blocks, with NumPy arrays as its leaves."""
    height, size = side.shape[0], len(side.rows)
    if size > MOST_ENTRIES:
        raise ValueError(
            f"matrix has {size:,} entries, and the limit is {MOST_ENTRIES:,}. Sample or split it."
        )
    task = f"Laying out {size:,} entries in {height:,} {'columns' if side.transposed else 'rows'}"
    check_memory(task, 64 * height + 48 * size, f"{RENUMBER} Else sample or split the matrix.")

    # A value and its weight are sorted as one complex number: gathering them afterwards would miss the cache.
    pairs = np.empty(size, np.result_type(side.dtype, np.complex64))
    pairs.real, pairs.imag = side.values, side.weights
    csr = scipy.sparse.csr_array((pairs, (side.rows, side.columns)), side.shape)
    row_lengths = np.diff(csr.indptr)
    row_blocks = -(-row_lengths // BLOCK_SIZE)
    row_starts = np.concatenate([[0], np.cumsum(row_blocks)])
    capacity = _rounded_capacity(int(row_starts[-1]), side.shape)
    chunk_blocks = min(side.chunk_blocks, max(capacity, default_chunk_blocks()))  # more would be all padding
    num_blocks = capacity + chunk_blocks
    run_lengths = np.stack([row_lengths, row_blocks * BLOCK_SIZE - row_lengths], axis=1).ravel()
    is_entry = np.repeat(np.tile([True, False], height), run_lengths)  # each row's entries, then its padding

    def in_blocks(entries: np.ndarray, padding: int, dtype: DTypeLike) -> np.ndarray:
        array = np.full(num_blocks * BLOCK_SIZE, padding, dtype)
        array[: len(is_entry)][is_entry] = entries
        return array.reshape(num_blocks, BLOCK_SIZE)

    block_rows = np.repeat(np.arange(height + 1, dtype=np.int32), np.diff(row_starts, append=num_blocks))
    weights = in_blocks(csr.data.imag, 0, side.dtype)
    arrays: dict[str, Any] = {  # NumPy's, in the place of JAX's
        "row_starts": row_starts.astype(np.int32),
        "block_rows": block_rows,
        "columns": in_blocks(csr.indices, -1, np.int32),
        "values": in_blocks(csr.data.real, 0, side.dtype),
        "weights": weights,
        "weight_sums": np.bincount(block_rows, np.einsum("bw->b", weights))[:height].astype(side.dtype),
        "default_regularization": np.asarray(side.default_regularization, side.dtype),
    }
    return Side(
        **arrays,
        stated=jax.tree.map(lambda option: np.asarray(option, side.dtype), side.stated),
        shape=side.shape,
        transposed=side.transposed,
        chunk_blocks=chunk_blocks,
        has_long_rows=bool(row_blocks.max() > chunk_blocks),
        has_negative_weights=side.has_negative_weights,
    )


def _rounded_capacity(num_blocks: int, shape: tuple[int, int]) -> int:
    """Rounds up to one of a few sizes, so that matrices with about as many entries share compiled code."""
    if 1 in shape:  # one user's or item's history, and those come in every length
        least = _SINGLE_ROW_ENTRIES // BLOCK_SIZE if shape[0] == 1 else _SINGLE_ROW_ENTRIES
        least = min(least, max(shape))
        return least if num_blocks <= least else 2 ** (num_blocks - 1).bit_length()
    step = max(128, 2 ** (num_blocks.bit_length() - 4))
    return (num_blocks // step + 1) * step
