"""Half-sweeps and projections."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .. import _placement as placement
from .._checks import with_default_promotion
from ._factors import Factors, numpy_can_read, tables
from ._host_solver import solve_on_host
from ._inputs import batch_ids, count
from ._layout import HostSide, Side, on_device
from ._problem import FEW_LINES, Problem, sides, stored_sides
from ._solvers import solve_rows


@with_default_promotion
def update_rows(factors: Factors, problem: Problem, ids: Any = None, *, cg_steps: int | None = 2) -> Factors:
    """Solves for the rows' factors, with the columns' held fixed.

    Args:
        factors: the model so far.
        problem: from `problem`.
        ids: the rows to solve for, by default all; -1 is padding. Other rows keep their bits.
        cg_steps: conjugate-gradient steps from the current factors, or None for the exact solver.
    """
    side, _ = sides(problem)
    rows, cols = tables(factors, problem.shape)
    rows = _update(rows, cols, side, batch_ids("ids", ids, side.shape[0]), checked_steps(cg_steps))
    return factors._replace(rows=rows)


@with_default_promotion
def update_cols(factors: Factors, problem: Problem, ids: Any = None, *, cg_steps: int | None = 2) -> Factors:
    """Solves for the columns' factors, with the rows' held fixed. See `update_rows`."""
    _, side = sides(problem)
    rows, cols = tables(factors, problem.shape)
    cols = _update(cols, rows, side, batch_ids("ids", ids, side.shape[0]), checked_steps(cg_steps))
    return factors._replace(cols=cols)


@with_default_promotion
def project_rows(factors: Factors, problem: Problem) -> jax.Array:
    """The exact factors, `[new rows, rank]`, of rows that the model has not seen.

    A row with no entries gets zeros. On a CPU and outside `jit`, up to 64 rows are solved with no compiled
    solver, and the Gramian of `factors.cols` is computed once for as long as that JAX array lives.

    Args:
        factors: the model, of which only `cols` is read.
        problem: the new rows, over the model's columns. Make it with the options of the fit, and with
            `row_weights` or `entry_weights` of its own.
    """
    side, _ = stored_sides(problem)
    return _project(tables(factors, (None, problem.shape[1]))[1], side)


@with_default_promotion
def project_cols(factors: Factors, problem: Problem) -> jax.Array:
    """The exact factors of new columns, from a problem of the model's rows × those. See `project_rows`."""
    _, side = stored_sides(problem)
    return _project(tables(factors, (problem.shape[0], None))[0], side)


def checked_steps(cg_steps: int | None) -> int | None:
    return None if cg_steps is None else count("cg_steps (None selects the exact solver)", cg_steps, 1)


@functools.partial(jax.jit, static_argnums=4)
def _update(
    rows: jax.Array, cols: jax.Array, side: Side, ids: jax.Array | None, cg_steps: int | None
) -> jax.Array:
    solve = functools.partial(solve_rows, cg_steps=cg_steps)
    return placement.auto_sharded(solve, rows, cols, side, ids, specs=placement.spec_of(rows))


def _project(cols: jax.Array, side: Side | HostSide) -> jax.Array:
    if isinstance(side, HostSide) and side.shape[0] <= FEW_LINES and numpy_can_read(cols):
        return solve_on_host(cols, side)
    return _jitted_project(cols, on_device(side))


@jax.jit
def _jitted_project(cols: jax.Array, side: Side) -> jax.Array:
    def project(cols: jax.Array, side: Side) -> jax.Array:
        return solve_rows(jnp.zeros((side.shape[0], cols.shape[1]), cols.dtype), cols, side, None, None)

    return placement.auto_sharded(project, cols, side)
