"""Checks and conversions of what users pass in."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.experimental.sparse import BCOO


def count(name: str, value: Any, least: int) -> int:
    """`value` as a Python integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}; got {value!r}.")
    return int(value)


def non_negative(name: str, value: Any, length: int | None = None) -> np.ndarray:
    """A finite number that is not negative or, given `length`, a vector of them (a scalar is repeated)."""
    array = np.asarray(value, np.float64)
    shape = () if length is None else (length,)
    if array.shape not in ((), shape):
        wanted = "a scalar" if length is None else f"a scalar or a vector of length {length}"
        raise ValueError(f"{name} has shape {array.shape}; pass {wanted}.")
    bad = ~(np.isfinite(array) & (array >= 0))
    if bad.any():
        raise ValueError(f"{name} holds {array[bad][0]}; it must be finite and not negative.")
    return np.broadcast_to(array, shape)


def to_csr(name: str, matrix: Any) -> scipy.sparse.csr_array:
    """A float64 copy with sorted columns, repeated entries added up and stored zeros kept."""
    if not (isinstance(matrix, BCOO) or scipy.sparse.issparse(matrix)):
        raise TypeError(
            f"{name} must be a SciPy sparse matrix or a BCOO; got {type(matrix).__name__}. "
            "scipy.sparse.csr_array(dense) stores the nonzero cells of a dense array."
        )
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} has shape {matrix.shape}; it needs two axes, neither of them empty.")
    if jnp.issubdtype(matrix.dtype, jnp.complexfloating):
        raise TypeError(f"{name} has dtype {matrix.dtype}; its values must be real.")
    coo = _from_bcoo(name, matrix) if isinstance(matrix, BCOO) else matrix.tocoo()
    values = coo.data.astype(np.float64)  # before adding, since narrow integers would overflow
    bad = np.flatnonzero(~np.isfinite(values))
    if bad.size:
        raise ValueError(
            f"{name} holds {values[bad[0]]} at ({coo.row[bad[0]]}, {coo.col[bad[0]]}); values must not be "
            "NaN or infinite. Leave a missing entry out of the matrix."
        )
    return scipy.sparse.csr_array((values, (coo.row, coo.col)), shape=coo.shape)


def _from_bcoo(name: str, matrix: BCOO) -> scipy.sparse.coo_array:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in (matrix.data, matrix.indices)):
        raise TypeError(f"{name} is traced. Call wals.problem outside jit, and pass its result in.")
    if matrix.n_sparse != 2:
        matrix = matrix.update_layout(n_batch=0, n_dense=0)
    indices, shape = np.asarray(matrix.indices, np.int64), np.array(matrix.shape)
    stored = ((indices < shape) & (indices >= -shape)).all(axis=1)  # a BCOO pads with indices out of range
    values = np.asarray(matrix.data, np.float64)
    return scipy.sparse.coo_array((values[stored], tuple((indices[stored] % shape).T)), shape=matrix.shape)


def batch_ids(name: str, ids: Any, size: int) -> jax.Array | None:
    """A minibatch's ids as int32, with -1 for padding. A traced id out of range counts as padding."""
    if ids is None:
        return None
    if not isinstance(ids, jax.core.Tracer):
        ids = np.asarray(ids)
    if ids.ndim != 1 or (ids.size and not jnp.issubdtype(ids.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a vector of integers; got {ids.dtype} of shape {ids.shape}.")
    if isinstance(ids, np.ndarray) and (bad := ids[(ids < -1) | (ids >= size)]).size:
        raise ValueError(f"{name} holds {bad[0]}; ids run from 0 to {size - 1}, and -1 is padding.")
    if isinstance(ids, jax.core.Tracer) and ids.dtype.itemsize > 4:  # a cast would keep the low bits
        ids = jnp.where((ids >= 0) & (ids < size), ids.astype(jnp.int32), -1)
    return jnp.asarray(ids, jnp.int32)
