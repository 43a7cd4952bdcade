"""The whole job in one call."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.typing import ArrayLike

from .._checks import with_default_promotion
from ._factors import Factors, init, is_finite, tables
from ._inputs import count
from ._loss import Loss, loss
from ._problem import Problem, problem, sides
from ._steps import checked_steps, update_cols, update_rows


@with_default_promotion
def fit(
    matrix: Any,
    rank: int,
    *,
    unobserved_weight: float = 0.05,
    row_weights: ArrayLike = 1.0,
    col_weights: ArrayLike = 1.0,
    entry_weights: Any = None,
    regularization: float = 2.0,
    frequency_exponent: float = 0.0,
    chunk_size: int | None = None,
    sweeps: int = 15,
    cg_steps: int | None = 2,
    key: jax.Array | None = None,
    start: Factors | None = None,
    callback: Callable[[int, Factors, Loss], object] | None = None,
) -> Factors:
    """Factors a sparse matrix as `rows @ cols.T`, by weighted alternating least squares.

    The defaults suit implicit feedback, stored as ones. The options from `unobserved_weight` to `chunk_size`
    are those of `problem`.

    Args:
        matrix: any SciPy sparse matrix or a `BCOO`.
        rank: the length of each factor.
        sweeps: how often to solve for all rows and then for all columns.
        cg_steps: conjugate-gradient steps for each solve, or None for the exact solver.
        key: for the random start; `jax.random.key(0)` by default.
        start: factors to start from instead. The result has their dtype and sharding.
        callback: called after each sweep with its number (from 1), the factors and their `Loss`.

    Examples:
        >>> import scipy.sparse
        >>> from kfac_jax_port import wals
        >>> clicks = scipy.sparse.csr_array([[1, 1, 0, 0], [1, 1, 1, 0], [0, 0, 0, 1]])
        >>> factors = wals.fit(clicks, 2, regularization=0.1)
        >>> ids, scores = wals.recommend(factors, clicks, [0], k=1)
        >>> ids.tolist()
        [[2]]
    """
    rank, sweeps, cg_steps = count("rank", rank, 1), count("sweeps", sweeps, 0), checked_steps(cg_steps)
    data = problem(
        matrix,
        unobserved_weight=unobserved_weight,
        row_weights=row_weights,
        col_weights=col_weights,
        entry_weights=entry_weights,
        regularization=regularization,
        frequency_exponent=frequency_exponent,
        chunk_size=chunk_size,
    )
    if start is None:
        key = jax.random.key(0) if key is None else key
        start = init(key, data.shape, rank, dtype=sides(data)[0].values.dtype)
    factors = Factors(*tables(start, data.shape))
    if factors.rows.shape[1] != rank:
        raise ValueError(f"start has rank {factors.rows.shape[1]}, and rank is {rank}; make them equal.")
    if callback is None:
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


@functools.partial(jax.jit, static_argnums=3)
def _sweeps(factors: Factors, data: Problem, sweeps: int, cg_steps: int | None) -> Factors:
    """One loop on the device, so that all sweeps work in the same two buffers."""

    def sweep(_: int, factors: Factors) -> Factors:
        return update_cols(update_rows(factors, data, cg_steps=cg_steps), data, cg_steps=cg_steps)

    return jax.lax.fori_loop(0, sweeps, sweep, factors)
