"""SOAP (Vyas et al., 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's factors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

_EPSILON = 1e-8
Sides = tuple[jax.Array | None, ...]  # a matrix for the rows and one for the columns; None is the identity


class _Layer(NamedTuple):
    mean: jax.Array  # Adam's two moments, both in the eigenbasis
    square: jax.Array
    factors: Sides  # averages of G Gᵀ and Gᵀ G
    bases: Sides


class SoapState(NamedTuple):
    steps: jax.Array
    layers: list[_Layer]


def scale_by_soap(
    b1: ArrayLike,
    b2: ArrayLike,
    as_matrix: Callable[[jax.tree_util.KeyPath, jax.Array], jax.Array] = lambda _, leaf: leaf,
    every: int = 10,
    largest_side: int = 1024,
) -> optax.GradientTransformation:
    """Vectors are on plain Adam, and a side longer than `largest_side`, such as a vocabulary, is not rotated.

    The first gradient only sets the bases. In its own basis it is diagonal, and Adam would make a full step
    of the rounding errors in all other entries.
    """

    def matrices(tree: Any) -> list[jax.Array]:
        return [as_matrix(path, leaf) for path, leaf in jax.tree.leaves_with_path(tree)]

    def empty(matrix: jax.Array) -> _Layer:
        sizes = matrix.shape if matrix.ndim == 2 else ()
        factors = tuple(jnp.zeros((n, n), matrix.dtype) if n <= largest_side else None for n in sizes)
        bases = jax.tree.map(lambda factor: jnp.eye(len(factor), dtype=factor.dtype), factors)
        return _Layer(jnp.zeros_like(matrix), jnp.zeros_like(matrix), factors, bases)

    def init(params: Any) -> SoapState:
        return SoapState(jnp.zeros((), jnp.int32), [*map(empty, matrices(params))])

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, SoapState]:
        count, steps, layers = state.steps, [], []
        for gradient, layer in zip(matrices(grads), state.layers, strict=True):
            rotated = jnp.where(count > 0, _rotate(gradient, layer.bases), 0)
            mean = optax.tree.update_moment(rotated, layer.mean, b1, 1)
            square = optax.tree.update_moment(rotated, layer.square, b2, 2)
            taken = jnp.maximum(count, 1)
            adam = mean / (1 - b1**taken) / (jnp.sqrt(square / (1 - b2**taken)) + _EPSILON)
            steps.append(_rotate(adam, layer.bases, back=True))
            factors = tuple(
                None if factor is None else b2 * factor + (1 - b2) * (side @ side.T)
                for factor, side in zip(layer.factors, (gradient, gradient.T), strict=False)
            )
            layers.append(_Layer(mean, square, factors, layer.bases))
        layers = jax.lax.switch(
            jnp.where(count == 0, 0, jnp.where(count % every == 0, 1, 2)),
            [lambda own: [*map(_decompose, own)], lambda own: [*map(_follow, own)], lambda own: own],
            layers,
        )
        leaves, structure = jax.tree.flatten(grads)
        steps = [step.reshape(leaf.shape) for step, leaf in zip(steps, leaves, strict=True)]
        return jax.tree.unflatten(structure, steps), SoapState(count + 1, layers)

    return optax.GradientTransformation(init, update)


def _rotate(matrix: jax.Array, bases: Sides, back: bool = False) -> jax.Array:
    rows, columns = bases or (None, None)
    if rows is not None:
        matrix = (rows if back else rows.T) @ matrix
    return matrix if columns is None else matrix @ (columns.T if back else columns)


def _decompose(layer: _Layer) -> _Layer:
    return layer._replace(bases=jax.tree.map(lambda f: jnp.linalg.eigh(f)[1][:, ::-1], layer.factors))


def _follow(layer: _Layer) -> _Layer:
    """One power iteration. QR favours the first columns, so the largest eigenvalues are put first."""
    square, bases = layer.square, list(layer.bases)
    for axis, (factor, basis) in enumerate(zip(layer.factors, layer.bases, strict=True)):
        if factor is not None and basis is not None:
            power = factor @ basis
            order = jnp.argsort(-(basis * power).sum(0))
            square, bases[axis] = square.take(order, axis), jnp.linalg.qr(power[:, order])[0]
    mean = _rotate(_rotate(layer.mean, layer.bases, back=True), tuple(bases))
    return _Layer(mean, square, layer.factors, tuple(bases))
