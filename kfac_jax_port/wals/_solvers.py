"""Sets up and solves each row's normal equations on the device, with the columns' factors `V` held fixed.

With the Gramian `G = VᵀV`, the unobserved weight `w₀`, and sums over the row's stored entries of value `m`,
extra weight `w` and column factor `v`, the row's factor `u` solves

    (w₀ G + λ I + Σ w v vᵀ) u = Σ (w₀ + w) m v.

The matrix is a `Side`; a transposed side gives the columns' equations. Each option of the objective comes
from the side if its problem states that option, and else from the `Record` that the factors carry.
"""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from .. import _placement as placement
from .._factors.inversion import for_each_matrix, inverse_of
from .._placement import Spread
from ._chunks import Blocks, Chunk, WeightScales, einsum, for_each_chunk, usual_chunk_height
from ._factors import has_factors_past
from ._format import DEFAULTS, Objective, Record, read_record
from ._inputs import CgSteps
from ._problem import BLOCK_SIZE, WEIGHT_TOLERANCE, Side, check_total_weight

# With "auto", conjugate gradients go on while a chunk's objective may yet fall by this share of its fall so
# far. At 2, weights with a Zipf tail end 8% above the exact solver; at 0.25, MovieLens takes a third step.
_CG_TOLERANCE = 0.5
_NUDGE_COST = 1e-3  # the most that moving a row off zero adds to its part of the objective, as a share of it
BAND_CHUNKS = 32  # the most chunks in a *band*, the run of rows that a thread solves in one call


# The equations.


class Coefficients(NamedTuple):
    """The numbers in the rows' equations that come from the objective's options."""

    unobserved_weight: jax.Array  # w₀; NaN if a cell's total weight is negative, since `jit` cannot raise
    ridge: jax.Array  # [rows], each row's λ
    mean_weights: jax.Array  # [rows], the mean weight of all of a row's cells, stored or not
    scales: WeightScales  # the rows' and the columns' weights that the record supplies and the side lacks


def objective_of(side: Side, record: Record | None, new_rows: bool = False) -> Objective:
    """Returns the objective, transposed with the side. With `new_rows`, its rows are not the model's."""
    height = None if new_rows else side.shape[0]
    if_blank = DEFAULTS._replace(regularization=side.default_regularization)
    if side.transposed:
        recorded = read_record(record, (side.shape[1], height), if_blank).transposed
    else:
        recorded = read_record(record, (height, side.shape[1]), if_blank)
    return side.stated.with_defaults(recorded)


def coefficients_of(side: Side, record: Record | None, new_rows: bool = False) -> Coefficients:
    """Returns the coefficients of the side's rows. With `new_rows`, those rows are not the model's."""
    objective = objective_of(side, record, new_rows)
    scales = _recorded_scales(side, record, objective)
    row_scales, col_scales = scales
    extra_weights = side.weight_sums
    if col_scales is not None:  # equal scales are the usual case, and need no pass over the entries
        extra_weights = lax.cond(
            (col_scales == col_scales[0]).all(),
            lambda: col_scales[0] * side.weight_sums,
            lambda: _scaled_weight_sums(side, col_scales),
        )
    if row_scales is not None:
        extra_weights *= row_scales
    unobserved = jnp.asarray(objective.unobserved_weight, side.values.dtype)
    if side.has_negative_weights:
        is_too_low = _least_extra_weight(side, scales) < -unobserved * (1 + WEIGHT_TOLERANCE)
        unobserved = jnp.where(is_too_low, jnp.nan, unobserved)
    total_weights = jnp.maximum(unobserved * side.shape[1] + extra_weights, 0)
    ridge = objective.regularization * total_weights**objective.frequency_exponent
    return Coefficients(unobserved, ridge, total_weights / side.shape[1], scales)


def check_weights(side: Side, record: Record | None, new_rows: bool = False) -> None:
    """Refuses a cell of negative total weight, outside `jit`. The total may depend on the record."""
    if side.has_negative_weights:
        unobserved, least = _unobserved_and_least_extra_weight(side, record, new_rows)
        if not isinstance(least, jax.core.Tracer):
            check_total_weight(float(unobserved), float(least))


