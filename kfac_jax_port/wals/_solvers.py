"""Solves each row's normal equations, with the columns' factors held fixed.

With `G = VᵀV`, the unobserved weight `w₀` and sums over the row's stored entries, they are
`(w₀ G + λ I + Σ w v vᵀ) u = Σ (w₀ + w) m v`.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import jax.scipy.linalg
from jax import lax

from .._factors.inversion import for_each_matrix, inverse_of
from .._placement import Spread
from ._chunks import Chunk, Tiles, einsum, for_each_chunk
from ._factors import overhangs
from ._layout import TILE, Side
from ._terms import Terms

Steps = int | Literal["auto"] | None
# With "auto", conjugate gradients go on while a chunk's objective may yet fall by this share of what it has.
# At 2, weights with a Zipf tail end 8% above the exact solver; at 0.25, MovieLens takes a third step.
_LEFT = 0.5
_SEED = 1e-3  # the most that leaving zero adds to a row's part of the objective, as a share of it


def gramian(table: jax.Array, size: int) -> jax.Array:
    """`VᵀV`; NaN if the table belongs to a larger matrix, since that cannot raise under `jit`."""
    table = table.astype(jnp.promote_types(table.dtype, "float32"))
    spread = Spread.of(table)
    shares = spread.place(spread.pad(table))  # also along the mesh's axes that do not split the table
    return jnp.where(overhangs(table, size), jnp.nan, einsum("nr,ns->rs", shares, shares))


def solve_rows(
    rows: jax.Array,
    cols: jax.Array,
    side: Side,
    terms: Terms,
    ids: jax.Array | None,
    cg_steps: Steps,
    seed: bool,
) -> jax.Array:
    """`rows`, with those of `ids` solved for, exactly if `cg_steps` is None. For `seed`, see `_seeded`."""
    gram = gramian(cols, side.shape[1])
    terms = jax.tree.map(lambda x: x.astype(gram.dtype), terms)
    preconditioner = None if cg_steps is None else _preconditioner(terms, gram)
    # A tile's outer products take rank² numbers; wide tiles keep them to twice its vectors.
    join = max(1, len(gram) // (2 * TILE)) if cg_steps is None else 1

    def solve(
        chunk: Chunk, old: jax.Array, terms: Terms, gram: jax.Array, preconditioner: _Preconditioner
    ) -> tuple[jax.Array, None]:
        if cg_steps is None:
            new = _cholesky(chunk, old, terms, gram)
        else:
            new = _conjugate_gradient(chunk, old, terms, gram, preconditioner, cg_steps)
        return (_seeded(new, chunk, terms, gram) if seed else new).astype(rows.dtype), None

    def update(rows: jax.Array, chunk: Chunk) -> jax.Array:
        old = chunk.read(rows, chunk.filled).astype(gram.dtype)  # an empty row's solution is 0
        new, _ = chunk.divided(solve, old, terms, gram, preconditioner)
        return rows.at[jnp.where(chunk.used, chunk.ids, len(rows))].set(new, mode="drop")

    with jax.default_matmul_precision("highest"):  # for the products inside decompositions
        return for_each_chunk(update, rows, side, cols, ids, join=join, scales=terms.scales)


def _seeded(new: jax.Array, chunk: Chunk, terms: Terms, gram: jax.Array) -> jax.Array:
    """Small factors for rows whose columns are all zero: a saddle point, which no sweep would leave."""

    def seeded() -> jax.Array:
        def per_tile(tiles: Tiles) -> jax.Array:
            errors = (terms.unobserved_weight + tiles.weights) * tiles.values**2
            return jnp.stack([errors.sum(1), abs(tiles.vectors).sum((1, 2))], axis=1)

        error, pull = chunk.add(jnp.zeros((len(new), 2), new.dtype), per_tile).T
        cost = (
            terms.ridge[chunk.ids] + terms.unobserved_weight * jnp.trace(gram) / len(gram) + jnp.sqrt(error)
        )
        size = jnp.sqrt(_SEED * _ratio(error, cost) / len(gram))
        # A hash of the place, since JAX's generator takes as long to compile as several sweeps.
        bits = chunk.ids.astype("uint32")[:, None] * len(gram) + jnp.arange(len(gram), dtype="uint32") + 1
        for _ in range(3):
            bits = (bits ^ bits >> 15) * jnp.uint32(0x9E3779B9)
        noise = bits.astype(new.dtype) / 2.0**31 - 1
        return jnp.where((is_zero & (pull == 0))[:, None], size[:, None] * noise, new)

    is_zero = chunk.filled & (_dot(new, new)[:, 0] == 0)
    return lax.cond(chunk.spread.total(is_zero.sum()) > 0, seeded, lambda: new)


def _least_ridge(trace: jax.Array) -> jax.Array:
    """The λ below which rounding can make a singular system indefinite."""
    return jnp.where(trace == 0, 1, 2 * jnp.finfo(trace.dtype).eps * trace)


def _cholesky(chunk: Chunk, old: jax.Array, terms: Terms, gram: jax.Array) -> jax.Array:
    unobserved = terms.unobserved_weight
    system = chunk.add(
        jnp.broadcast_to(unobserved * gram, (len(old), *gram.shape)),
        lambda tiles: einsum("twr,tws->trs", tiles.vectors * tiles.weights[..., None], tiles.vectors),
    )
    target = chunk.add(
        jnp.zeros_like(old), lambda tiles: tiles.combine((unobserved + tiles.weights) * tiles.values)
    )
    trace = jnp.diagonal(system, axis1=1, axis2=2).sum(axis=1)
    trace = jnp.maximum(trace, unobserved * jnp.trace(gram))  # negative weights may have cancelled it
    ridge = jnp.maximum(terms.ridge[chunk.ids], _least_ridge(trace))
    system += ridge[:, None, None] * jnp.eye(len(gram), dtype=gram.dtype)
    return for_each_matrix(_solve_one, system, target)


def _solve_one(system: jax.Array, target: jax.Array) -> jax.Array:
    return jax.scipy.linalg.cho_solve((lax.linalg.cholesky(system, symmetrize_input=False), True), target)


class _Search(NamedTuple):
    """The state of conjugate gradients, for each row of a chunk."""

    steps: jax.Array
    new: jax.Array
    residual: jax.Array
    direction: jax.Array
    p_direction: jax.Array  # P · direction
    size: jax.Array  # the last residual's squared norm under P⁻¹
    gained: jax.Array  # by how much the objective has fallen
    slack: jax.Array  # it can fall by at most `slack · size` more: the Gauss-Radau bound


class _Preconditioner(NamedTuple):
    """The mean of all rows' systems, `P = mean_weight · G + shift · I`."""

    inverse: jax.Array
    shift: jax.Array
    share: jax.Array  # w₀ G = share · (P − shift · I)
    trace: jax.Array  # of mean_weight · G
    gram_trace: jax.Array


