"""Checks what users pass to weighted alternating least squares, and converts it to one form.

It covers numbers and their limits, ids and filters of columns, and sparse matrices of any format. Callers
check the limits before they allocate anything. Each function's `name` is the argument's name, for error
messages.
"""

import math
import numbers
import os
import sys
from collections.abc import Set
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

SparseMatrix = Any  # a SciPy sparse matrix or array of any format, or a `BCOO`; they share no base class
Ids = Any  # an integer, or a sequence or array of them; a filter may also be a set or a boolean mask
Array = np.ndarray | jax.Array  # NumPy's where the values are known, and JAX's where they are traced
CgSteps = int | Literal["auto"] | None  # steps of conjugate gradients, or None for the exact solver

MOST_ROWS = MOST_ENTRIES = 2**30  # ids and offsets have 32 bits; the first limit holds for columns too
MOST_RANK = 2**14
MOST_CHUNK_SIZE = 2**24
MOST_STEPS = 2**30
RENUMBER = "If the ids are raw, number them from 0 with np.unique(ids, return_inverse=True)."

_FEW_ENTRIES = 4096  # up to this many entries, sorting them takes less time than making a SciPy matrix


# Numbers and sizes.


def checked_integer(name: str, value: Any, least: int, most: float = math.inf, remedy: str = "") -> int:
    """Returns `value` as a Python integer from `least` to `most`. `remedy` is advice for one too large."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    if int(value) > most:
        raise ValueError(f"{name} is {int(value):,}, and the limit is {most:,}. {remedy}")
    return int(value)


def checked_rank(rank: int) -> int:
    remedy = "Each solve holds matrices of rank × rank; ranks of 32 to 512 are usual."
    return checked_integer("rank", rank, 1, MOST_RANK, remedy)


def checked_cg_steps(cg_steps: CgSteps) -> CgSteps:
    if cg_steps is None or (isinstance(cg_steps, str) and cg_steps == "auto"):
        return cg_steps
    name = 'cg_steps (if it is not "auto" or None)'
    return checked_integer(name, cg_steps, 1, MOST_STEPS, "None solves exactly.")


def checked_non_negative(name: str, value: Any, length: int | None = None) -> float | np.ndarray:
    """Returns `value` as a finite float that is not negative. Given a `length`, a vector of them will do."""
    if isinstance(value, (int, float)) and 0 <= value < math.inf:
        return float(value)
    array = np.array(value, np.float64)
    if array.shape not in ((), (length,)):
        wanted = "a scalar" if length is None else f"a scalar or a vector of length {length}"
        raise ValueError(f"{name} has shape {array.shape}; pass {wanted}.")
    is_bad = ~(np.isfinite(array) & (array >= 0))
    if is_bad.any():
        raise ValueError(f"{name} holds {array[is_bad][0]}; it must be finite and not negative.")
    return array if array.ndim else float(array)


def checked_shape(shape: tuple[int, int]) -> tuple[int, int]:
    """Returns a matrix's shape, given as an argument by itself, as two positive Python integers."""
    if len(shape) != 2:
        raise ValueError(f"shape must be the matrix's (rows, columns); got {shape}.")
    height, width = (checked_integer("each size in shape", size, 1) for size in shape)
    _check_shape_limit("shape", (height, width))
    return height, width


def _check_shape_limit(name: str, shape: tuple[int, int]) -> None:
    if max(shape) > MOST_ROWS:
        raise ValueError(
            f"{name} has {shape[0]:,} rows and {shape[1]:,} columns, and the limit is {MOST_ROWS:,} of "
            f"each. {RENUMBER}"
        )


def check_memory(task: str, num_bytes: int, remedy: str) -> None:
    """Refuses a task that could not fit in the host's memory even if no other process ran."""
    if num_bytes > 2**28 and num_bytes > (memory := _memory_limit()):  # a small task skips reading the limit
        raise ValueError(
            f"{task} would take {num_bytes / 1e9:,.1f} GB, and this process can get {memory / 1e9:,.1f} GB. "
            f"{remedy}"
        )