@functools.partial(jax.jit, static_argnums=2)
def _unobserved_and_least_extra_weight(
    side: Side, record: Record | None, new_rows: bool
) -> tuple[jax.Array, jax.Array]:
    def compute(side: Side, record: Record | None) -> tuple[jax.Array, jax.Array]:
        objective = objective_of(side, record, new_rows)
        least = _least_extra_weight(side, _recorded_scales(side, record, objective))
        return jnp.asarray(objective.unobserved_weight), least

    return placement.auto_sharded(compute, side, record)


def _recorded_scales(side: Side, record: Record | None, objective: Objective) -> WeightScales:
    """Returns the objective's weights by row and by column, or None where `side.weights` includes them."""

    def scales(name: str, size: int) -> jax.Array | None:
        if record is None or getattr(side.stated, name) is not None:
            return None
        return jnp.broadcast_to(getattr(objective, name), size).astype(side.values.dtype)

    return scales("row_weights", side.shape[0]), scales("col_weights", side.shape[1])


def _least_extra_weight(side: Side, scales: WeightScales) -> jax.Array:
    row_scales, col_scales = scales
    weights = side.weights
    if col_scales is not None:
        weights *= col_scales[side.columns]
    if row_scales is not None:
        weights *= row_scales.at[side.block_rows].get(mode="clip")[:, None]
    return weights.min()


def _scaled_weight_sums(side: Side, col_scales: jax.Array) -> jax.Array:
    """Returns each row's sum of weights times their columns' scales, computed a chunk at a time."""

    def add_chunk(index: jax.Array, sums: jax.Array) -> jax.Array:
        block_rows, columns, weights = (
            lax.dynamic_slice_in_dim(x, index * side.chunk_blocks, side.chunk_blocks)
            for x in (side.block_rows, side.columns, side.weights)
        )
        return sums.at[block_rows].add((weights * col_scales[columns]).sum(1), mode="drop")

    num_chunks = len(side.block_rows) // side.chunk_blocks  # the blocks that are left over are empty
    return lax.fori_loop(0, num_chunks, add_chunk, jnp.zeros_like(side.weight_sums))


def gramian_of(table: jax.Array, size: int) -> jax.Array:
    """Returns `tableᵀ table`, or NaN if the table has more than `size` factors, since `jit` cannot raise."""
    table = table.astype(jnp.promote_types(table.dtype, "float32"))
    spread = Spread.of(table)
    shares = spread.place(spread.pad(table))  # also along the mesh's axes that do not split the table
    return jnp.where(has_factors_past(table, size), jnp.nan, einsum("nr,ns->rs", shares, shares))


# The solvers. Below, `start` has the present factors of a chunk's rows.


class Equations(NamedTuple):
    """What the equations of all rows share."""

    coefficients: Coefficients
    gramian: jax.Array
    preconditioner: "_Preconditioner | None"  # None for the exact solver


def equations_of(cols: jax.Array, side: Side, coefficients: Coefficients, cg_steps: CgSteps) -> Equations:
    """Returns the shared parts of the equations of the side's rows, given the columns' factors."""
    gramian = gramian_of(cols, side.shape[1])
    coefficients = jax.tree.map(lambda x: x.astype(gramian.dtype), coefficients)
    with jax.default_matmul_precision("highest"):  # for the products inside decompositions
        preconditioner = None if cg_steps is None else _preconditioner(coefficients, gramian)
    return Equations(coefficients, gramian, preconditioner)


def solve_rows(
    rows: jax.Array,
    cols: jax.Array,
    side: Side,
    coefficients: Coefficients,
    ids: jax.Array | None,
    cg_steps: CgSteps,
    nudge: bool,
) -> jax.Array:
    """Returns the table `rows`, with those of `ids` solved for, or all if that is None.

    With `nudge`, a row that would stay at zero only because all of its columns are zero gets a small factor.
    """
    equations = equations_of(cols, side, coefficients, cg_steps)

    def update(rows: jax.Array, chunk: Chunk) -> jax.Array:
        solution = _solve_chunk(chunk, rows, equations, cg_steps, nudge)
        return rows.at[jnp.where(chunk.is_used, chunk.ids, len(rows))].set(solution, mode="drop")

    joined_blocks, scales = _joined_blocks(cols, cg_steps), equations.coefficients.scales
    return for_each_chunk(update, rows, side, cols, ids, joined_blocks=joined_blocks, scales=scales)


