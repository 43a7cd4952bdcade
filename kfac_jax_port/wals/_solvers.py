"""Solves each row's normal equations, with the columns' factors held fixed.

With `G = VᵀV`, the unobserved weight `w₀` and sums over the row's stored entries, they are
`(w₀ G + λ I + Σ w v vᵀ) u = Σ (w₀ + w) m v`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from .._inversion import for_each_matrix, inverse_of
from ._chunks import Chunk, Tiles, einsum, for_each_chunk
from ._factors import overhangs
from ._layout import TILE, Side

Solver = Callable[[Chunk, jax.Array], jax.Array]  # from a chunk and its old factors to the new ones


def gramian(table: jax.Array, size: int) -> jax.Array:
    """`VᵀV`; NaN if the table belongs to a larger matrix, since that cannot raise under `jit`."""
    table = table.astype(jnp.promote_types(table.dtype, "float32"))
    return jnp.where(overhangs(table, size), jnp.nan, einsum("nr,ns->rs", table, table))


def solve_rows(
    rows: jax.Array, cols: jax.Array, side: Side, ids: jax.Array | None, cg_steps: int | None
) -> jax.Array:
    """`rows`, with those of `ids` solved for, exactly if `cg_steps` is None."""
    gram = gramian(cols, side.shape[1])
    if cg_steps is None:
        # A tile's outer products take rank² numbers; wide tiles keep them to twice its vectors.
        solve, join = _cholesky(side, gram), max(1, len(gram) // (2 * TILE))
    else:
        solve, join = _conjugate_gradient(side, gram, cg_steps), 1

    def update(rows: jax.Array, chunk: Chunk) -> jax.Array:
        old = chunk.read(rows, chunk.filled).astype(gram.dtype)  # an empty row's solution is 0
        new = solve(chunk, old).astype(rows.dtype)
        return rows.at[jnp.where(chunk.used, chunk.ids, len(rows))].set(new, mode="drop")

    with jax.default_matmul_precision("highest"):  # for the products inside decompositions
        return for_each_chunk(update, rows, side, cols, ids, join=join)


def _least_ridge(trace: jax.Array) -> jax.Array:
    """The λ below which rounding can make a singular system indefinite."""
    return jnp.where(trace == 0, 1, 2 * jnp.finfo(trace.dtype).eps * trace)


def _cholesky(side: Side, gram: jax.Array) -> Solver:
    unobserved = side.unobserved_weight.astype(gram.dtype)

    def solve(chunk: Chunk, old: jax.Array) -> jax.Array:
        system = chunk.add(
            jnp.broadcast_to(unobserved * gram, (len(old), *gram.shape)),
            lambda tiles: einsum("twr,tws->trs", tiles.vectors * tiles.weights[..., None], tiles.vectors),
        )
        target = chunk.add(
            jnp.zeros_like(old), lambda tiles: tiles.combine((unobserved + tiles.weights) * tiles.values)
        )
        trace = jnp.diagonal(system, axis1=1, axis2=2).sum(axis=1)
        ridge = jnp.maximum(side.ridge[chunk.ids].astype(gram.dtype), _least_ridge(trace))
        system += ridge[:, None, None] * jnp.eye(len(gram), dtype=gram.dtype)
        return for_each_matrix(_solve_one, system, target)

    return solve


def _solve_one(system: jax.Array, target: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((lax.linalg.cholesky(system, symmetrize_input=False), True), target)


def _conjugate_gradient(side: Side, gram: jax.Array, steps: int) -> Solver:
    """Preconditioned by the mean of all rows' systems, `P = mean_weight · G + shift · I`."""
    unobserved = side.unobserved_weight.astype(gram.dtype)
    mean_weight = side.mean_weights.mean(dtype=gram.dtype)
    identity = jnp.eye(len(gram), dtype=gram.dtype)
    gram_trace = jnp.trace(gram)
    trace = mean_weight * gram_trace
    # The floor bounds P's condition number, as the recurrence for `P · direction` needs a good inverse.
    shift = jnp.maximum(side.ridge.mean().astype(gram.dtype), _least_ridge(trace) + 1e-3 * trace / len(gram))
    inverse = inverse_of((mean_weight * gram + shift * identity)[None])[0]
    share = _ratio(unobserved, mean_weight)  # w₀ G = share · (P − shift · I)

    def solve(chunk: Chunk, old: jax.Array) -> jax.Array:
        least_ridge = _least_ridge(side.mean_weights[chunk.ids].astype(gram.dtype) * gram_trace)
        ridge = jnp.maximum(side.ridge[chunk.ids].astype(gram.dtype), least_ridge)[:, None]

        def stored_residual(tiles: Tiles) -> jax.Array:
            targets = (unobserved + tiles.weights) * tiles.values
            return tiles.combine(targets - tiles.weights * tiles.predict(old))

        def step(_: int, state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            new, residual, direction, p_direction, last_size = state
            preconditioned = einsum("nr,rs->ns", residual, inverse)
            size = _dot(residual, preconditioned)
            kept = _ratio(size, last_size)
            direction = preconditioned + kept * direction
            p_direction = residual + kept * p_direction  # spares a product with G
            product = chunk.add(
                share * p_direction + (ridge - share * shift) * direction,
                lambda tiles: tiles.combine(tiles.weights * tiles.predict(direction)),
            )
            length = _ratio(size, _dot(direction, product))
            return new + length * direction, residual - length * product, direction, p_direction, size

        residual = chunk.add(-einsum("nr,rs->ns", old, unobserved * gram) - ridge * old, stored_residual)
        zeros = jnp.zeros_like(old)
        return lax.fori_loop(0, steps, step, (old, residual, zeros, zeros, zeros[:, :1]))[0]

    return solve


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Row by row. On a CPU a product with ones is several times faster than `sum`."""
    return einsum("nr,r->n", a * b, jnp.ones(a.shape[1], a.dtype))[:, None]


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`, or 0 once a row has converged."""
    return jnp.where(b <= 0, 0, a / jnp.where(b <= 0, 1, b))
