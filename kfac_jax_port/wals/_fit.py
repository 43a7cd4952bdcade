"""Fits WALS's factors: `fit` for the whole job, and its pure steps `update_rows`, `update_cols` and `loss`.

The matrix `M` is approximated by `u_i·v_j`, the product of a row's and a column's factor. A cell's weight
`W_ij` is `unobserved_weight`, plus an *extra weight* if the cell is stored. λ is the regularization, or
*ridge*.

A *sweep* solves for all rows and then for all columns. A `Side` is the problem laid out by rows, or
transposed. The private functions are written for the rows of a side, and get the transposed side to work on
the columns.

Factors remember the options of their objective in a `Record`, which each step rewrites. The field
`Factors.version` holds that record under the name of the checkpoint format.
"""

import functools
import itertools
import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .. import _placement as placement
from .._checks import with_default_promotion
from ._chunks import Blocks, Chunk, einsum, for_each_chunk
from ._factors import (
    Factors,
    check_tables_fit,
    checked_tables,
    init,
    is_finite,
    numpy_can_read,
    placed_like,
    with_blank_record,
)
from ._format import DEFAULTS, Objective, Record, Version, VersionLike, record_of, with_record, write_record
from ._inputs import (
    MOST_STEPS,
    CgSteps,
    Ids,
    SparseMatrix,
    check_memory,
    checked_cg_steps,
    checked_integer,
    checked_rank,
    minibatch_ids,
    shape_of_matrix,
)
from ._problem import BLOCK_SIZE, Problem, Side, device_sides_of, problem
from ._solvers import (
    BAND_CHUNKS,
    Equations,
    check_weights,
    chunk_starts,
    coefficients_of,
    equations_of,
    gramian_of,
    objective_of,
    solve_band,
    solve_rows,
)

_THREAD_ENTRIES = 2**16  # a thread saves no time on fewer entries than these


class Loss(NamedTuple):
    """The parts of the objective. `sqrt(error / weight)` is the weighted RMS error.

    `M` is the matrix, and `u_i` and `v_j` are the factors of row `i` and column `j`. The weight `W_ij` is
    `unobserved_weight`, plus `row_weights[i] * col_weights[j] * entry_weights[i, j]` where the cell is
    stored.

    Attributes:
        error: `Σ W_ij (M_ij − u_i·v_j)²`, over stored and unobserved cells.
        regularization: `Σ λ_i ‖u_i‖² + Σ λ_j ‖v_j‖²`.
        weight: `Σ W_ij`.
    """

    error: jax.Array
    regularization: jax.Array
    weight: jax.Array

    @property
    def total(self) -> jax.Array:
        """What the sweeps minimise: `error + regularization`."""
        return self.error + self.regularization


@with_default_promotion
def fit(
    matrix: SparseMatrix,
    rank: int,
    *,
    unobserved_weight: float | None = None,
    row_weights: ArrayLike | None = None,
    col_weights: ArrayLike | None = None,
    entry_weights: SparseMatrix | None = None,
    regularization: float | None = None,
    frequency_exponent: float | None = None,
    chunk_size: int | None = None,
    sweeps: int = 15,
    cg_steps: CgSteps = "auto",
    key: jax.Array | None = None,
    start: Factors | None = None,
    callback: Callable[[int, Factors, Loss], object] | None = None,
) -> Factors:
    """Factors a sparse matrix as `rows @ cols.T`, by weighted alternating least squares.

    The defaults suit implicit feedback, stored as ones. The options from `unobserved_weight` to `chunk_size`
    are those of `problem`. The result remembers all of them but `entry_weights` and `chunk_size`, which a
    later call must be given again. A row or column with no entries gets a zero factor.

    Args:
        matrix: any SciPy sparse matrix or a `BCOO`.
        rank: the length of each factor.
        sweeps: how often to solve for all rows and then for all columns.
        cg_steps: conjugate-gradient steps for each solve: a number, `"auto"` for as many as the data needs,
            or None for the exact solver. `"auto"` takes two, and goes on until a chunk of rows has made two
            thirds of an exact solve's progress, by the Gauss-Radau bound. Clicks take about 2 steps, and
            ratings or weights with a Zipf tail 3 to 11.
        key: for the random start; `jax.random.key(0)` by default.
        start: factors to start from instead. The result has their dtype and sharding, and takes from their
            objective any option that is not given.
        callback: called after each sweep with its number (from 1), the factors and their `Loss`.

    Examples:
        >>> import scipy.sparse
        >>> from kfac_jax_port import wals
        >>> clicks = scipy.sparse.csr_array([[1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1]])
        >>> factors = wals.fit(clicks, 2)
        >>> ids, scores = wals.recommend(factors, clicks, [0], k=1)
        >>> ids.tolist()
        [[2]]
    """
    rank = checked_rank(rank)
    cg_steps = checked_cg_steps(cg_steps)
    shape = shape_of_matrix("matrix", matrix)
    sweeps = checked_integer("sweeps", sweeps, 0, MOST_STEPS, "Some tens are usual.")
    solver_bytes = 24 * rank**2  # room for six float32 matrices of rank × rank
    check_memory(f"Solving at rank {rank:,}", solver_bytes, "Lower the rank.")
    objective = Objective(unobserved_weight, regularization, frequency_exponent, row_weights, col_weights)
    if start is None:
        check_tables_fit(shape, rank, np.float32, None)
    else:
        rows, cols = checked_tables(start, shape)
        if rows.shape[1] != rank:
            raise ValueError(f"start has rank {rows.shape[1]}, and rank is {rank}; make them equal.")
        objective = objective.with_defaults(_recorded_objective(start, shape))
    # A λ that is still None stays so, for `problem` to compute a default from the matrix.
    objective = objective.with_defaults(DEFAULTS._replace(regularization=None))
    data = problem(matrix, entry_weights=entry_weights, chunk_size=chunk_size, **objective._asdict())

    if start is None:
        by_row, _ = device_sides_of(data)
        factors = init(jax.random.key(0) if key is None else key, shape, rank, dtype=by_row.values.dtype)
    else:
        factors = with_blank_record(rows, cols)
    if callback is None or not sweeps:
        factors = _run_sweeps(factors, data, sweeps, cg_steps)
    else:
        for sweep in range(1, sweeps + 1):
            factors = _run_sweeps(factors, data, 1, cg_steps)
            callback(sweep, factors, loss(factors, data))
    if not is_finite(factors.cols):  # NaN anywhere spreads through the Gramian to every column
        raise FloatingPointError(
            f"The factors are not finite in {factors.cols.dtype}. Scale the values and weights down, "
            "raise regularization, or check start for NaN."
        )
    return factors