def _preconditioner(terms: Terms, gram: jax.Array) -> _Preconditioner:
    mean_weight, gram_trace = terms.mean_weights.mean(), jnp.trace(gram)
    trace = mean_weight * gram_trace
    # The floor bounds P's condition number, as the recurrence for `P · direction` needs a good inverse.
    shift = jnp.maximum(terms.ridge.mean(), _least_ridge(trace) + 1e-3 * trace / len(gram))
    inverse = inverse_of((mean_weight * gram + shift * jnp.eye(len(gram), dtype=gram.dtype))[None])[0]
    return _Preconditioner(inverse, shift, _ratio(terms.unobserved_weight, mean_weight), trace, gram_trace)


def _conjugate_gradient(
    chunk: Chunk,
    old: jax.Array,
    terms: Terms,
    gram: jax.Array,
    preconditioner: _Preconditioner,
    steps: int | Literal["auto"],
) -> jax.Array:
    unobserved = terms.unobserved_weight
    inverse, shift, share, trace, gram_trace = preconditioner
    least, most = (2, 4 * len(gram) + 8) if steps == "auto" else (steps, steps)
    least_ridge = _least_ridge(jnp.maximum(terms.mean_weights[chunk.ids], unobserved) * gram_trace)
    ridge = jnp.maximum(terms.ridge[chunk.ids], least_ridge)[:, None]
    # No eigenvalue of P⁻¹ (w₀ G + λ I) is below this, and entries of positive weight only raise them.
    floor = jnp.minimum(ridge / shift, (unobserved * gram_trace + ridge) / (trace + shift))

    def stored_residual(tiles: Tiles) -> jax.Array:
        targets = (unobserved + tiles.weights) * tiles.values
        return tiles.combine(targets - tiles.weights * tiles.predict(old))

    def step(last: _Search) -> _Search:
        preconditioned = einsum("nr,rs->ns", last.residual, inverse)
        size = _dot(last.residual, preconditioned)
        kept = _ratio(size, last.size)
        direction = preconditioned + kept * last.direction
        p_direction = last.residual + kept * last.p_direction  # spares a product with G
        product = chunk.add(
            share * p_direction + (ridge - share * shift) * direction,
            lambda tiles: tiles.combine(tiles.weights * tiles.predict(direction)),
        )
        length = _ratio(size, _dot(direction, product))
        new, residual = last.new + length * direction, last.residual - length * product
        slack = abs(1 / (floor + _ratio(kept, last.slack)) - length)
        gained = last.gained + length * size
        return _Search(last.steps + 1, new, residual, direction, p_direction, size, gained, slack)

    def unfinished(search: _Search) -> jax.Array:
        # All devices must take the same steps, since each step sums over all their entries.
        left, gained = chunk.spread.total(((search.slack * search.size).sum(), search.gained.sum()))
        falls_short = left > _LEFT * gained
        return (search.steps < least) | ((search.steps < most) & falls_short)

    residual = chunk.add(-einsum("nr,rs->ns", old, unobserved * gram) - ridge * old, stored_residual)
    zeros = jnp.zeros_like(old)
    start = _Search(jnp.int32(0), old, residual, zeros, zeros, *[zeros[:, :1]] * 3)
    return lax.while_loop(unfinished, step, start).new


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """Row by row. On a CPU a product with ones is several times faster than `sum`."""
    return einsum("nr,r->n", a * b, jnp.ones(a.shape[1], a.dtype))[:, None]


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`, or 0 once a row has converged."""
    return jnp.where(b <= 0, 0, a / jnp.where(b <= 0, 1, b))