def chunk_starts(cols: jax.Array, side: Side, cg_steps: CgSteps) -> jax.Array:
    """Returns for each row whether it is the first of a chunk, when `solve_rows` solves for all."""

    def mark(is_first: jax.Array, chunk: Chunk) -> jax.Array:
        return is_first.at[chunk.position].set(True)

    none = jnp.zeros(side.shape[0], bool)
    return for_each_chunk(mark, none, side, cols, None, joined_blocks=_joined_blocks(cols, cg_steps))


def solve_band(
    rows: jax.Array, cols: jax.Array, side: Side, equations: Equations, span: jax.Array, cg_steps: CgSteps
) -> jax.Array:
    """Returns the rows `span[0]` to `span[1]` of `solve_rows` with `nudge`, and then padding.

    The span must consist of at most `BAND_CHUNKS` whole chunks.
    """
    joined_blocks, scales = _joined_blocks(cols, cg_steps), equations.coefficients.scales

    def update(band: jax.Array, chunk: Chunk) -> jax.Array:
        solution = _solve_chunk(chunk, rows, equations, cg_steps, nudge=True)
        # The next chunk overwrites the rows that this one had no room for.
        return lax.dynamic_update_slice_in_dim(band, solution, chunk.position - span[0], 0)

    height = min(BAND_CHUNKS * usual_chunk_height(side, joined_blocks), 2 * side.shape[0])
    band = jnp.zeros((height, rows.shape[1]), rows.dtype)
    return for_each_chunk(
        update, band, side, cols, None, joined_blocks=joined_blocks, scales=scales, span=(span[0], span[1])
    )


