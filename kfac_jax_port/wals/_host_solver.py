"""Solves a few rows' normal equations by LAPACK, in less time than it takes to send their tiles to XLA.

The equations, and the floor under λ, are those of `_solvers`. For one row most of the time goes into the
number of calls, so BLAS also does what a NumPy expression would say more briefly.
"""

import functools
import weakref
from typing import Any

import jax
import numpy as np
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from ._layout import HostSide


class _Solver:
    """What all projections onto one table share: above all its Gramian, which takes as long as 100 rows."""

    def __init__(self, table: np.ndarray) -> None:
        self.syrk, self.gemv, self.asum = get_blas_funcs(("syrk", "gemv", "asum"), dtype=table.dtype)
        self.posv = get_lapack_funcs("posv", dtype=table.dtype)
        self.epsilon = float(np.finfo(table.dtype).eps)
        self.gram = self.syrk(1, table.T, lower=True)

    def solve(self, table: np.ndarray, side: HostSide, columns: Any, values: Any, weights: Any) -> Any:
        """One row's factor, from its entries."""
        if not len(columns):
            return 0
        vectors, unobserved, rank = table.take(columns, axis=0).T, side.unobserved_weight, len(self.gram)
        target = self.gemv(1, vectors, (unobserved + weights) * values)
        vectors *= np.sqrt(weights).astype(table.dtype)
        system = self.syrk(1, vectors, unobserved, self.gram, lower=True)
        flat = system.ravel("F")
        trace = self.asum(flat, rank, 0, rank + 1)
        total_weight = unobserved * side.shape[1] + weights.sum() if side.frequency_exponent else 1
        flat[:: rank + 1] += max(side.ridge(total_weight), 2 * self.epsilon * trace if trace else 1)
        _, solution, failed = self.posv(system, target, lower=True, overwrite_a=True)
        return np.nan if failed else solution


# By the table's id. A JAX array never changes, and an entry goes when its table does.
_solvers: dict[int, _Solver] = {}


def solve_on_host(cols: jax.Array, side: HostSide) -> jax.Array:
    """The exact factors of all rows. NumPy must be able to read `cols` in place."""
    table, height = np.asarray(cols), side.shape[0]
    if (solver := _solvers.get(id(cols))) is None:
        solver = _solvers[id(cols)] = _Solver(table)
        weakref.finalize(cols, _solvers.pop, id(cols), None)
    solved = np.empty((height, table.shape[1]), table.dtype)
    for row in range(height):
        own = slice(None) if height == 1 else side.rows == row
        solved[row] = solver.solve(table, side, side.columns[own], side.values[own], side.weights[own])
    with jax.transfer_guard_host_to_device("allow"):  # it stays in the host's memory
        return _beside(cols, solved)


@functools.partial(jax.jit, keep_unused=True)
def _beside(table: jax.Array, array: jax.Array) -> jax.Array:
    """The array, placed as any result computed from the table. It is quicker than `jax.device_put`."""
    return array
