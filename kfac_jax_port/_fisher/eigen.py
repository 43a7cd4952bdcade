"""Eigenvalues of factors whose features differ widely in size.

`eigh` finds each eigenvalue to within a rounding error of the largest. Beside a feature of size 10⁴, that
is no digit of the others in float32. So the part that it leaves unresolved is decomposed again, by itself.
A mean that is given apart joins the factor only in the basis at hand, where it swamps nothing.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._factors.inversion import for_each_matrix

_MOST_LEVELS = 16
_Level = tuple[Any, jax.Array, jax.Array, jax.Array]  # its number; values, vectors, and which are unresolved
_product = functools.partial(jnp.matmul, precision=factors.HIGHEST)


@jax.jit
def eigen(factor: jax.Array, mean: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """The eigenvalues and vectors of a full `factor + meanᵀ mean`, with zero for mere rounding error."""
    mean = jnp.zeros_like(factors.diagonal(factor)) if mean is None else mean
    values, vectors = _decomposed(factor, mean)
    errors = _product(_errors(factors.diagonal(factor), mean)[:, None], vectors**2)[:, 0]
    return jnp.where(values < errors, 0, values), vectors


def _errors(diagonal: jax.Array, mean: jax.Array) -> jax.Array:
    """What each feature's rounding, which is in proportion to its size, can add to an eigenvalue."""
    return _noise(diagonal) * abs(diagonal) + (3 * jnp.finfo(mean.dtype).eps * mean) ** 2


def _noise(factor: jax.Array) -> Any:
    return jnp.finfo(factor.dtype).eps * (12 + 2 * factor.shape[-1] ** 0.5)


@jax.custom_jvp
def _decomposed(stack: jax.Array, means: jax.Array) -> tuple[jax.Array, jax.Array]:
    with jax.default_matmul_precision("highest"):
        return for_each_matrix(_by_levels, stack, means)


@_decomposed.defjvp
def _decomposed_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    values, vectors = _decomposed(*primals)
    mean, change = (_product(x[1][:, None], vectors) for x in (primals, tangents))
    rotated = _product(vectors.mT, _product(tangents[0], vectors)) + mean.mT * change + change.mT * mean
    gaps = values[:, None, :] - values[:, :, None]
    return (values, vectors), (factors.diagonal(rotated), _product(vectors, factors.ratio(rotated, gaps)))


@with_default_promotion  # `vmap` and `jvp` may trace it again, later
def _by_levels(matrix: jax.Array, mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each level settles the eigenvalues within a few powers of ten of the largest that is left."""
    spreads, reach = jnp.diagonal(matrix), jnp.finfo(matrix.dtype).eps ** (1 / 3)
    diagonal, errors = spreads + mean**2, _errors(spreads, mean)
    offset = jnp.where(spreads > errors, factors.ratio(diagonal, spreads), 1).max()  # shrinks an eigenvalue
    least = _noise(matrix) * jnp.where(diagonal > 0, diagonal, jnp.inf).min() / offset  # that is not zero
    # A feature that was always zero is settled at once, as a negative eigenvalue.
    matrix -= jnp.diag(jnp.where(diagonal == 0, diagonal.max(), 0))

    def in_basis(vectors: jax.Array) -> jax.Array:
        return _product(vectors.T, _product(matrix, vectors)) + factors.outer(_product(mean, vectors))

    def settled(number: Any, values: jax.Array, vectors: jax.Array, unresolved: jax.Array) -> _Level:
        bound = reach * jnp.where(unresolved, abs(values), 0).max()
        unresolved &= (abs(values) < bound) & (bound > least)
        order = jnp.argsort(~unresolved)
        return number, values[order], vectors[:, order], unresolved[order]

    def level(carry: _Level) -> _Level:
        number, values, vectors, unresolved = carry
        # The unresolved vectors hold a rounding error's worth of the others, whose eigenvalues are huge.
        leaks = factors.ratio(in_basis(vectors), values[:, None])
        is_real = ~unresolved & (abs(values) > _product(errors, vectors**2))
        vectors -= _product(vectors, jnp.where(is_real[:, None] & unresolved, leaks, 0))
        rest = jnp.where(unresolved[:, None] & unresolved, in_basis(vectors), 0)
        above = 2 * abs(rest).sum(0).max() + jnp.finfo(matrix.dtype).tiny  # keeps the settled ones last
        found, turn = jnp.linalg.eigh(rest + jnp.diag(jnp.where(unresolved, 0, above)))
        turned = _product(vectors, jnp.where(unresolved[:, None], turn, 0))
        values, vectors = jnp.where(unresolved, found, values), jnp.where(unresolved, turned, vectors)
        return settled(number + 1, values, vectors, unresolved)

    def unfinished(carry: _Level) -> jax.Array:
        return (carry[0] < _MOST_LEVELS) & carry[3].any()

    values, vectors = jnp.linalg.eigh(matrix + factors.outer(mean))
    first = settled(0, values, vectors, jnp.ones_like(diagonal, bool))
    return jax.lax.while_loop(unfinished, level, first)[1:3]
