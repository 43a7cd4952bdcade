"""Covariance factors. A full one is `(groups, n, n)` and a diagonal one `(groups, n)`."""

from typing import Any

import jax
import jax.numpy as jnp

HIGHEST = jax.lax.Precision.HIGHEST
_NARROWEST_FAST = 128  # a narrower product takes little time at any precision, so rounding would gain nothing
_DEFAULTS_THAT_ROUND = (None, "default", "bfloat16", "high", "tensorfloat32")


def is_full(factor: jax.Array) -> bool:
    return factor.ndim == 3


def second_moment(rows: jax.Array, full: bool, fast: bool = False) -> jax.Array:
    """`Σ rᵀr` over `(groups, rows, n)`, or its diagonal. `fast` is as in `product`."""
    if not full:
        return jnp.sum(rows * rows, axis=1)
    return product(rows, rows, (1, 1), fast)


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
    return diagonal(factor).sum(1)


def per_group(values: jax.Array, like: jax.Array) -> jax.Array:
    """One value a group, shaped to broadcast against `like`."""
    return values.reshape(-1, *[1] * (like.ndim - 1))


def add_diagonal(factor: jax.Array, values: Any) -> jax.Array:
    """Adds `values`, of shape `(groups, n)` or `(groups, 1)`, to the diagonal."""
    if is_full(factor):
        return factor + values[..., None] * jnp.eye(factor.shape[-1], dtype=factor.dtype)
    return factor + values


@jax.jit  # traced once for each shape, as are the other short ones
def ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """The quotient, or zero where the denominator is zero."""
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


@jax.custom_jvp
def root(values: jax.Array) -> jax.Array:
    """The square root, whose derivative at zero is taken to be zero. Padding would else make tangents NaN."""
    return jnp.sqrt(values)


root.defjvps(lambda tangent, result, _: tangent * ratio(jnp.full_like(result, 0.5), result))


@jax.jit
def inverse_root(values: jax.Array) -> jax.Array:
    """Zero at zero."""
    return jnp.where(values > 0, jax.lax.rsqrt(jnp.where(values > 0, values, 1)), 0)


@jax.jit
def running_rms(old: jax.Array, new: jax.Array, share: jax.Array) -> jax.Array:
    """An `old` of 0 is not yet known. No square is formed that could overflow."""
    top = jax.lax.stop_gradient(jnp.maximum(old, new))
    mean = (1 - share) * ratio(old, top) ** 2 + share * ratio(new, top) ** 2
    return jnp.where(old > 0, top * root(mean), new)


def newest_share(decay: Any, count: jax.Array) -> jax.Array:
    """The weight of the latest of `count` values in a debiased exponential average: exactly 1 at first."""
    return jnp.where((decay < 1) & (count > 1), ratio(jnp.asarray(1 - decay), 1 - decay**count), 1 / count)


@jax.jit
def blend(old: jax.Array, new: jax.Array, share: jax.Array, wanted: jax.Array) -> jax.Array:
    """`share` and `wanted` are scalars, or have one value a group."""
    share, wanted = (per_group(x, old) if x.ndim else x for x in (share, wanted))
    return jnp.where(wanted, old * (1 - share).astype(old.dtype) + new * share.astype(old.dtype), old)


def where_groups(wanted: jax.Array, new: Any, old: Any) -> Any:
    """Chooses between two trees, group by group."""
    return jax.tree.map(lambda x, y: jnp.where(per_group(wanted, x), x, y), new, old)


def left(factor: jax.Array, matrix: jax.Array) -> jax.Array:
    return product(factor, matrix) if is_full(factor) else factor[:, :, None] * matrix


def right(matrix: jax.Array, factor: jax.Array) -> jax.Array:
    return product(matrix, factor) if is_full(factor) else matrix * factor[:, None, :]


def product(a: jax.Array, b: jax.Array, axes: tuple[int, int] = (2, 1), fast: bool = False) -> jax.Array:
    """Multiplies each group's two matrices, summing over their `axes`.

    It asks for full precision, because an inverse's large entries cancel and their rounding errors would not.
    `fast` allows TF32 on a GPU, and on a TPU three passes of bfloat16, as its default of one is too coarse.
    It has no effect on a CPU, on narrow matrices, or under `jax.default_matmul_precision("highest")`.
    """
    fast &= jax.default_matmul_precision.value in _DEFAULTS_THAT_ROUND
    precision = (
        jax.lax.Precision.HIGH if fast and min(*a.shape[1:], *b.shape[1:]) >= _NARROWEST_FAST else HIGHEST
    )
    if a.shape[0] == 1:
        a, b = (jax.lax.squeeze(x, [0]) for x in (a, b))  # the CPU's unbatched product is the faster one
        found = jax.lax.dot_general(a, b, (([axes[0] - 1], [axes[1] - 1]), ([], [])), precision)
        return jax.lax.expand_dims(found, [0])
    return jax.lax.dot_general(a, b, (([axes[0]], [axes[1]]), ([0], [0])), precision)


def scaled_squares(matrices: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Sums of squares along `axis`, in a unit for each group in which none overflows; and that unit."""
    top = jax.lax.stop_gradient(abs(matrices).max((1, 2)))
    unit = jnp.where(top == 0, 1, top)
    return jnp.sum((matrices / unit[:, None, None]) ** 2, axis), unit


def inner(a: jax.Array, b: jax.Array) -> jax.Array:
    """The inner product of each pair along the first axis."""
    return jnp.sum(a * b, axis=tuple(range(1, a.ndim)))
