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
from ._objective import DEFAULTS, Objective, Record, read_on_host
from ._terms import check_least_gain


class _Solver:
    """What all projections onto one table share: above all its Gramian, which takes as long as 100 rows."""

    def __init__(self, table: np.ndarray) -> None:
        self.syrk, self.gemv, self.asum = get_blas_funcs(("syrk", "gemv", "asum"), dtype=table.dtype)
        self.gemm = get_blas_funcs("gemm", dtype=table.dtype)
        self.posv = get_lapack_funcs("posv", dtype=table.dtype)
        self.epsilon = float(np.finfo(table.dtype).eps)
        self.gram = self.syrk(1, table.T, lower=True)
        self.gram_trace = float(self.gram.trace())

    def solve(self, table: np.ndarray, side: HostSide, objective: Objective, *entries: Any) -> Any:
        """One row's factor, from the columns, values and weights of its entries."""
        columns, values, weights = entries
        if not len(columns):
            return 0
        vectors, unobserved, rank = table.take(columns, axis=0).T, objective.unobserved_weight, len(self.gram)
        target = self.gemv(1, vectors, (unobserved + weights) * values)
        if side.has_negative_weights:
            system = self.gemm(1, vectors * weights, vectors, unobserved, self.gram, trans_b=True)
        else:  # half the work
            vectors *= np.sqrt(weights).astype(table.dtype)
            system = self.syrk(1, vectors, unobserved, self.gram, lower=True)
        flat = system.ravel("F")
        trace = max(self.asum(flat, rank, 0, rank + 1), unobserved * self.gram_trace)
        ridge = objective.regularization
        if objective.frequency_exponent:
            ridge = ridge * max(unobserved * side.shape[1] + weights.sum(), 0) ** objective.frequency_exponent
        flat[:: rank + 1] += max(ridge, 2 * self.epsilon * trace if trace else 1)
        _, solution, failed = self.posv(system, target, lower=True, overwrite_a=True)
        return np.nan if failed else solution


# By the table's id. A JAX array never changes, and an entry goes when its table does.
_solvers: dict[int, _Solver] = {}


def solve_on_host(cols: jax.Array, side: HostSide, record: Record | None) -> jax.Array:
    """The exact factors of all rows. NumPy must be able to read `cols` in place."""
    table, height = np.asarray(cols), side.shape[0]
    if (solver := _solvers.get(id(cols))) is None:
        solver = _solvers[id(cols)] = _Solver(table)
        weakref.finalize(cols, _solvers.pop, id(cols), None)
    objective, weights = _objective_and_weights(side, record)
    solved = np.empty((height, table.shape[1]), table.dtype)
    for row in range(height):
        own = slice(None) if height == 1 else side.rows == row
        solved[row] = solver.solve(table, side, objective, side.columns[own], side.values[own], weights[own])
    with jax.transfer_guard_host_to_device("allow"):  # it stays in the host's memory
        return _beside(cols, solved)


def _objective_and_weights(side: HostSide, record: Record | None) -> tuple[Objective, np.ndarray]:
    """What the side states, and for the rest what the factors carry."""
    carried = read_on_host(record, (side.columns, None) if side.transposed else (None, side.columns))
    carried = carried or DEFAULTS._replace(regularization=side.default_regularization)
    carried, weights = carried.transposed if side.transposed else carried, side.weights
    for stated, scale in zip(side.stated[3:], carried[3:], strict=True):
        weights = weights * scale if stated is None else weights
    objective = side.stated.over(carried)
    if side.has_negative_weights:
        check_least_gain(objective.unobserved_weight, weights.min())
    return objective, weights


@functools.partial(jax.jit, keep_unused=True)
def _beside(table: jax.Array, array: jax.Array) -> jax.Array:
    """The array, placed as any result computed from the table. It is quicker than `jax.device_put`."""
    return array
