"""Covariance factors. A full one is `(groups, n, n)` and a diagonal one `(groups, n)`."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

HIGHEST = jax.lax.Precision.HIGHEST
_NARROW = 1025  # the widest full factor by default, with a bias


def is_full(factor: jax.Array) -> bool:
    return factor.ndim == 3


def second_moment(rows: jax.Array, full: bool) -> jax.Array:
    """`Σ rᵀr` over `(groups, rows, n)`, or its diagonal."""
    if not full:
        return jnp.sum(rows * rows, axis=1)
    if rows.shape[0] == 1:  # the CPU's unbatched product is the faster one
        return jnp.matmul(rows[0].T, rows[0], precision=HIGHEST)[None]
    return jnp.einsum("gri,grj->gij", rows, rows, precision=HIGHEST)


def outer(vectors: jax.Array) -> jax.Array:
    """Each vector's product with itself, along the last axis."""
    return vectors[..., :, None] * vectors[..., None, :]


def nonzero_rows(rows: jax.Array) -> jax.Array:
    return abs(rows).sum(-1) != 0  # on a CPU, `any` takes three kernels and much longer


def diagonal(factor: jax.Array) -> jax.Array:
    if not is_full(factor):
        return factor
    groups, size, _ = factor.shape  # a slice becomes part of the next kernel, and `jnp.diagonal` does not
    return jax.lax.slice_in_dim(factor.reshape(groups, size * size), 0, None, size + 1, axis=1)


def trace(factor: jax.Array) -> jax.Array:
    return diagonal(factor).reshape(len(factor), -1).sum(1)


def per_group(values: jax.Array, like: jax.Array) -> jax.Array:
    """One value a group, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def add_diagonal(factor: jax.Array, values: jax.Array) -> jax.Array:
    """Adds `values`, of shape `(groups, n)` or `(groups, 1)`, to the diagonal."""
    if is_full(factor):
        return factor + values[..., None] * jnp.eye(factor.shape[-1], dtype=factor.dtype)
    return factor + values


def ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """The quotient, or zero where the denominator is zero."""
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


@jax.custom_jvp
def root(values: jax.Array) -> jax.Array:
    """The square root, whose derivative at zero is taken to be zero. Padding would else make tangents NaN."""
    return jnp.sqrt(values)


root.defjvps(lambda tangent, result, _: tangent * ratio(jnp.full_like(result, 0.5), result))


def length(arrays: jax.Array, axis: int | None = None) -> jax.Array:
    """The Euclidean norm."""
    return root(jnp.sum(arrays * arrays, axis))


def newest_share(decay: Any, count: jax.Array) -> jax.Array:
    """The weight of the latest of `count` values in a debiased exponential average: exactly 1 at first."""
    return jnp.where((decay < 1) & (count > 1), ratio(jnp.asarray(1 - decay), 1 - decay**count), 1 / count)


def blend(old: jax.Array, new: jax.Array, share: jax.Array, wanted: jax.Array) -> jax.Array:
    """`share` and `wanted` are scalars, or have one value a group."""
    share, wanted = (per_group(x, old) if x.ndim else x for x in (share, wanted))
    return jnp.where(wanted, old * (1 - share).astype(old.dtype) + new * share.astype(old.dtype), old)


def where_groups(wanted: jax.Array, new: Any, old: Any) -> Any:
    """Chooses between two trees, group by group."""
    return jax.tree.map(lambda x, y: jnp.where(per_group(wanted, x), x, y), new, old)


def standardize(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The factor over its mean eigenvalue, and that mean. A zero factor becomes the identity."""
    mean = diagonal(factor).mean(-1)
    empty = mean == 0
    mean = jnp.where(empty, 1, mean)
    return add_diagonal(factor / per_group(mean, factor), empty[:, None].astype(factor.dtype)), mean


def left(factor: jax.Array, matrix: jax.Array) -> jax.Array:
    return product(factor, matrix) if is_full(factor) else factor[:, :, None] * matrix


def right(matrix: jax.Array, factor: jax.Array) -> jax.Array:
    return product(matrix, factor) if is_full(factor) else matrix * factor[:, None, :]


def product(a: jax.Array, b: jax.Array) -> jax.Array:
    """At full precision: an inverse's large entries cancel, and a TPU's default would leave their errors."""
    if a.shape[0] == 1:
        return jnp.matmul(a[0], b[0], precision=HIGHEST)[None]
    return jnp.matmul(a, b, precision=HIGHEST)


def largest(arrays: jax.Array) -> jax.Array:
    """The greatest magnitude in each group, or 1 if it is all zero: a unit in which squares are safe."""
    top = abs(arrays).max(tuple(range(1, arrays.ndim)), initial=0)
    return jax.lax.stop_gradient(jnp.where(top == 0, 1, top))


def norm(arrays: jax.Array) -> jax.Array:
    """Along the last axis, also where the squares would overflow or vanish."""
    top = jax.lax.stop_gradient(abs(arrays).max(-1, initial=jnp.finfo(arrays.dtype).tiny))
    top = jnp.where(top == jnp.finfo(arrays.dtype).tiny, 1, top)  # or the tangent of zeros would overflow
    return top * length(arrays / top[..., None], -1)


def norms(matrices: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """`norm` of each. The narrow ones are padded to one width, and share their kernels."""
    alike = collections.defaultdict(list)
    for name, matrix in matrices.items():
        alike[max(matrix.shape[1], _NARROW), matrix.dtype].append(name)
    found: dict[str, jax.Array] = {}
    for names in alike.values():
        own = [matrices[name] for name in names]
        found |= dict(zip(names, cut(norm(joined(own)), [x.shape[:1] for x in own]), strict=True))
    return found


def joined(stacks: Sequence[jax.Array]) -> jax.Array:
    """Along the axis of groups, once the other axes are padded with zeros to the longest."""
    sides = np.max([stack.shape[1:] for stack in stacks], axis=0)
    widths = (
        [(0, 0, 0), *((0, gap, 0) for gap in (sides - stack.shape[1:]).astype(np.int32))] for stack in stacks
    )
    return jnp.concatenate(
        [jax.lax.pad(x, np.zeros((), x.dtype), w) for x, w in zip(stacks, widths, strict=True)]
    )


def cut(stack: jax.Array, shapes: Sequence[tuple[int, ...]]) -> list[jax.Array]:
    """Undoes `joined`."""
    spans = zip(itertools.accumulate((shape[0] for shape in shapes), initial=0), shapes, strict=False)
    return [stack[(slice(start, start + groups), *map(slice, sides))] for start, (groups, *sides) in spans]


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The inner product of each pair along the first axis."""
    return jnp.sum(a * b, axis=tuple(range(1, a.ndim)))
