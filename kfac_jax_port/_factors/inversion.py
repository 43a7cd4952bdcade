"""Inverting symmetric positive definite factors.

An accelerator has its own batched Cholesky decomposition. On a CPU that would be LAPACK's, whose threads
spin for many steps after each call and take a core from XLA. There the same elimination is done by blocks,
in XLA's own operations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.linalg

from kfac_jax_port._factors import algebra as factors

_Attempt = tuple[jax.Array, list[jax.Array], list[jax.Array]]  # its number, the jitters, and the inverses
_JITTER = 32  # machine epsilons; with 4, a singular factor's inverse can be finite but point uphill
_ATTEMPTS = 3  # each with 30 times the last one's jitter
_BLOCK, _MOST_BLOCKS = 17, 16  # narrow blocks are quick to invert, but each is a pass over the matrix


def invert_all(buckets: Sequence[jax.Array], diagonals: Sequence[jax.Array]) -> list[jax.Array]:
    """The inverses of standardized factors, each with another diagonal. A failure gives NaN.

    Padding, or without damping a feature that was always zero, gets the mean eigenvalue: 1.
    """
    diagonals = [jnp.where(x == 0, 1, x) for x in diagonals]
    full = [index for index, bucket in enumerate(buckets) if factors.is_full(bucket)]
    inverses = {i: jnp.where(x > 0, 1 / x, jnp.nan) for i, x in enumerate(diagonals) if i not in full}

    def attempt(carry: _Attempt) -> _Attempt:
        # Rounding makes a singular factor indefinite. Jitter in proportion to each feature's own
        # scale mends that without swamping the small features.
        found, jitters = [], []
        for index, jitter in zip(full, carry[1], strict=True):
            raised = diagonals[index] * (1 + jitter[:, None])
            found.append(inverse_of(_with_diagonal(buckets[index], raised)))
            jitters.append(jnp.where(jnp.isfinite(found[-1][:, -1, -1]), jitter, 30 * jitter))
        failed = jnp.concatenate([new != old for new, old in zip(jitters, carry[1], strict=True)]).any()
        return jnp.where(failed, carry[0] + 1, _ATTEMPTS), jitters, found

    if full:
        jitters = [jnp.full_like(diagonals[i][:, 0], _JITTER * jnp.finfo(buckets[i].dtype).eps) for i in full]
        first = jnp.zeros_like(jitters[0], jnp.int32, shape=()), jitters, [buckets[i] for i in full]
        inverses |= zip(full, jax.lax.while_loop(lambda x: x[0] < _ATTEMPTS, attempt, first)[2], strict=True)
    return [inverses[index] for index in range(len(buckets))]


def _with_diagonal(stack: jax.Array, values: jax.Array) -> jax.Array:
    return jnp.where(jnp.eye(stack.shape[1], dtype=bool), values[:, :, None], stack)


def for_each_matrix(fn: Callable[..., Any], *stacks: jax.Array) -> Any:
    """`vmap(fn)`, for a function that calls LAPACK. On a CPU the matrices go one by one, under `vmap` too.

    A batched LAPACK call waits for XLA's thread pool from one of the pool's own threads, so as many such
    calls as there are cores hang for good.
    """
    in_turn = jax.custom_batching.sequential_vmap(fn)
    return jax.lax.platform_dependent(*stacks, cpu=jax.vmap(in_turn), default=jax.vmap(fn))


def inverse_of(stack: jax.Array) -> jax.Array:
    """With no guard against a singular matrix."""
    return jax.lax.platform_dependent(stack, cpu=by_blocks, default=by_cholesky)


@jax.default_matmul_precision("highest")
def by_cholesky(stack: jax.Array) -> jax.Array:
    lower = jnp.linalg.cholesky(stack, symmetrize_input=False)
    identity = jnp.broadcast_to(jnp.eye(stack.shape[1], dtype=stack.dtype), stack.shape)
    return factors.second_moment(jax.scipy.linalg.solve_triangular(lower, identity, lower=True), full=True)


def by_blocks(stack: jax.Array) -> jax.Array:
    """Gauss-Jordan elimination with the pivots in Cholesky's form, so that the result is a sum of squares.

    Once a block is eliminated, its rows and columns hold those of minus the inverse so far.
    """
    size = stack.shape[1]
    if size <= 2 * _BLOCK:
        return factors.second_moment(_inverse_root(stack), full=True)
    count = min(-(-size // _BLOCK), _MOST_BLOCKS)
    width = -(-size // count)
    places = jnp.arange(count * width)

    def eliminate(block: jax.Array, matrix: jax.Array) -> jax.Array:
        start, unsigned = block * width, {"allow_negative_indices": False}
        rows = jax.lax.dynamic_slice_in_dim(matrix, start, width, 1, **unsigned)
        root = _inverse_root(jax.lax.dynamic_slice_in_dim(rows, start, width, 2, **unsigned))
        rows = jax.lax.dynamic_update_slice_in_dim(factors.left(root, rows), -root, start, 2, **unsigned)
        own = (places >= start) & (places < start + width)
        return jnp.where(own[:, None] | own, 0, matrix) - factors.second_moment(rows, full=True)

    matrix = jnp.pad(stack, [(0, 0), *[(0, len(places) - size)] * 2])
    matrix = factors.add_diagonal(matrix, (places >= size)[None].astype(stack.dtype))
    return -jax.lax.fori_loop(0, count, eliminate, matrix)[:, :size, :size]


def _inverse_root(stack: jax.Array) -> jax.Array:
    """`L⁻¹` where `LLᵀ` is the matrix. It takes the place of the columns that are eliminated."""
    places = jnp.arange(stack.shape[1])

    def eliminate(pivot: jax.Array, matrix: jax.Array) -> jax.Array:
        row = jax.lax.dynamic_index_in_dim(matrix, pivot, 1, allow_negative_indices=False)
        scale = jax.lax.rsqrt(jax.lax.dynamic_index_in_dim(row, pivot, 2, allow_negative_indices=False))
        row = jnp.where(places == pivot, 1, row) * scale
        below = jnp.where(places == pivot, 0, matrix) - row.mT * row
        return jnp.where(places[:, None] > pivot, below, jnp.where(places[:, None] == pivot, row, matrix))

    return jnp.tril(jax.lax.fori_loop(0, len(places), eliminate, stack))
