"""A user's sparse matrix, of any format, as a checked list of entries on the host."""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO

from ._limits import check_lines

_FEW = 4096  # up to this many entries, sorting them takes less time than making a SciPy matrix


class Entries(NamedTuple):
    """Each stored cell once, in order of row and then of column. The arrays are copies."""

    rows: np.ndarray
    cols: np.ndarray
    values: np.ndarray  # float64
    shape: tuple[int, int]

    def cells(self) -> np.ndarray:
        """Each entry's place in the flattened matrix."""
        return self.cols if self.shape[0] == 1 else self.rows.astype(np.int64) * self.shape[1] + self.cols

    def find(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each of these cells is stored, and if so, as which entry."""
        stored = self.cells()
        positions = np.searchsorted(stored, cells)
        return np.concatenate([stored, [-1]])[positions] == cells, positions


def checked_shape(name: str, matrix: Any) -> tuple[int, int]:
    """The shape of a real sparse matrix. Anything else is refused."""
    if not (scipy.sparse.issparse(matrix) or isinstance(matrix, BCOO)):
        raise TypeError(
            f"{name} must be a SciPy sparse matrix or a BCOO; got {type(matrix).__name__}. "
            "scipy.sparse.csr_array(dense) stores the nonzero cells of a dense array."
        )
    shape = matrix.shape
    if len(shape) != 2 or 0 in shape:
        remedy = " One row of a sparse array is matrix[[i]]." if len(shape) == 1 else ""
        raise ValueError(f"{name} has shape {shape}; it needs two axes, neither of them empty.{remedy}")
    check_lines(name, shape)
    if matrix.dtype.kind == "c":
        raise TypeError(f"{name} has dtype {matrix.dtype}; its values must be real.")
    return int(shape[0]), int(shape[1])


def to_entries(name: str, matrix: Any) -> Entries:
    """Repeats are added up, booleans by "or". Stored zeros are kept, unless they only fill a block."""
    shape = checked_shape(name, matrix)
    rows, cols, values = _coordinates(name, matrix)
    values = values.astype(np.float64)  # before adding, since narrow integers would overflow
    if np.count_nonzero(np.isfinite(values)) < len(values):  # for a short history, quicker than `all`
        bad = np.argmin(np.isfinite(values))
        raise ValueError(
            f"{name} holds {values[bad]} at ({rows[bad]}, {cols[bad]}); values must not be "
            "NaN or infinite. Leave a missing entry out of the matrix."
        )
    entries = Entries(rows.copy(), cols.copy(), values, shape)
    cells = entries.cells()
    if np.count_nonzero(cells[1:] <= cells[:-1]):
        entries = _summed(entries, cells)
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


def _summed(entries: Entries, cells: np.ndarray) -> Entries:
    rows, cols, values, shape = entries
    if len(cells) > max(_FEW, shape[0] // 16):  # SciPy takes memory for each row
        coo = scipy.sparse.csr_array((values, (rows, cols)), shape=shape).tocoo()
        return Entries(coo.row, coo.col, coo.data, shape)
    order = cells.argsort(kind="stable")
    cells = cells[order]
    firsts = np.concatenate([[True], cells[1:] > cells[:-1]]).nonzero()[0]
    return Entries(rows[order[firsts]], cols[order[firsts]], np.add.reduceat(values[order], firsts), shape)


def _coordinates(name: str, matrix: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    form = getattr(matrix, "format", None)
    if form in ("csr", "csc") and len(matrix.indptr) == 2:
        # One history. Converting it by SciPy would take as long as solving for it.
        size = int(matrix.indptr[1])
        zeros, indices, values = np.zeros(size, np.int32), matrix.indices[:size], matrix.data[:size]
        return (zeros, indices, values) if form == "csr" else (indices, zeros, values)
    coo = _from_bcoo(name, matrix) if isinstance(matrix, BCOO) else matrix.tocoo()
    in_blocks = matrix.blocksize != (1, 1) if form == "bsr" else isinstance(matrix, BCOO) and matrix.n_dense
    kept = coo.data != 0 if in_blocks else slice(None)
    return coo.row[kept], coo.col[kept], coo.data[kept]


def _from_bcoo(name: str, matrix: BCOO) -> scipy.sparse.coo_array:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (matrix.data, matrix.indices)):
        raise TypeError(f"{name} is traced. Call wals.problem outside jit, and pass its result in.")
    if matrix.n_sparse != 2:
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    indices, shape = np.asarray(matrix.indices, np.int64), np.array(matrix.shape)
    stored = ((indices < shape) & (indices >= -shape)).all(axis=1)  # a BCOO pads with indices out of range
    values = np.asarray(matrix.data, np.float64)
    return scipy.sparse.coo_array((values[stored], tuple((indices[stored] % shape).T)), shape=matrix.shape)