def _recorded_objective(factors: Factors, shape: tuple[int, int]) -> Objective:
    """Returns the factors' objective for a matrix of this shape, without the weights of any padding rows."""
    options = factors.objective
    for name, size in ("row_weights", shape[0]), ("col_weights", shape[1]):
        if isinstance(weights := options.get(name), np.ndarray):
            options[name] = weights[:size]
    return Objective(**options)


def _run_sweeps(factors: Factors, data: Problem, sweeps: int, cg_steps: CgSteps) -> Factors:
    """Runs the sweeps, and keeps the tables' shardings. On an automatic mesh the compiler may pick others."""

    def sharded_like(old: jax.Array, new: jax.Array) -> jax.Array:
        return jax.device_put(new, old.sharding) if len(old.devices()) > 1 else new

    if sweeps and _num_threads(factors.rows, factors.cols, None, device_sides_of(data)[0]) > 1:
        for _ in range(sweeps):
            factors = _sweep(factors, data, cg_steps)
        return factors
    swept = _jitted_sweeps(factors, data, sweeps, cg_steps)
    return swept._replace(
        rows=sharded_like(factors.rows, swept.rows), cols=sharded_like(factors.cols, swept.cols)
    )


@functools.partial(jax.jit, static_argnums=3)
def _jitted_sweeps(factors: Factors, data: Problem, sweeps: int, cg_steps: CgSteps) -> Factors:
    """Runs the sweeps as one loop on the device, so that all of them work in the same two buffers."""
    by_row, _ = device_sides_of(data)
    record = _updated_record(record_of(factors.version), by_row)  # so that even 0 sweeps set the objective
    factors = factors._replace(version=Version(record))
    return jax.lax.fori_loop(0, sweeps, lambda _, factors: _sweep(factors, data, cg_steps), factors)


def _sweep(factors: Factors, data: Problem, cg_steps: CgSteps) -> Factors:
    return update_cols(update_rows(factors, data, cg_steps=cg_steps), data, cg_steps=cg_steps)


@with_default_promotion
def update_rows(
    factors: Factors, problem: Problem, ids: Ids | None = None, *, cg_steps: CgSteps = "auto"
) -> Factors:
    """Solves for the rows' factors, with the columns' held fixed.

    Every call computes the columns' Gramian, so prefer large minibatches. Donate the factors to a jitted
    step to update them in place.

    Args:
        factors: the model so far.
        problem: from `problem`. The options that it states replace those that the factors carry.
        ids: the rows to solve for, by default all; -1 is padding. Other rows are left exactly as they are.
        cg_steps: conjugate-gradient steps from the current factors: a number, `"auto"` for as many as the
            data needs, or None for the exact solver.
    """
    by_row, _ = device_sides_of(problem)
    rows, cols = checked_tables(factors, problem.shape)
    rows, version = _half_sweep(rows, cols, factors.version, by_row, ids, cg_steps)
    return factors._replace(rows=rows, version=version)


