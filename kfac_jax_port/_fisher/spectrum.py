"""Functions of one damped block `A ⊗ G + D`, through the eigenvectors of its two factors.

With one damping, the block is diagonal in that basis. Where a bias has another than its kernel, each column
has one more term `δ·u·uᵀ`, with `u` the bias's input in that basis. Sherman and Morrison's formula takes it.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors


class Eigen(NamedTuple):
    values: jax.Array
    vectors: jax.Array | None  # None for a diagonal factor


class Damping(NamedTuple):
    kernel: Any
    bias: Any  # None if it is the kernel's


def solve(damping: Damping, inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    inverse = factors.ratio(jnp.ones((), matrices.dtype), _values(inputs, outputs) + damping.kernel)
    solved = _into_basis(inputs, outputs, matrices) * inverse
    if damping.bias is not None:
        u, gain = _bias_term(damping, inputs, outputs)
        solved -= u * inverse * ((damping.bias - damping.kernel) * (u * solved).sum(1, keepdims=True) / gain)
    return _from_basis(inputs, outputs, solved)


def colour(damping: Damping, inputs: Eigen, outputs: Eigen, noise: jax.Array) -> jax.Array:
    """White noise, given the covariance that is the block's inverse."""
    root = factors.ratio(jnp.ones((), noise.dtype), factors.root(_values(inputs, outputs) + damping.kernel))
    noise = _into_basis(inputs, outputs, noise)
    if damping.bias is not None:
        u, gain = _bias_term(damping, inputs, outputs)
        shrink = (damping.kernel - damping.bias) / (gain + jnp.sqrt(gain))
        noise += u * root * (shrink * (u * root * noise).sum(1, keepdims=True))
    return _from_basis(inputs, outputs, noise * root)


def power(exponent: Any, damping: Damping, inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    """NaN if the bias's damping is not the kernel's: that has no closed form."""
    values = _values(inputs, outputs) + damping.kernel
    zero = values == 0
    scales = jnp.where(zero & (exponent != 0), 0, jnp.where(zero, 1, values) ** exponent)
    if damping.bias is not None:
        scales = jnp.where(damping.bias == damping.kernel, scales, jnp.nan)
    return _from_basis(inputs, outputs, _into_basis(inputs, outputs, matrices) * scales)


def logdet(damping: Damping, inputs: Eigen, outputs: Eigen) -> jax.Array:
    total = jnp.log(_values(inputs, outputs) + damping.kernel).sum()
    return total if damping.bias is None else total + jnp.log(_bias_term(damping, inputs, outputs)[1]).sum()


def _values(inputs: Eigen, outputs: Eigen) -> jax.Array:
    return inputs.values[:, :, None] * outputs.values[:, None, :]


def _bias_term(damping: Damping, inputs: Eigen, outputs: Eigen) -> tuple[jax.Array, jax.Array]:
    """`u`, and what its term multiplies each column's determinant by; NaN if the rest is singular."""
    size, values = inputs.values.shape[1], _values(inputs, outputs)
    u = (jnp.arange(size) == size - 1)[None] if inputs.vectors is None else inputs.vectors[:, -1]
    u, damped = u[:, :, None].astype(values.dtype), values + damping.kernel
    # This is 1 + δ·uᵀ·damped⁻¹·u, as a sum that cannot cancel.
    gain = factors.ratio(u * u * (values + damping.bias), damped).sum(1, keepdims=True)
    singular = (damped == 0).any(1, keepdims=True)
    return u, jnp.where(singular, jnp.where(damping.bias == damping.kernel, 1, jnp.nan), gain)


def sandwich(left: jax.Array | None, right: jax.Array | None, matrices: jax.Array) -> jax.Array:
    """Between two factors, full or diagonal. None is the identity."""
    matrices = matrices if left is None else factors.left(left, matrices)
    return matrices if right is None else factors.right(matrices, right)


def _into_basis(inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    return sandwich(None if inputs.vectors is None else inputs.vectors.mT, outputs.vectors, matrices)


def _from_basis(inputs: Eigen, outputs: Eigen, matrices: jax.Array) -> jax.Array:
    return sandwich(inputs.vectors, None if outputs.vectors is None else outputs.vectors.mT, matrices)