def _memory_limit() -> float:
    """Returns the bytes of the machine's memory, or fewer if a container or `ulimit -v` leaves fewer."""
    if sys.platform == "win32":
        return math.inf
    import resource

    page_size = resource.getpagesize()
    limits = [
        page_size * os.sysconf("SC_PHYS_PAGES"),
        _first_number_in("/sys/fs/cgroup/memory.max", math.inf),
    ]
    address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
    if address_space != resource.RLIM_INFINITY:
        limits.append(address_space - page_size * _first_number_in("/proc/self/statm", 0))
    return min(limits)


def _first_number_in(path: str, default: float) -> float:
    try:
        return int(Path(path).read_text().split()[0])
    except (OSError, ValueError):  # not Linux, or the file says "max"
        return default


# Ids. Each runs from 0 to `size - 1`, and -1 is padding. A traced id out of range counts as padding too.


def minibatch_ids(name: str, ids: Ids | None, size: int) -> jax.Array | None:
    """Returns a minibatch's ids as an int32 vector on the device, or None for None."""
    return None if ids is None else jnp.asarray(_checked_id_vector(name, _as_array(ids), size), jnp.int32)


def one_or_more_ids(ids: Ids, size: int, hint: str = "") -> tuple[Array, bool]:
    """Returns `ids` as an int32 vector, and whether it was a scalar. `hint` is advice on a bad type."""
    if isinstance(ids, int | np.integer) and not isinstance(ids, bool) and 0 <= ids < size:  # the quick way
        return np.array([ids], np.int32), True
    ids = _as_array(ids)
    if ids.ndim > 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise TypeError(
            f"ids must be a vector of integers, or one integer; got {ids.dtype} of shape {ids.shape}.{hint}"
        )
    if isinstance(ids, np.ndarray) and ids.ndim == 0 and not 0 <= ids < size:
        raise ValueError(f"ids is {ids}, which is no row's id; they run from 0 to {size - 1}.")
    return _checked_id_vector("ids", ids.reshape(-1), size).astype(np.int32), ids.ndim == 0


def candidate_mask(allowed: Ids | None, banned: Ids | None, size: int) -> Array | None:
    """Returns whether each column is allowed and not banned, or None if there is no filter.

    A mask has one shape for filters of any length, so they all share compiled code.
    """
    is_allowed = None if allowed is None else _column_mask("allowed", allowed, size)
    if banned is None:
        return is_allowed
    is_not_banned = ~_column_mask("banned", banned, size)
    return is_not_banned if is_allowed is None else is_allowed & is_not_banned


def _column_mask(name: str, columns: Ids, size: int) -> Array:
    """Returns a boolean vector of length `size`, given either that or the ids of its true entries."""
    columns = _as_array(list(columns) if isinstance(columns, Set) else columns)
    if columns.ndim > 1 or (columns.size and columns.dtype.kind not in "biu"):
        raise TypeError(
            f"{name} must be column ids or a boolean mask, the same for all rows; got {columns.dtype} of "
            f"shape {columns.shape}. To leave out different columns for each row, store them in seen."
        )
    if columns.dtype == bool:
        if columns.shape != (size,):
            raise ValueError(
                f"{name} is a mask of shape {columns.shape}; give it one value for each of {size} columns."
            )
        return columns
    ids = _checked_id_vector(name, columns.reshape(-1), size).astype(np.int32)
    if isinstance(ids, jax.core.Tracer):
        return jnp.zeros(size, bool).at[ids].set(True, mode="drop", wrap_negative_indices=False)
    return np.bincount(ids[ids >= 0], minlength=size) > 0


def _as_array(ids: Ids) -> Array:
    return ids if isinstance(ids, jax.core.Tracer) else np.asarray(ids)  # type: ignore[return-value]


