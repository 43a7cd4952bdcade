"""Eigenvalues of factors whose features differ widely in size.

`eigh` finds each eigenvalue to within a rounding error of the largest. Beside a feature of size 10⁴, that
is no digit of the others in float32. So the part that it leaves unresolved is decomposed again, by itself.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._checks import with_default_promotion
from kfac_jax_port._inversion import for_each_matrix

_MOST_LEVELS = 16
_Level = tuple[Any, jax.Array, jax.Array, jax.Array]  # its number; values, vectors, and which are unresolved
_product = functools.partial(jnp.matmul, precision=factors.HIGHEST)


@jax.jit
def eigen(factor: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Eigenvalues, with what is only rounding error set to zero, and a full factor's eigenvectors."""
    if not factors.is_full(factor):
        return factor, None
    values, vectors = _decomposed(factor)
    # The factor's own entries are rounded, each in proportion to the sizes of its two features.
    sizes = jnp.einsum("gi,gij->gj", factors.diagonal(factor), vectors**2, precision=factors.HIGHEST)
    return jnp.where(values < _noise(factor) * sizes, 0, values), vectors


def _noise(factor: jax.Array) -> Any:
    return jnp.finfo(factor.dtype).eps * (12 + 2 * factor.shape[-1] ** 0.5)


@jax.custom_jvp
def _decomposed(stack: jax.Array) -> tuple[jax.Array, jax.Array]:
    with jax.default_matmul_precision("highest"):
        return for_each_matrix(_by_levels, stack)


@_decomposed.defjvp
def _decomposed_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    values, vectors = _decomposed(*primals)
    rotated = _product(vectors.mT, _product(tangents[0], vectors))
    gaps = values[:, None, :] - values[:, :, None]
    return (values, vectors), (factors.diagonal(rotated), _product(vectors, factors.ratio(rotated, gaps)))


@with_default_promotion  # `vmap` and `jvp` may trace it again, later
def _by_levels(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each level settles the eigenvalues within a few powers of ten of the largest that is left."""
    diagonal, reach = jnp.diagonal(matrix), jnp.finfo(matrix.dtype).eps ** (1 / 3)
    least = _noise(matrix) * jnp.where(diagonal > 0, diagonal, jnp.inf).min()  # that can be told from zero
    # A feature that was always zero is settled at once, as a negative eigenvalue.
    matrix -= jnp.diag(jnp.where(diagonal == 0, diagonal.max(), 0))

    def settled(number: Any, values: jax.Array, vectors: jax.Array, unresolved: jax.Array) -> _Level:
        bound = reach * jnp.where(unresolved, abs(values), 0).max()
        unresolved &= (abs(values) < bound) & (bound > least)
        order = jnp.argsort(~unresolved)
        return number, values[order], vectors[:, order], unresolved[order]

    def level(carry: _Level) -> _Level:
        number, values, vectors, unresolved = carry
        # The unresolved vectors hold a rounding error's worth of the others, whose eigenvalues are huge.
        leaks = factors.ratio(_product(vectors.T, _product(matrix, vectors)), values[:, None])
        is_real = ~unresolved & (abs(values) > _noise(matrix) * _product(diagonal, vectors**2))
        vectors -= _product(vectors, jnp.where(is_real[:, None] & unresolved, leaks, 0))
        rest = jnp.where(unresolved[:, None] & unresolved, _product(vectors.T, _product(matrix, vectors)), 0)
        above = 2 * abs(rest).sum(0).max() + jnp.finfo(matrix.dtype).tiny  # keeps the settled ones last
        found, turn = jnp.linalg.eigh(rest + jnp.diag(jnp.where(unresolved, 0, above)))
        turned = _product(vectors, jnp.where(unresolved[:, None], turn, 0))
        values, vectors = jnp.where(unresolved, found, values), jnp.where(unresolved, turned, vectors)
        return settled(number + 1, values, vectors, unresolved)

    def unfinished(carry: _Level) -> jax.Array:
        return (carry[0] < _MOST_LEVELS) & carry[3].any()

    values, vectors = jnp.linalg.eigh(matrix)
    first = settled(0, values, vectors, jnp.ones_like(diagonal, bool))
    return jax.lax.while_loop(unfinished, level, first)[1:3]
