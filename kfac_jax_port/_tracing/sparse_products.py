"""A product of a sparse matrix and a dense array, written as the lookup and the sum that it is.

JAX computes `A @ table` in this way too, but only when it lowers the product. Spelled out, it is a bag that
is summed by hand, which the rest of the tracer knows.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.sparse import BCOO, BCSR

SPARSE_PRODUCTS = ("bcoo_dot_general", "bcsr_dot_general")


def spelled_out(eqn: Any, *operands: jax.Array) -> list[jax.Array]:
    """Returns the result of one of the `SPARSE_PRODUCTS`, whose last operand is the dense one."""
    *buffers, dense = operands
    (result,), shape = (var.aval for var in eqn.outvars), eqn.params["lhs_spinfo"].shape
    (summed, dense_summed), (shared, dense_shared) = eqn.params["dimension_numbers"]
    values, coordinates = _entries(buffers, shape)

    indexed = (*dense_shared, *dense_summed)
    table = dense.transpose(*indexed, *_others(dense.ndim, indexed))
    ids = tuple(coordinates[axis] for axis in (*shared, *summed))
    rows = table.at[ids].get(mode="fill", fill_value=0) if ids else table[None]
    terms = rows.astype(result.dtype) * jnp.expand_dims(values, range(1, rows.ndim)).astype(result.dtype)

    bags = tuple(coordinates[axis] for axis in (*shared, *_others(len(shape), (*shared, *summed))))
    if not bags:
        return [terms.sum(0)]
    return [jnp.zeros(result.shape, result.dtype).at[bags].add(terms, mode="drop")]


def _others(rank: int, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _entries(buffers: Any, shape: Sequence[int]) -> tuple[jax.Array, Sequence[jax.Array]]:
    """Returns the stored values of a `BCOO` or a `BCSR` in any layout, and their coordinates by axis."""
    matrix = BCOO(buffers, shape=shape) if len(buffers) == 2 else BCSR(buffers, shape=shape).to_bcoo()
    matrix = matrix.update_layout(n_batch=0, n_dense=0)
    return matrix.data, jnp.unstack(matrix.indices, axis=1)
