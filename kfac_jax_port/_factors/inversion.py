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
import numpy as np

from kfac_jax_port._factors import algebra as factors

_JITTER = 32  # machine epsilons; with 4, a singular factor's inverse can be finite but point uphill
_MOST_JITTER = _JITTER * 30**2  # each attempt has 30 times the last one's
_BLOCK, _MOST_BLOCKS = 17, 16  # narrow blocks are quick to invert, but each is a pass over the matrix


def invert_all(
    buckets: Sequence[jax.Array], units: Sequence[jax.Array], diagonals: Sequence[jax.Array]
) -> list[jax.Array]:
    """The inverses of factors over their `units`, each with another diagonal. A failure gives NaN.

    Padding, or without damping a feature that was always zero, gets the mean eigenvalue: 1.
    """
    diagonals = [jnp.where(x == 0, 1, x) for x in diagonals]
    full = [index for index, bucket in enumerate(buckets) if factors.is_full(bucket)]
    inverses = {i: jnp.where(x > 0, 1 / x, jnp.nan) for i, x in enumerate(diagonals) if i not in full}
    sizes = [len(buckets[index]) for index in full]

    def attempt(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        # Rounding makes a singular factor indefinite. Jitter in proportion to each feature's own
        # scale mends that without swamping the small features.
        (_, jitters, _), found = carry, []
        for index, jitter in zip(full, jax.lax.split(jitters, sizes), strict=True):
            bucket, own = buckets[index], diagonals[index]
            raised = own * (1 + jitter.astype(own.dtype)[:, None] * jnp.finfo(own.dtype).eps)
            is_diagonal = jnp.eye(bucket.shape[1], dtype=bool)
            found.append(
                inverse_of(jnp.where(is_diagonal, raised[:, :, None], bucket / units[index][:, None, None]))
            )
        failed = ~jnp.isfinite(jnp.concatenate([inverse[:, -1, -1] for inverse in found]))
        return (failed & (jitters < _MOST_JITTER)).any(), jnp.where(failed, 30 * jitters, jitters), found

    if full:
        like = diagonals[full[0]]  # so that they vary over the same mapped axes
        first = jnp.ones_like(like, bool, shape=()), jnp.full_like(like, _JITTER, jnp.int32, shape=sum(sizes))
        found = jax.lax.while_loop(lambda carry: carry[0], attempt, (*first, [buckets[i] for i in full]))[2]
        inverses |= zip(full, found, strict=True)
    return [inverses[index] for index in range(len(buckets))]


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
    places = np.arange(count * width, dtype=np.int32)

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
    places = np.arange(stack.shape[1], dtype=np.int32)

    def eliminate(pivot: jax.Array, matrix: jax.Array) -> jax.Array:
        row = jax.lax.dynamic_index_in_dim(matrix, pivot, 1, allow_negative_indices=False)
        scale = jax.lax.rsqrt(jax.lax.dynamic_index_in_dim(row, pivot, 2, allow_negative_indices=False))
        row = jnp.where(places == pivot, 1, row) * scale
        done = jnp.where(places <= pivot, row, 0)
        below = jnp.where(places == pivot, 0, matrix) - row.mT * row
        return jnp.where(places[:, None] > pivot, below, jnp.where(places[:, None] == pivot, done, matrix))

    return jax.lax.fori_loop(0, len(places), eliminate, stack)