def _joined_blocks(cols: jax.Array, cg_steps: CgSteps) -> int:
    # The exact solver forms rank² numbers for each block. Wide blocks keep that to twice their vectors.
    return max(1, cols.shape[1] // (2 * BLOCK_SIZE)) if cg_steps is None else 1


def _solve_chunk(
    chunk: Chunk, rows: jax.Array, equations: Equations, cg_steps: CgSteps, nudge: bool
) -> jax.Array:
    """Returns the new factors of the chunk's rows, given the table `rows` of the present ones."""

    def solve(chunk: Chunk, start: jax.Array, equations: Equations) -> tuple[jax.Array, None]:
        coefficients, gramian, preconditioner = equations
        if cg_steps is None or preconditioner is None:
            solution = _solve_by_cholesky(chunk, start, coefficients, gramian)
        else:
            solution = _solve_by_cg(chunk, start, coefficients, gramian, preconditioner, cg_steps)
        if nudge:
            solution = _nudge_off_zero(chunk, solution, coefficients, gramian)
        return solution.astype(rows.dtype), None

    start = chunk.read_rows(rows, chunk.has_entries)  # an empty row's solution is 0
    with jax.default_matmul_precision("highest"):  # for the products inside decompositions
        return chunk.on_each_device(solve, start.astype(equations.gramian.dtype), equations)[0]


def _nudge_off_zero(
    chunk: Chunk, solution: jax.Array, coefficients: Coefficients, gramian: jax.Array
) -> jax.Array:
    """Gives small factors to rows whose columns are all zero: a saddle point, which no sweep would leave."""
    rank = len(gramian)
    is_zero = chunk.has_entries & (_row_dots(solution, solution)[:, 0] == 0)

    def error_and_column_size(blocks: Blocks) -> jax.Array:
        errors = (coefficients.unobserved_weight + blocks.weights) * blocks.values**2
        return jnp.stack([errors.sum(1), abs(blocks.vectors).sum((1, 2))], axis=1)

    def nudged() -> jax.Array:
        sums = chunk.add_by_row(jnp.zeros((len(solution), 2), solution.dtype), error_and_column_size)
        error, column_size = sums.T
        # About what the objective gains for each unit of the factor's squared norm.
        curvature = coefficients.ridge[chunk.ids] + coefficients.unobserved_weight * jnp.trace(gramian) / rank
        size = jnp.sqrt(_NUDGE_COST * _ratio(error, curvature + jnp.sqrt(error)) / rank)
        # The noise is a hash of each number's place, since compiling JAX's generator takes as long as several
        # sweeps.
        bits = chunk.ids.astype("uint32")[:, None] * rank + jnp.arange(rank, dtype="uint32") + 1
        for _ in range(3):
            bits = (bits ^ bits >> 15) * jnp.uint32(0x9E3779B9)
        noise = bits.astype(solution.dtype) / 2.0**31 - 1
        return jnp.where((is_zero & (column_size == 0))[:, None], size[:, None] * noise, solution)

    return lax.cond(chunk.spread.total(is_zero.sum()) > 0, nudged, lambda: solution)


def _least_ridge(trace: jax.Array) -> jax.Array:
    """Returns the λ below which rounding can make a singular system of this trace indefinite."""
    return jnp.where(trace == 0, 1, 2 * jnp.finfo(trace.dtype).eps * trace)


def _solve_by_cholesky(
    chunk: Chunk, start: jax.Array, coefficients: Coefficients, gramian: jax.Array
) -> jax.Array:
    """Returns the exact factors of the chunk's rows. `start` gives only their shape and dtype."""
    unobserved = coefficients.unobserved_weight
    systems = chunk.add_by_row(
        jnp.broadcast_to(unobserved * gramian, (len(start), *gramian.shape)),
        lambda blocks: einsum("bwr,bws->brs", blocks.vectors * blocks.weights[..., None], blocks.vectors),
    )
    targets = chunk.add_by_row(
        jnp.zeros_like(start),
        lambda blocks: blocks.weighted_sum((unobserved + blocks.weights) * blocks.values),
    )
    traces = jnp.diagonal(systems, axis1=1, axis2=2).sum(axis=1)
    traces = jnp.maximum(traces, unobserved * jnp.trace(gramian))  # negative weights may have cancelled them
    ridge = jnp.maximum(coefficients.ridge[chunk.ids], _least_ridge(traces))
    systems += ridge[:, None, None] * jnp.eye(len(gramian), dtype=gramian.dtype)
    return for_each_matrix(_solve_one_system, systems, targets)


def _solve_one_system(system: jax.Array, target: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((lax.linalg.cholesky(system, symmetrize_input=False), True), target)


class _Preconditioner(NamedTuple):
    """The mean of all rows' systems, `P = mean weight · G + shift · I`."""

    inverse: jax.Array  # P⁻¹
    shift: jax.Array
    unobserved_share: jax.Array  # w₀ over the mean weight, so that w₀ G = unobserved_share · (P − shift · I)
    unshifted_trace: jax.Array  # the trace of P − shift · I
    gramian_trace: jax.Array


def _preconditioner(coefficients: Coefficients, gramian: jax.Array) -> _Preconditioner:
    rank = len(gramian)
    mean_weight = coefficients.mean_weights.mean()
    gramian_trace = jnp.trace(gramian)
    trace = mean_weight * gramian_trace
    # The floor bounds P's condition number, as the recurrence for `P · direction` needs a good inverse.
    shift = jnp.maximum(coefficients.ridge.mean(), _least_ridge(trace) + 1e-3 * trace / rank)
    inverse = inverse_of((mean_weight * gramian + shift * jnp.eye(rank, dtype=gramian.dtype))[None])[0]
    unobserved_share = _ratio(coefficients.unobserved_weight, mean_weight)
    return _Preconditioner(inverse, shift, unobserved_share, trace, gramian_trace)


class _CgState(NamedTuple):
    """The state of conjugate gradients with the preconditioner `P`, for each row of a chunk."""

    steps: jax.Array  # how many were taken, the same for all rows
    solution: jax.Array
    residual: jax.Array
    direction: jax.Array  # the last step's search direction
    p_direction: jax.Array  # P · direction
    residual_norm: jax.Array  # rᵀ P⁻¹ r, for the residual `r` before the last step
    decrease: jax.Array  # by how much the objective has fallen
    radau: jax.Array  # the objective can fall by at most `radau · residual_norm` more: the Gauss-Radau bound


def _solve_by_cg(
    chunk: Chunk,
    start: jax.Array,
    coefficients: Coefficients,
    gramian: jax.Array,
    preconditioner: _Preconditioner,
    steps: int | Literal["auto"],
) -> jax.Array:
    """Returns the factors of the chunk's rows after preconditioned conjugate gradients from `start`."""
    unobserved = coefficients.unobserved_weight
    inverse, shift, unobserved_share, unshifted_trace, gramian_trace = preconditioner
    least_steps, most_steps = (2, 4 * len(gramian) + 8) if steps == "auto" else (steps, steps)
    least_ridge = _least_ridge(jnp.maximum(coefficients.mean_weights[chunk.ids], unobserved) * gramian_trace)
    ridge = jnp.maximum(coefficients.ridge[chunk.ids], least_ridge)[:, None]
    # No eigenvalue of P⁻¹ (w₀ G + λ I) is below this, and entries of positive weight only raise them.
    least_eigenvalue = jnp.minimum(
        ridge / shift, (unobserved * gramian_trace + ridge) / (unshifted_trace + shift)
    )

    def entries_residual(blocks: Blocks) -> jax.Array:
        targets = (unobserved + blocks.weights) * blocks.values
        return blocks.weighted_sum(targets - blocks.weights * blocks.predict(start))

    def step(state: _CgState) -> _CgState:
        preconditioned = einsum("nr,rs->ns", state.residual, inverse)
        residual_norm = _row_dots(state.residual, preconditioned)
        beta = _ratio(residual_norm, state.residual_norm)
        direction = preconditioned + beta * state.direction
        p_direction = state.residual + beta * state.p_direction  # spares a product with G
        system_direction = chunk.add_by_row(
            unobserved_share * p_direction + (ridge - unobserved_share * shift) * direction,
            lambda blocks: blocks.weighted_sum(blocks.weights * blocks.predict(direction)),
        )
        alpha = _ratio(residual_norm, _row_dots(direction, system_direction))
        return _CgState(
            steps=state.steps + 1,
            solution=state.solution + alpha * direction,
            residual=state.residual - alpha * system_direction,
            direction=direction,
            p_direction=p_direction,
            residual_norm=residual_norm,
            decrease=state.decrease + alpha * residual_norm,
            radau=abs(1 / (least_eigenvalue + _ratio(beta, state.radau)) - alpha),
        )

    def is_unfinished(state: _CgState) -> jax.Array:
        # All devices must take the same steps, since each step sums over all their entries.
        sums = (state.radau * state.residual_norm).sum(), state.decrease.sum()
        possible_decrease, decrease = chunk.spread.total(sums)
        is_inexact = possible_decrease > _CG_TOLERANCE * decrease
        return (state.steps < least_steps) | ((state.steps < most_steps) & is_inexact)

    dense_residual = -einsum("nr,rs->ns", start, unobserved * gramian) - ridge * start
    residual = chunk.add_by_row(dense_residual, entries_residual)
    vectors = jnp.zeros_like(start)
    scalars = vectors[:, :1]
    first = _CgState(jnp.int32(0), start, residual, vectors, vectors, scalars, scalars, scalars)
    return lax.while_loop(is_unfinished, step, first).solution


def _row_dots(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns each row's inner product, as a column. On a CPU, `sum` takes several times as long."""
    return einsum("nr,r->n", a * b, jnp.ones(a.shape[1], a.dtype))[:, None]


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `a / b`, or 0 where `b` is not positive, as happens once a row has converged."""
    return jnp.where(b <= 0, 0, a / jnp.where(b <= 0, 1, b))
