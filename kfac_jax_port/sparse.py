"""Reductions and softmax over the stored entries of a `BCOO` array.

They pool and normalize ragged features, and work under `jit`, `vmap` and `grad`. For attention over stored
scores, write `softmax(scores) @ values`.

A cell that is not stored takes no part, and a stored zero does. Every cell of a stored dense block counts as
stored. As in `todense`, repeated entries add up first, booleans by "or"; a negative index counts from the
end; and padding, an index out of range, is ignored and has no gradient.

Time and memory follow the stored entries and the result, not the dense shape. `reduce_max` and `softmax` sort
the indices to find repeats, unless the array has `unique_indices=True`. An axis may have 2³¹ − 1 cells, or
more under `jax_enable_x64`. Half precision is accumulated in float32, and long rows in partial sums, which
keeps a sum of a million entries within 2·10⁻⁵.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.sparse import BCOO

from kfac_jax_port._checks import with_default_promotion as _with_default_promotion
from kfac_jax_port._segments import Segments as _Segments

__all__ = ["reduce_max", "reduce_sum", "softmax"]

_Axis = int | Sequence[int] | None
_MOST_CELLS = 2**31 - 1  # of a dense result


@_with_default_promotion
def reduce_sum(array: BCOO, axis: _Axis = None, *, keepdims: bool = False, sparse: bool = False) -> Any:
    """Sums the stored entries.

    Args:
        array: a `BCOO` of any layout.
        axis: one axis, several, or None for all. Negative ones count from the end. It may name batch,
            sparse and dense axes, and is static under `jit`.
        keepdims: keep the reduced axes, with size 1.
        sparse: return a `BCOO` that stores only the cells with an entry to reduce, not a dense array. It has
            sorted indices and no batch axes, and may end in padding. A dense one has 2³¹ − 1 cells at most.

    Examples:
        >>> import jax.numpy as jnp
        >>> from jax.experimental.sparse import BCOO
        >>> from kfac_jax_port import sparse
        >>> sparse.reduce_sum(BCOO.fromdense(jnp.array([[1, 0, 2], [0, 0, 0]])), axis=1).tolist()
        [3, 0]
    """
    axes = _axes(array, axis)
    _check_result(array, axes, sparse)
    return _reduce(array, True, axes, keepdims, sparse)


@_with_default_promotion
def reduce_max(array: BCOO, axis: _Axis = None, *, keepdims: bool = False, sparse: bool = False) -> Any:
    """The largest stored entry, or 0 where none is stored. Ties share the gradient equally.

    The arguments are those of `reduce_sum`.
    """
    axes = _axes(array, axis)
    _require_real("reduce_max", array)
    _check_result(array, axes, sparse)
    return _reduce(array, False, axes, keepdims, sparse)


@_with_default_promotion
def softmax(array: BCOO, axis: _Axis = -1) -> BCOO:
    """The softmax of the stored entries along `axis`, as a `BCOO` with the same indices.

    An entry of `-inf` gets 0, even if its whole row is `-inf`. Of repeated entries, the first holds the
    cell's probability and the others 0.
    """
    axes = _axes(array, axis)
    _require_real("softmax", array)
    return BCOO(
        (_softmax(array, axes), array.indices),
        shape=array.shape,
        indices_sorted=array.indices_sorted,
        unique_indices=array.unique_indices,
    )


def _axes(array: BCOO, axis: _Axis) -> tuple[int, ...]:
    if not isinstance(array, BCOO):
        raise TypeError(
            f"array must be a BCOO; got {type(array).__name__}. Use BCOO.fromdense or BCOO.from_scipy_sparse."
        )
    if max(array.shape, default=0) > (longest := jnp.iinfo(jnp.result_type(int)).max):
        raise ValueError(
            f"array has an axis of {max(array.shape):,}, and the limit is {longest:,}. Number the ids from 0 "
            "with np.unique(ids, return_inverse=True), or set jax_enable_x64."
        )
    try:
        given: Any = range(array.ndim) if axis is None else axis
        axes = [operator.index(a) for a in (given if np.iterable(given) else [given])]
    except TypeError:
        raise TypeError(f"axis must be None or integers, static under jit; got {axis!r}.") from None
    for a in axes:
        if not -array.ndim <= a < array.ndim:
            raise ValueError(
                f"axis {a} is out of range for shape {array.shape}; use {-array.ndim} to {array.ndim - 1}."
            )
    if len({a % array.ndim for a in axes}) < len(axes):
        raise ValueError(f"axis {axis} names one axis twice; list each once.")
    return tuple(sorted(a % array.ndim for a in axes))


def _check_result(array: BCOO, axes: tuple[int, ...], sparse: bool) -> None:
    shape = tuple(size for axis, size in enumerate(array.shape) if axis not in axes)
    if not sparse and math.prod(shape) > _MOST_CELLS:
        raise ValueError(
            f"The dense result of shape {shape} would have {math.prod(shape):,} cells, and the limit is "
            f"{_MOST_CELLS:,}. Pass sparse=True, which stores only the cells that have entries."
        )


def _require_real(name: str, array: BCOO) -> None:
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} needs values that can be ordered; got {array.dtype}. Take their real part.")


class _Entries(NamedTuple):
    """A flat list of entries, whose coordinates cover the batch and the sparse axes."""

    coords: jax.Array  # [entries, axes]
    data: jax.Array  # [entries, *dense shape]
    stored: jax.Array  # [entries], false for padding


def _entries(array: BCOO, dtype: Any, *, merge: bool) -> _Entries:
    """With `merge`, the first of repeated entries holds their sum, and the rest become padding."""
    shape, n_batch = array.shape[: array.ndim - array.n_dense], array.n_batch
    grid, dense = (*shape[:n_batch], array.nse), array.shape[len(shape) :]
    count = math.prod(grid)
    indices = jnp.broadcast_to(array.indices, (*grid, array.n_sparse)).reshape(count, array.n_sparse)
    if jnp.iinfo(indices.dtype).max > (largest := jnp.iinfo(jnp.result_type(int)).max):
        indices = jnp.minimum(indices, largest)  # or it would turn negative, and count from the end
    batch = jnp.indices(grid).reshape(len(grid), count)[:-1].T
    coords, sizes = jnp.concatenate([batch, indices.astype(int)], axis=1), jnp.array(shape, int)
    coords = jnp.where(coords < 0, coords + sizes, coords)  # as `todense` reads them
    stored = ((coords >= 0) & (coords < sizes)).all(axis=1)
    data = jnp.broadcast_to(array.data, (*grid, *dense)).reshape(count, *dense)
    data = _mask(stored, data.astype(dtype))
    is_boolean = array.dtype == jnp.bool  # its repeats are joined by "or", so even a sum must merge them
    if (merge or is_boolean) and count and not array.unique_indices:
        cell, _ = _sorted_groups(coords, stored, shape, count)
        position = jnp.arange(count)
        stored &= jax.ops.segment_min(position, cell, count)[cell] == position
        data = _mask(stored, _Segments.of(cell, count).sum(data)[cell])
        data = jnp.minimum(data, 1) if is_boolean else data
    return _Entries(coords, data, stored)


def _mask(keep: jax.Array, data: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(keep, range(1, data.ndim)), data, jnp.zeros((), data.dtype))


def _sorted_groups(
    coords: jax.Array, stored: jax.Array, shape: Sequence[int], size: int
) -> tuple[jax.Array, jax.Array]:
    """Numbers the distinct coordinates, and lists `size` of them. It works for shapes of any size."""
    padding = jnp.array([1, *shape])
    keys = jnp.where(stored[:, None], jnp.pad(coords, ((0, 0), (1, 0))), padding)
    keys = jnp.concatenate([keys, padding[None]])  # `unique` needs at least one row
    distinct, group = jnp.unique(keys, axis=0, size=size + 1, fill_value=padding, return_inverse=True)
    return jnp.where(stored, group.ravel()[:-1], size), distinct[:size, 1:]


def _dense_groups(coords: jax.Array, stored: jax.Array, shape: Sequence[int]) -> jax.Array:
    """Numbers the coordinates in row-major order, which needs no sort."""
    strides = jnp.array([math.prod(shape[i + 1 :]) for i in range(len(shape))], int)
    return jnp.where(stored, (coords * strides).sum(axis=1), math.prod(shape))


def _split(array: BCOO, axes: tuple[int, ...]) -> tuple[list[int], tuple[int, ...]]:
    """The coordinates that are kept, and the axes of `_Entries.data` that are reduced."""
    indexed = array.ndim - array.n_dense
    return [a for a in range(indexed) if a not in axes], tuple(a - indexed + 1 for a in axes if a >= indexed)


def _accumulator(dtype: Any) -> Any:
    if jnp.issubdtype(dtype, jnp.inexact):
        return jnp.promote_types(dtype, "float32")
    return jnp.int32 if dtype == jnp.bool else dtype


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _reduce(array: BCOO, is_sum: bool, axes: tuple[int, ...], keepdims: bool, sparse: bool) -> Any:
    dtype = jnp.zeros(0, array.dtype).sum().dtype if is_sum else array.dtype  # narrow integers widen
    coords, data, stored = _entries(array, _accumulator(dtype), merge=not is_sum)
    kept, dense_axes = _split(array, axes)
    coords, shape = coords[:, kept], [array.shape[a] for a in kept]
    if sparse:
        size = min(len(data), math.prod(shape))
        group, indices = _sorted_groups(coords, stored, shape, size)
    else:
        size, group = math.prod(shape), _dense_groups(coords, stored, shape)

    # Reduced dense axes become more entries of one segment, so that all ties get equal shares.
    block = math.prod(data.shape[a] for a in dense_axes)
    data = jnp.moveaxis(data, dense_axes, range(1, len(dense_axes) + 1))
    data = data.reshape(len(data) * block, *data.shape[len(dense_axes) + 1 :])
    group = jnp.repeat(group, block)
    filled = jnp.zeros(size, bool).at[group].set(True, mode="drop")
    longest = math.prod(array.shape[a] for a in axes) if array.unique_indices else None
    result = (
        _Segments.of(group, size, longest).sum(data) if is_sum else jax.ops.segment_max(data, group, size)
    )
    result = _mask(filled, result).astype(dtype)

    full_shape = tuple(1 if a in axes else n for a, n in enumerate(array.shape) if keepdims or a not in axes)
    if not sparse:
        return result.reshape(full_shape)
    if keepdims:
        result = jnp.expand_dims(result, dense_axes)
        zeros = jnp.where(filled, 0, 1)[:, None].repeat(array.ndim - array.n_dense, axis=1)  # 1 is padding
        indices = zeros.at[:, kept].set(indices)
    return BCOO(
        (result, indices), shape=full_shape, indices_sorted=True, unique_indices=bool(indices.shape[1])
    )


@functools.partial(jax.jit, static_argnums=1)
def _softmax(array: BCOO, axes: tuple[int, ...]) -> jax.Array:
    dtype = array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else jnp.result_type(float)
    coords, data, stored = _entries(array, _accumulator(dtype), merge=True)
    kept, dense_axes = _split(array, axes)
    shape = [array.shape[a] for a in kept]
    if (size := math.prod(shape)) <= len(data):
        group = _dense_groups(coords[:, kept], stored, shape)
    else:
        size = len(data)
        group, _ = _sorted_groups(coords[:, kept], stored, shape, size)
    # Padding is in a last group of its own.
    peak = data.max(dense_axes, keepdims=True, initial=-jnp.inf)
    peak = jax.ops.segment_max(jax.lax.stop_gradient(peak), group, size + 1)[group]
    weights = _mask(stored, jnp.exp(data - jnp.where(peak == -jnp.inf, 0, peak)))
    segments = _Segments.of(group, size + 1, longest=math.prod(array.shape[a] for a in axes))
    total = segments.spread(segments.sum(weights.sum(dense_axes, keepdims=True)))
    probabilities = (weights / jnp.where(total == 0, 1, total)).astype(dtype)
    return probabilities.reshape(*array.shape[: array.n_batch], array.nse, *data.shape[1:])
