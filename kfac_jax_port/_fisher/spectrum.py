"""Functions of one damped block `A ⊗ G + D`, through the eigenvectors of its two factors.

With one damping, the block is diagonal in that basis. Where a bias has another than its kernel, each column
has one more term `δ·u·uᵀ`, with `u` the bias's input in that basis. Sherman and Morrison's formula takes it.
That formula needs the inverse of the rest. With no damping of the kernel, `u` may have a part `n` in the null
space of the rest `R`. The pseudo-inverse is then `(I − w·uᵀ) R⁺ (I − u·wᵀ) + w·wᵀ/δ`, with `w = n / ‖n‖²`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors

_ROUNDING = 100  # a `‖n‖²` of fewer rounding errors is taken for the error of the eigenvectors


class Eigen(NamedTuple):
    values: jax.Array
    vectors: jax.Array | None  # None for a diagonal factor


class Damping(NamedTuple):
    kernel: Any
    bias: Any  # None if it is the kernel's


class _BiasTerm(NamedTuple):
    """The term `δ·u·uᵀ` of each column. Where `w` is not zero, it takes the place of `gain`."""

    u: jax.Array
    delta: Any
    gain: jax.Array  # 1 + δ·uᵀ·R⁺·u. It is zero if nothing but the kernel's damping held the bias
    w: jax.Array
    fills_null: jax.Array  # whether `w` is not zero


def solve(damping: Damping, inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    inverse = factors.ratio(jnp.ones((), matrices.dtype), _values(inputs, outputs) + damping.kernel)
    vectors = _into_basis(inputs, outputs, matrices)
    if damping.bias is None:
        return _from_basis(inputs, outputs, vectors * inverse)
    u, delta, gain, w, fills_null = _bias_term(damping, inputs, outputs)
    along = _dot(w, vectors)
    solved = (vectors - u * along) * inverse
    shrink = jnp.where(gain == 0, damping.kernel, factors.ratio(delta, gain))
    solved -= u * inverse * jnp.where(fills_null, 0, shrink) * _dot(u, solved)
    solved += w * (factors.ratio(along, delta) - _dot(u, solved))
    return _from_basis(inputs, outputs, solved)


def colour(damping: Damping, inputs: Eigen, outputs: Eigen, noise: jax.Array) -> jax.Array:
    """White noise, given the covariance that is the block's inverse."""
    root = factors.ratio(jnp.ones((), noise.dtype), factors.root(_values(inputs, outputs) + damping.kernel))
    noise = _into_basis(inputs, outputs, noise)
    if damping.bias is None:
        return _from_basis(inputs, outputs, noise * root)
    u, delta, gain, w, fills_null = _bias_term(damping, inputs, outputs)
    shrink = jnp.where(gain == 0, damping.kernel, factors.ratio(delta, gain + factors.root(gain)))
    drawn = root * (noise - u * root * jnp.where(fills_null, 0, shrink) * _dot(u * root, noise))
    drawn += w * (factors.ratio(_dot(w, noise), factors.root(delta * _dot(w, w))) - _dot(u, drawn))
    return _from_basis(inputs, outputs, drawn)


def power(exponent: Any, damping: Damping, inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    """NaN if the bias's damping is not the kernel's: that has no closed form."""
    values = _values(inputs, outputs) + damping.kernel
    zero = values == 0
    scales = jnp.where(zero & (exponent != 0), 0, jnp.where(zero, 1, values) ** exponent)
    if damping.bias is not None:
        scales = jnp.where(damping.bias == damping.kernel, scales, jnp.nan)
    return _from_basis(inputs, outputs, _into_basis(inputs, outputs, matrices) * scales)


def logdet(damping: Damping, inputs: Eigen, outputs: Eigen) -> jax.Array:
    damped = _values(inputs, outputs) + damping.kernel
    if damping.bias is None:
        return jnp.log(damped).sum()
    _, delta, gain, w, fills_null = _bias_term(damping, inputs, outputs)
    is_filled = fills_null & (damped == 0) & ((damped == 0).sum(1, keepdims=True) == 1)
    gain = jnp.where(fills_null, factors.ratio(delta, _dot(w, w)), gain)
    return jnp.log(jnp.where(is_filled, 1, damped)).sum() + jnp.log(gain).sum()


def _values(inputs: Eigen, outputs: Eigen) -> jax.Array:
    return inputs.values[:, :, None] * outputs.values[:, None, :]


def _bias_term(damping: Damping, inputs: Eigen, outputs: Eigen) -> _BiasTerm:
    size, values = inputs.values.shape[1], _values(inputs, outputs)
    u = (jnp.arange(size) == size - 1)[None] if inputs.vectors is None else inputs.vectors[:, -1]
    u, damped = u[:, :, None].astype(values.dtype), values + damping.kernel
    null, delta = jnp.where(damped == 0, u, 0), damping.bias - damping.kernel
    squares = _dot(null, null)
    # As a sum that cannot cancel.
    gain = factors.ratio(u * u * (values + damping.bias), damped).sum(1, keepdims=True) + squares
    fills_null = (squares > _ROUNDING * jnp.finfo(u.dtype).eps) & (delta > 0)
    return _BiasTerm(u, delta, gain, jnp.where(fills_null, factors.ratio(null, squares), 0), fills_null)


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    """The inner products of the columns."""
    return (a * b).sum(1, keepdims=True)


def sandwich(left: jax.Array | None, right: jax.Array | None, matrices: jax.Array) -> jax.Array:
    """Between two factors, full or diagonal. None is the identity."""
    matrices = matrices if left is None else factors.left(left, matrices)
    return matrices if right is None else factors.right(matrices, right)


def _into_basis(inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    return sandwich(None if inputs.vectors is None else inputs.vectors.mT, outputs.vectors, matrices)


def _from_basis(inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    return sandwich(inputs.vectors, None if outputs.vectors is None else outputs.vectors.mT, matrices)