@with_default_promotion
def update_cols(
    factors: Factors, problem: Problem, ids: Ids | None = None, *, cg_steps: CgSteps = "auto"
) -> Factors:
    """Solves for the columns' factors, with the rows' held fixed. `update_rows` explains the arguments."""
    _, by_col = device_sides_of(problem)
    rows, cols = checked_tables(factors, problem.shape)
    cols, version = _half_sweep(cols, rows, factors.version, by_col, ids, cg_steps)
    return factors._replace(cols=cols, version=version)


def _half_sweep(
    rows: jax.Array, cols: jax.Array, version: VersionLike, side: Side, ids: Ids | None, cg_steps: CgSteps
) -> tuple[jax.Array, VersionLike]:
    """Checks the arguments, and returns the side's solved rows and `version` with the new record."""
    record = record_of(version)
    check_weights(side, record)
    ids = minibatch_ids("ids", ids, side.shape[0])
    cg_steps = checked_cg_steps(cg_steps)
    if ids is None and (num_threads := _num_threads(rows, cols, record, side)) > 1:
        rows, record = _half_sweep_in_threads(rows, cols, record, side, cg_steps, num_threads)
    else:
        rows, record = _jitted_half_sweep(rows, cols, record, side, ids, cg_steps)
    return rows, with_record(version, record)


def _num_threads(rows: jax.Array, cols: jax.Array, record: Record | None, side: Side) -> int:
    """Returns how many threads should share a half sweep: 1 unless it is large, eager and on one CPU."""
    most = side.values.size // max(_THREAD_ENTRIES, 4 * BLOCK_SIZE * side.chunk_blocks)
    if most < 2 or not (numpy_can_read(rows) and numpy_can_read(cols)):
        return 1
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((record, side)))
    if is_traced or not placement.is_eager() or placement.Spread.of(record, side):
        return 1
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(most, cores or 1)


def _half_sweep_in_threads(
    rows: jax.Array, cols: jax.Array, record: Record | None, side: Side, cg_steps: CgSteps, num_threads: int
) -> tuple[jax.Array, Record | None]:
    """Does the work of `_jitted_half_sweep` for all rows, with the same chunks, on several cores.

    A chunk is too small for XLA to divide. But programs that are called from different threads run at once.
    Each call solves a *band*, which is a run of whole chunks.
    """
    equations, is_first, record = _jitted_preparation(cols, record, side, cg_steps)
    starts = np.flatnonzero(np.asarray(is_first))
    num_bands = num_threads * math.ceil(len(starts) / (num_threads * BAND_CHUNKS))  # as many for each thread
    bounds = [*starts[:: math.ceil(len(starts) / num_bands)], side.shape[0]]
    solved = np.zeros(rows.shape, rows.dtype)
    x64, (device,) = jax.enable_x64.value, equations.gramian.devices()

    @with_default_promotion
    def solve(span: tuple[int, int]) -> None:
        # A thread inherits none of its caller's settings.
        with jax.enable_x64(x64), jax.default_device(device), jax.transfer_guard_host_to_device("allow"):
            band = _jitted_band(rows, cols, side, equations, np.array(span, np.int32), cg_steps)
        solved[slice(*span)] = np.asarray(band)[: span[1] - span[0]]

    with ThreadPoolExecutor(num_threads) as threads:
        list(threads.map(solve, itertools.pairwise(bounds)))
    return placed_like(rows, solved), record


@functools.partial(jax.jit, static_argnums=3)
def _jitted_preparation(
    cols: jax.Array, record: Record | None, side: Side, cg_steps: CgSteps
) -> tuple[Equations, jax.Array, Record | None]:
    """Returns what all bands need, whether each row starts a chunk, and the new record."""
    equations = equations_of(cols, side, coefficients_of(side, record), cg_steps)
    return equations, chunk_starts(cols, side, cg_steps), _updated_record(record, side)


_jitted_band = jax.jit(solve_band, static_argnums=5)


@functools.partial(jax.jit, static_argnums=5)
def _jitted_half_sweep(
    rows: jax.Array,
    cols: jax.Array,
    record: Record | None,
    side: Side,
    ids: jax.Array | None,
    cg_steps: CgSteps,
) -> tuple[jax.Array, Record | None]:
    def solve(
        rows: jax.Array, cols: jax.Array, record: Record | None, side: Side, ids: jax.Array | None
    ) -> jax.Array:
        # `nudge` gives a small factor to a row that would stay at zero because all its columns are zero.
        return solve_rows(rows, cols, side, coefficients_of(side, record), ids, cg_steps, nudge=True)

    rows = placement.auto_sharded(solve, rows, cols, record, side, ids, specs=placement.spec_of(rows))
    return rows, _updated_record(record, side)


