"""Solves exactly for the factors of rows or columns that the model has not seen, and leaves the model as is.

A new row's factor `u` solves `(w₀ VᵀV + λ I + Σ w v vᵀ) u = Σ (w₀ + w) m v`. Here `V` has the columns'
factors, `w₀` is the unobserved weight, and the sums run over the row's entries of value `m`, extra weight `w`
and column factor `v`. New columns are the rows of the problem's transposed side.

Many rows go to the compiled solver. A few go to LAPACK on the host, which takes less time than laying them
out for XLA. For one row most of that time goes into the number of calls, so BLAS also does what a NumPy
expression would say more briefly.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from scipy.linalg import get_blas_funcs, get_lapack_funcs

from .. import _placement as placement
from .._checks import with_default_promotion
from ._factors import Factors, checked_tables, numpy_can_read, once_per_table, placed_like
from ._format import DEFAULTS, Objective, Record, read_record_on_host, record_of
from ._problem import FEW_ROWS, HostSide, Problem, Side, check_total_weight, on_device, sides_of
from ._solvers import check_weights, coefficients_of, solve_rows


@with_default_promotion
def project_rows(factors: Factors, problem: Problem) -> jax.Array:
    """Returns the exact factors, `[new rows, rank]`, of rows that the model has not seen.

    A row with no entries gets zeros. On a CPU and outside `jit`, up to 64 rows with 65,536 entries are solved
    with no compiled solver, and the Gramian of `factors.cols` is computed once for that array. This needs a
    float32 or float64 JAX array on one device. A NumPy array may change, so pass restored factors through
    `jax.device_put` once.

    Args:
        factors: the model, of which `cols` and the objective are read.
        problem: the new rows, over the model's columns, with any `entry_weights` or `row_weights` of their
            own. Without the latter they get the mean of the model's.
    """
    by_row, _ = sides_of(problem)
    _, cols = checked_tables(factors, (None, problem.shape[1]))
    return _project(factors, cols, by_row)


@with_default_promotion
def project_cols(factors: Factors, problem: Problem) -> jax.Array:
    """Returns the exact factors of new columns, given a problem of the model's rows × the new columns.

    It is `project_rows` for the transposed matrix.
    """
    _, by_col = sides_of(problem)
    rows, _ = checked_tables(factors, (problem.shape[0], None))
    return _project(factors, rows, by_col)


def _project(factors: Factors, table: jax.Array, side: Side | HostSide) -> jax.Array:
    """Returns the factors of the side's rows, given the model's `table` for the side's columns."""
    record = record_of(factors.version)
    is_traced = record is not None and any(isinstance(x, jax.core.Tracer) for x in record.values())
    if isinstance(side, HostSide) and side.shape[0] <= FEW_ROWS and numpy_can_read(table) and not is_traced:
        given = factors.rows if side.transposed else factors.cols  # `table` may be a new view of this array
        gramian = _host_gramian(given if isinstance(given, jax.Array) else table)
        solutions = _project_on_host(np.asarray(table), gramian, record, side)
        return placed_like(table, solutions)
    side = on_device(side)
    check_weights(side, record, new_rows=True)
    return _project_on_device(table, record, side)


@jax.jit
def _project_on_device(table: jax.Array, record: Record | None, side: Side) -> jax.Array:
    def project(table: jax.Array, record: Record | None, side: Side) -> jax.Array:
        zeros = jnp.zeros((side.shape[0], table.shape[1]), table.dtype)
        coefficients = coefficients_of(side, record, new_rows=True)
        return solve_rows(zeros, table, side, coefficients, ids=None, cg_steps=None, nudge=False)

    return placement.auto_sharded(project, table, record, side)


class _Routines(NamedTuple):
    """The routines of BLAS and LAPACK for one dtype, under their usual names, and its rounding error."""

    syrk: Callable[..., np.ndarray]
    gemm: Callable[..., np.ndarray]
    gemv: Callable[..., np.ndarray]
    asum: Callable[..., float]
    posv: Callable[..., tuple[np.ndarray, np.ndarray, int]]
    epsilon: float


@functools.cache
def _routines(dtype: np.dtype) -> _Routines:
    blas = get_blas_funcs(("syrk", "gemm", "gemv", "asum"), dtype=dtype)
    return _Routines._make([*blas, get_lapack_funcs("posv", dtype=dtype), float(np.finfo(dtype).eps)])


@once_per_table
def _host_gramian(table: jax.Array) -> np.ndarray:
    """Returns the lower triangle of `tableᵀ table`, which takes as long as projecting 100 rows."""
    return scipy.linalg.get_blas_funcs("syrk", dtype=table.dtype)(1, np.asarray(table).T, lower=True)


def _project_on_host(
    table: np.ndarray, gramian: np.ndarray, record: Record | None, side: HostSide
) -> np.ndarray:
    """Returns the factors of the side's rows. Only the lower triangle of the table's `gramian` is read."""
    syrk, gemm, gemv, asum, posv, epsilon = _routines(table.dtype)
    objective, all_weights = _objective_and_extra_weights(side, record)
    unobserved = objective.unobserved_weight
    height, width = side.shape
    rank = len(gramian)
    # The arguments of `asum` are a count, an offset and a stride. These pick out the diagonal.
    gramian_trace = asum(gramian.ravel("F"), rank, 0, rank + 1)

    solutions = np.zeros((height, rank), table.dtype)
    for row in range(height):
        in_row = slice(None) if height == 1 else side.rows == row
        weights = all_weights[in_row]
        if not len(weights):
            continue
        vectors = table.take(side.columns[in_row], axis=0).T
        target = gemv(1, vectors, (unobserved + weights) * side.values[in_row])
        if side.has_negative_weights:
            system = gemm(1, vectors * weights, vectors, unobserved, gramian, trans_b=True)
        else:  # a symmetric product takes half the work
            vectors *= np.sqrt(weights).astype(table.dtype)
            system = syrk(1, vectors, unobserved, gramian, lower=True)
        ridge = objective.regularization
        if objective.frequency_exponent:
            ridge = ridge * max(unobserved * width + weights.sum(), 0) ** objective.frequency_exponent
        # λ has the compiled solver's floor, below which rounding can make a singular system indefinite.
        flat_system = system.ravel("F")  # a view
        trace = max(asum(flat_system, rank, 0, rank + 1), unobserved * gramian_trace)
        flat_system[:: rank + 1] += max(ridge, 2 * epsilon * trace if trace else 1)
        _, solution, failed = posv(system, target, lower=True, overwrite_a=True)
        solutions[row] = np.nan if failed else solution
    return solutions


def _objective_and_extra_weights(side: HostSide, record: Record | None) -> tuple[Objective, np.ndarray]:
    """Returns the objective and each entry's extra weight. The record supplies unstated options."""
    if side.transposed:
        recorded = read_record_on_host(record, row_ids=side.columns, col_ids=None)
        recorded = recorded and recorded.transposed
    else:
        recorded = read_record_on_host(record, row_ids=None, col_ids=side.columns)
    if recorded is None:  # the factors are not fitted yet
        recorded = DEFAULTS._replace(regularization=side.default_regularization)
    weights = side.weights
    if side.stated.row_weights is None:
        weights = weights * recorded.row_weights
    if side.stated.col_weights is None:
        weights = weights * recorded.col_weights
    objective = side.stated.with_defaults(recorded)
    if side.has_negative_weights:
        check_total_weight(objective.unobserved_weight, weights.min())
    return objective, weights
