"""The whole job in one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from .._checks import with_default_promotion
from ._entries import checked_shape
from ._factors import Factors, check_tables_fit, init, is_finite, tables, unfitted
from ._format import Version
from ._limits import MOST_STEPS, at_most, check_memory, checked_rank
from ._loss import Loss, loss
from ._objective import DEFAULTS, Objective
from ._problem import Problem, problem, sides
from ._solvers import Steps
from ._steps import checked_steps, recorded, update_cols, update_rows


@with_default_promotion
def fit(
    matrix: Any,
    rank: int,
    *,
    unobserved_weight: float | None = None,
    row_weights: ArrayLike | None = None,
    col_weights: ArrayLike | None = None,
    entry_weights: Any = None,
    regularization: float | None = None,
    frequency_exponent: float | None = None,
    chunk_size: int | None = None,
    sweeps: int = 15,
    cg_steps: Steps = "auto",
    key: jax.Array | None = None,
    start: Factors | None = None,
    callback: Callable[[int, Factors, Loss], object] | None = None,
) -> Factors:
    """Factors a sparse matrix as `rows @ cols.T`, by weighted alternating least squares.

    The defaults suit implicit feedback, stored as ones. The options from `unobserved_weight` to `chunk_size`
    are those of `problem`, and the result carries them. A row or column with no entries gets a zero factor.

    Args:
        matrix: any SciPy sparse matrix or a `BCOO`.
        rank: the length of each factor.
        sweeps: how often to solve for all rows and then for all columns.
        cg_steps: conjugate-gradient steps for each solve: a number, `"auto"` for as many as the data needs,
            or None for the exact solver. `"auto"` takes two, and goes on until a chunk of rows has made two
            thirds of an exact solve's progress, by the Gauss-Radau bound. Clicks take about 2 steps, and
            ratings or weights with a Zipf tail 3 to 11.
        key: for the random start; `jax.random.key(0)` by default.
        start: factors to start from instead. The result has their dtype and sharding, and their
            objective but for the options that are given.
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
    rank, cg_steps, shape = checked_rank(rank), checked_steps(cg_steps), checked_shape("matrix", matrix)
    sweeps = at_most("sweeps", sweeps, 0, MOST_STEPS, "Some tens are usual.")
    check_memory(f"Solving at rank {rank:,}", 24 * rank**2, "Lower the rank.")
    objective = Objective(unobserved_weight, regularization, frequency_exponent, row_weights, col_weights)
    if start is None:
        check_tables_fit(shape, rank, np.float32, None)
    else:
        rows, cols = tables(start, shape)
        if rows.shape[1] != rank:
            raise ValueError(f"start has rank {rows.shape[1]}, and rank is {rank}; make them equal.")
        objective = objective.over(_carried(start, shape))
    options = objective.over(DEFAULTS._replace(regularization=None))._asdict()
    data = problem(matrix, entry_weights=entry_weights, chunk_size=chunk_size, **options)
    if start is None:
        factors = init(
            jax.random.key(0) if key is None else key, shape, rank, dtype=sides(data)[0].values.dtype
        )
    else:
        factors = unfitted(rows, cols)
    if callback is None or not sweeps:
        factors = _sweeps(factors, data, sweeps, cg_steps)
    else:
        for sweep in range(1, sweeps + 1):
            factors = _sweeps(factors, data, 1, cg_steps)
            callback(sweep, factors, loss(factors, data))
    # NaN anywhere spreads through the Gramian to every column.
    if not is_finite(factors.cols):
        raise FloatingPointError(
            f"The factors are not finite in {factors.cols.dtype}. Scale the values and weights down, "
            "raise regularization, or check start for NaN."
        )
    return factors


def _carried(start: Factors, shape: tuple[int, int]) -> Objective:
    """Without the weights of the rows that fill up a sharded table."""
    objective = Objective(**start.objective)
    weights = (x[:size] if np.ndim(x) else x for x, size in zip(objective[3:], shape, strict=True))
    return Objective(*objective[:3], *weights)


def _sweeps(factors: Factors, data: Problem, sweeps: int, cg_steps: Steps) -> Factors:
    """Runs the sweeps, and keeps the tables' shardings. On an automatic mesh the compiler may pick others."""
    swept = _jitted_sweeps(factors, data, sweeps, cg_steps)
    rows, cols = (
        jax.device_put(new, old.sharding) if len(old.devices()) > 1 else new
        for new, old in zip(swept[:2], factors[:2], strict=True)
    )
    return swept._replace(rows=rows, cols=cols)


@functools.partial(jax.jit, static_argnums=3)
def _jitted_sweeps(factors: Factors, data: Problem, sweeps: int, cg_steps: Steps) -> Factors:
    """One loop on the device, so that all sweeps work in the same two buffers."""

    def sweep(_: int, factors: Factors) -> Factors:
        return update_cols(update_rows(factors, data, cg_steps=cg_steps), data, cg_steps=cg_steps)

    factors = factors._replace(version=Version(recorded(factors.version.record, sides(data)[0])))
    return jax.lax.fori_loop(0, sweeps, sweep, factors)