def _checked_id_vector(name: str, ids: Array, size: int) -> Array:
    if ids.ndim != 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a vector of integers; got {ids.dtype} of shape {ids.shape}.")
    if isinstance(ids, np.ndarray):
        if (bad_ids := ids[(ids < -1) | (ids >= size)]).size:
            raise ValueError(f"{name} holds {bad_ids[0]}; ids run from 0 to {size - 1}, and -1 is padding.")
    elif ids.dtype.itemsize > 4:  # a plain cast would keep the low bits, which may name another row
        return jnp.where((ids >= 0) & (ids < size), ids.astype(jnp.int32), -1)
    return ids


# Sparse matrices.


class Entries(NamedTuple):
    """A sparse matrix on the host, with each stored cell once, in order of row and then of column.

    The arrays are copies, so the user may go on to change the matrix.
    """

    rows: np.ndarray  # each entry's row
    cols: np.ndarray  # each entry's column
    values: np.ndarray  # each entry's value, in float64
    shape: tuple[int, int]

    def cells(self) -> np.ndarray:
        """Returns each entry's index in the flattened matrix."""
        return self.cols if self.shape[0] == 1 else self.rows.astype(np.int64) * self.shape[1] + self.cols

    def find(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each of these flat indices is stored, and if so, the position of its entry."""
        stored_cells = self.cells()
        positions = np.searchsorted(stored_cells, cells)
        return np.concatenate([stored_cells, [-1]])[positions] == cells, positions


def shape_of_matrix(name: str, matrix: SparseMatrix) -> tuple[int, int]:
    """Returns the shape of a real sparse matrix, and refuses anything else."""
    if not (scipy.sparse.issparse(matrix) or isinstance(matrix, BCOO)):
        raise TypeError(
            f"{name} must be a SciPy sparse matrix or a BCOO; got {type(matrix).__name__}. "
            "scipy.sparse.csr_array(dense) stores the nonzero cells of a dense array."
        )
    shape = matrix.shape
    if len(shape) != 2 or 0 in shape:
        remedy = " One row of a sparse array is matrix[[i]]." if len(shape) == 1 else ""
        raise ValueError(f"{name} has shape {shape}; it needs two axes, neither of them empty.{remedy}")
    _check_shape_limit(name, shape)
    if matrix.dtype.kind == "c":
        raise TypeError(f"{name} has dtype {matrix.dtype}; its values must be real.")
    return int(shape[0]), int(shape[1])


def to_entries(name: str, matrix: SparseMatrix) -> Entries:
    """Checks a sparse matrix, and returns its entries.

    Repeated entries are added up, booleans by "or". Stored zeros stay, except in a format that stores dense
    blocks.
    """
    shape = shape_of_matrix(name, matrix)
    rows, cols, values = _coordinates_and_values(name, matrix)
    values = values.astype(np.float64)  # before adding, since narrow integers would overflow
    if np.count_nonzero(np.isfinite(values)) < len(values):  # for a single short row, quicker than `all`
        bad = np.argmin(np.isfinite(values))
        raise ValueError(
            f"{name} holds {values[bad]} at ({rows[bad]}, {cols[bad]}); values must not be "
            "NaN or infinite. Leave a missing entry out of the matrix."
        )
    entries = Entries(rows.copy(), cols.copy(), values, shape)
    cells = entries.cells()
    if np.count_nonzero(cells[1:] <= cells[:-1]):
        entries = _sort_and_add_repeats(entries, cells)
        cells = entries.cells()
        if matrix.dtype == bool:
            np.minimum(entries.values, 1, out=entries.values)
    if len(cells) and not 0 <= int(cells[0]) <= int(cells[-1]) < shape[0] * shape[1]:
        bad = cells.argmin() if cells[0] < 0 else cells.argmax()
        raise ValueError(
            f"{name} has an entry at ({entries.rows[bad]}, {entries.cols[bad]}), outside its shape {shape}. "
            "Remove that unknown id, or make room for it with wals.grow."
        )
    return entries


def entries_of_rows(name: str, matrix: SparseMatrix, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns `select_rows` for some rows of a sparse matrix. Of a CSR matrix it reads those rows alone."""
    if getattr(matrix, "format", None) == "csr":
        owners, places = _runs(matrix.indptr.take(ids), matrix.indptr.take(ids + 1))
        columns = matrix.indices.take(places)
        is_valid = np.isfinite(matrix.data.take(places)) & (columns >= 0) & (columns < matrix.shape[1])
        if np.count_nonzero(is_valid) == len(columns):  # else `to_entries` names the fault
            return owners, columns
    entries = to_entries(name, matrix)
    return select_rows(entries.rows, entries.cols, ids)


def select_rows(rows: np.ndarray, columns: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns an index into `ids` and a column for each entry of those rows. `rows` must ascend."""
    owners, places = _runs(rows.searchsorted(ids), rows.searchsorted(ids, "right"))
    return owners, columns.take(places)


def _runs(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lays the ranges from `starts` to `stops` end to end. Returns each number's range, and the numbers."""
    if len(starts) == 1:  # one request is worth the microseconds
        numbers = np.arange(starts[0], stops[0])
        return np.zeros(len(numbers), np.int32), numbers
    lengths = np.maximum(stops - starts, 0)
    remedy = "Ask for fewer rows at a time."
    size = checked_integer("The rows' number of entries", lengths.sum(), 0, MOST_ENTRIES, remedy)
    check_memory(f"Listing {size:,} entries", 48 * size, remedy)
    owners = np.arange(len(starts)).repeat(lengths)
    return owners, np.arange(size) + (stops - lengths.cumsum()).take(owners)


def _sort_and_add_repeats(entries: Entries, cells: np.ndarray) -> Entries:
    rows, cols, values, shape = entries
    if len(cells) > max(_FEW_ENTRIES, shape[0] // 16):  # SciPy takes memory for every row, even empty ones
        coo = scipy.sparse.csr_array((values, (rows, cols)), shape=shape).tocoo()
        return Entries(coo.row, coo.col, coo.data, shape)
    order = cells.argsort(kind="stable")
    cells = cells[order]
    starts = np.concatenate([[True], cells[1:] > cells[:-1]]).nonzero()[0]  # of each run of equal cells
    return Entries(rows[order[starts]], cols[order[starts]], np.add.reduceat(values[order], starts), shape)


def _coordinates_and_values(name: str, matrix: SparseMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the row, the column and the value of each entry, in any order and with any repeats."""
    storage = getattr(matrix, "format", None)
    if storage in ("csr", "csc") and len(matrix.indptr) == 2:
        # A single row or column, whose conversion by SciPy would take as long as solving for it.
        size = int(matrix.indptr[1])
        zeros, indices, values = np.zeros(size, np.int32), matrix.indices[:size], matrix.data[:size]
        return (zeros, indices, values) if storage == "csr" else (indices, zeros, values)
    if isinstance(matrix, BCOO):
        coo = _bcoo_to_scipy(name, matrix)
        has_dense_blocks = matrix.n_dense > 0
    else:
        coo = matrix.tocoo()
        has_dense_blocks = storage == "bsr" and matrix.blocksize != (1, 1)
    observed = coo.data != 0 if has_dense_blocks else slice(None)
    return coo.row[observed], coo.col[observed], coo.data[observed]


def _bcoo_to_scipy(name: str, matrix: BCOO) -> scipy.sparse.coo_array:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (matrix.data, matrix.indices)):
        raise TypeError(f"{name} is traced. Call wals.problem outside jit, and pass its result in.")
    if matrix.n_sparse != 2:
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    indices = np.asarray(matrix.indices, np.int64)
    values = np.asarray(matrix.data, np.float64)
    shape = np.array(matrix.shape)
    is_stored = ((indices < shape) & (indices >= -shape)).all(axis=1)  # a BCOO pads with indices out of range
    rows, cols = (indices[is_stored] % shape).T
    return scipy.sparse.coo_array((values[is_stored], (rows, cols)), shape=matrix.shape)
