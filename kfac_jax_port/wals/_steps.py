"""Half-sweeps and projections."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from .. import _placement as placement
from .._checks import with_default_promotion
from ._factors import Factors, numpy_can_read, tables
from ._format import holding, record_of
from ._host_solver import solve_on_host
from ._inputs import batch_ids
from ._layout import HostSide, Side, on_device
from ._limits import MOST_STEPS, at_most
from ._objective import Record, written
from ._problem import FEW_LINES, Problem, sides, stored_sides
from ._solvers import Steps, solve_rows
from ._terms import check_weights, objective_of, terms_of


@with_default_promotion
def update_rows(factors: Factors, problem: Problem, ids: Any = None, *, cg_steps: Steps = "auto") -> Factors:
    """Solves for the rows' factors, with the columns' held fixed.

    Every call computes the columns' Gramian, so prefer large minibatches. Donate the factors to a jitted
    step to update them in place.

    Args:
        factors: the model so far.
        problem: from `problem`. The options that it states replace those that the factors carry.
        ids: the rows to solve for, by default all; -1 is padding. Other rows keep their bits.
        cg_steps: conjugate-gradient steps from the current factors: a number, `"auto"` for as many as the
            data needs, or None for the exact solver.
    """
    side, _ = sides(problem)
    rows, cols = tables(factors, problem.shape)
    rows, version = _half_sweep(rows, cols, factors.version, side, ids, cg_steps)
    return factors._replace(rows=rows, version=version)


@with_default_promotion
def update_cols(factors: Factors, problem: Problem, ids: Any = None, *, cg_steps: Steps = "auto") -> Factors:
    """Solves for the columns' factors, with the rows' held fixed. See `update_rows`."""
    _, side = sides(problem)
    rows, cols = tables(factors, problem.shape)
    cols, version = _half_sweep(cols, rows, factors.version, side, ids, cg_steps)
    return factors._replace(cols=cols, version=version)


@with_default_promotion
def project_rows(factors: Factors, problem: Problem) -> jax.Array:
    """The exact factors, `[new rows, rank]`, of rows that the model has not seen.

    A row with no entries gets zeros. On a CPU and outside `jit`, up to 64 rows with 65,536 entries are solved
    with no compiled solver, and the Gramian of `factors.cols` is computed once for as long as that array
    lives. That needs a float32 or float64 JAX array on one device. A NumPy array may change, so pass restored
    factors through `jax.device_put` once.

    Args:
        factors: the model, of which `cols` and the objective are read.
        problem: the new rows, over the model's columns, with any `entry_weights` or `row_weights` of their
            own. Without the latter they get the mean of the model's.
    """
    side, _ = stored_sides(problem)
    return _project(tables(factors, (None, problem.shape[1]))[1], record_of(factors.version), side)


@with_default_promotion
def project_cols(factors: Factors, problem: Problem) -> jax.Array:
    """The exact factors of new columns, from a problem of the model's rows × those. See `project_rows`."""
    _, side = stored_sides(problem)
    return _project(tables(factors, (problem.shape[0], None))[0], record_of(factors.version), side)


def checked_steps(cg_steps: Steps) -> Steps:
    if cg_steps is None or (isinstance(cg_steps, str) and cg_steps == "auto"):
        return cg_steps
    return at_most('cg_steps (if it is not "auto" or None)', cg_steps, 1, MOST_STEPS, "None solves exactly.")


def recorded(record: Record | None, side: Side) -> Record | None:
    """The record of the objective that a sweep of this side minimises."""

    def write(record: Record, side: Side) -> Record:
        objective = objective_of(side, record)
        return written(record, objective.transposed if side.transposed else objective)

    if record is None:  # a step must keep the structure of the factors, for loops to carry them
        return None
    return placement.auto_sharded(write, record, side, specs=jax.tree.map(placement.spec_of, record))


def _half_sweep(
    rows: jax.Array, cols: jax.Array, version: Any, side: Side, ids: Any, cg_steps: Steps
) -> tuple[jax.Array, Any]:
    check_weights(side, record := record_of(version))
    ids, cg_steps = batch_ids("ids", ids, side.shape[0]), checked_steps(cg_steps)
    rows, record = _update(rows, cols, record, side, ids, cg_steps)
    return rows, holding(version, record)


@functools.partial(jax.jit, static_argnums=5)
def _update(
    rows: jax.Array,
    cols: jax.Array,
    record: Record | None,
    side: Side,
    ids: jax.Array | None,
    cg_steps: Steps,
) -> tuple[jax.Array, Record | None]:
    def update(rows: jax.Array, cols: jax.Array, record: Record | None, side: Side, ids: Any) -> jax.Array:
        return solve_rows(rows, cols, side, terms_of(side, record), ids, cg_steps, seed=True)

    rows = placement.auto_sharded(update, rows, cols, record, side, ids, specs=placement.spec_of(rows))
    return rows, recorded(record, side)


def _project(cols: jax.Array, record: Record | None, side: Side | HostSide) -> jax.Array:
    is_known = not any(isinstance(x, jax.core.Tracer) for x in (record or {}).values())
    if isinstance(side, HostSide) and side.shape[0] <= FEW_LINES and numpy_can_read(cols) and is_known:
        return solve_on_host(cols, side, record)
    check_weights(side := on_device(side), record, new_rows=True)
    return _jitted_project(cols, record, side)


@jax.jit
def _jitted_project(cols: jax.Array, record: Record | None, side: Side) -> jax.Array:
    def project(cols: jax.Array, record: Record | None, side: Side) -> jax.Array:
        zeros = jnp.zeros((side.shape[0], cols.shape[1]), cols.dtype)
        return solve_rows(zeros, cols, side, terms_of(side, record, new_rows=True), None, None, seed=False)

    return placement.auto_sharded(project, cols, record, side)