def _updated_record(record: Record | None, side: Side) -> Record | None:
    """Returns `record`, with the options that the side's problem states in place of the recorded ones."""

    def write(record: Record, side: Side) -> Record:
        objective = objective_of(side, record)
        return write_record(record, objective.transposed if side.transposed else objective)

    if record is None:  # a step must keep the structure of the factors, for loops to carry them
        return None
    return placement.auto_sharded(write, record, side, specs=jax.tree.map(placement.spec_of, record))


@with_default_promotion
def loss(
    factors: Factors, problem: Problem, *, row_ids: Ids | None = None, col_ids: Ids | None = None
) -> Loss:
    """Returns the objective over all cells, or over those of some rows or of some columns (-1 is padding).

    A minibatch takes its share, by count, of the other table's regularization. So the losses of minibatches
    that cover the matrix once add up to the whole.
    """
    if row_ids is not None and col_ids is not None:
        raise ValueError("Got both row_ids and col_ids; a minibatch is of rows or of columns, so pass one.")
    by_row, by_col = device_sides_of(problem)
    rows, cols = checked_tables(factors, problem.shape)
    record = record_of(factors.version)
    check_weights(by_row, record)
    if col_ids is None:
        return _jitted_loss(
            rows, cols, record, by_row, by_col, minibatch_ids("row_ids", row_ids, by_row.shape[0])
        )
    return _jitted_loss(
        cols, rows, record, by_col, by_row, minibatch_ids("col_ids", col_ids, by_col.shape[0])
    )


@jax.jit
def _jitted_loss(*arguments: jax.Array | Record | Side | None) -> Loss:
    return placement.auto_sharded(_loss_of_rows, *arguments)


def _loss_of_rows(
    rows: jax.Array,
    cols: jax.Array,
    record: Record | None,
    side: Side,
    other_side: Side,
    ids: jax.Array | None,
) -> Loss:
    """Returns the loss of the side's rows `ids`, or of all of its rows."""
    height, width = side.shape
    coefficients = coefficients_of(side, record)
    gramian = gramian_of(cols, width)
    unobserved = coefficients.unobserved_weight.astype(gramian.dtype)

    def add_chunk(state: tuple[jax.Array, jax.Array], chunk: Chunk) -> tuple[jax.Array, jax.Array]:
        batch = chunk.read_rows(rows, chunk.is_used).astype(gramian.dtype)
        _, chunk_sums = chunk.on_each_device(_chunk_sums, batch, gramian, unobserved, coefficients.ridge)
        # Kahan's summation: a plain sum over thousands of chunks would hide the last sweeps' progress.
        sums, rounding_error = state
        terms = chunk_sums + rounding_error
        return sums + terms, terms - ((sums + terms) - sums)

    zeros = jnp.zeros(4, gramian.dtype)
    sums, _ = for_each_chunk(add_chunk, (zeros, zeros), side, cols, ids, scales=coefficients.scales)
    error, row_penalty, extra_weight, num_rows = sums
    col_ridge = coefficients_of(other_side, record).ridge.astype(gramian.dtype)
    col_ridge = jnp.pad(col_ridge, (0, len(cols) - width))
    col_penalty = (col_ridge[:, None] * cols.astype(gramian.dtype) ** 2).sum()
    return Loss(
        error=jnp.maximum(error, 0),
        regularization=row_penalty + num_rows / height * col_penalty,
        weight=extra_weight + unobserved * num_rows * width,
    )


def _chunk_sums(
    chunk: Chunk, rows: jax.Array, gramian: jax.Array, unobserved: jax.Array, ridge: jax.Array
) -> tuple[None, jax.Array]:
    """Returns None and four sums over a chunk's rows: error, penalty, extra weight and number of rows.

    `Chunk.on_each_device` expects a result for each row and then sums. Here there is no result by row.
    """

    def add_entries(sums: jax.Array, blocks: Blocks) -> jax.Array:
        predicted = blocks.predict(rows)
        # The Gramian's term below counts a stored cell as an unobserved zero; take that back.
        errors = (unobserved + blocks.weights) * (blocks.values - predicted) ** 2 - unobserved * predicted**2
        return sums + jnp.stack([errors.sum(), blocks.weights.sum()])

    error, extra_weight = chunk.fold(add_entries, jnp.zeros(2, gramian.dtype))
    error += unobserved * (einsum("nr,rs->ns", rows, gramian) * rows).sum()
    penalty = (ridge[chunk.ids][:, None] * rows**2).sum()
    return None, jnp.stack([error, penalty, extra_weight, chunk.is_used.sum()], dtype=gramian.dtype)
