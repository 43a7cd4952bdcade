"""Making a state that lies where its parameters do."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kfac_jax_port._placement.shards import blank
from kfac_jax_port._trees import PyTree

_LARGE = 2**24  # entries, which take about as long to copy as to compile for


def _sharding(leaf: Any) -> NamedSharding | None:
    """The sharding of an array that is not traced."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(getattr(leaf, "sharding", None), NamedSharding):
        return None
    return leaf.sharding


def _sharded_by_compiler(leaf: Any) -> bool:
    mesh = jax.typeof(leaf).sharding.mesh
    return isinstance(leaf, jax.core.Tracer) and mesh.size > 1 and mesh.are_all_axes_auto


def zeros_like(leaf: Any, dtype: Any) -> jax.Array:
    """Zeros that are sharded like `leaf`."""
    if sharding := _sharding(leaf):
        return jnp.zeros(leaf.shape, dtype, device=sharding)
    if _sharded_by_compiler(leaf):
        # The sharding is not in the type, but what is computed from it inherits it. The compiler would
        # replace an integer times 0 by a constant.
        return (abs(jnp.nan_to_num(leaf.astype(jnp.float32))) * 0).astype(dtype)
    is_placed = isinstance(leaf, jax.core.Tracer) or getattr(leaf, "committed", False)
    return jnp.zeros_like(leaf, dtype) if is_placed else _zeros(np.shape(leaf), dtype)


def row_zeros(table: Any, shape: tuple[int, ...], dtype: Any, on_first_axis: bool) -> jax.Array:
    """Zeros for each row of a table, sharded like the rows if those are its first axis."""
    sharding = _sharding(table) or jax.typeof(table).sharding
    rows = NamedSharding(sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:on_first_axis]))
    if _sharding(table):
        return jnp.zeros(shape, dtype, device=rows)
    if sharding.mesh.explicit_axes:
        return jnp.zeros(shape, dtype, out_sharding=rows)
    if on_first_axis and _sharded_by_compiler(table):
        return jax.lax.broadcast_in_dim(
            zeros_like(table[(slice(None), *[0] * (table.ndim - 1))], dtype), shape, [0]
        )
    return _zeros(shape, dtype)


def replicate_unplaced(tree: PyTree, like: PyTree) -> PyTree:
    """Puts on the mesh of `like` what is on none. A state that starts there lets the step compile once."""
    if not (placed := next(filter(None, map(_sharding, jax.tree.leaves(like))), None)):
        return tree
    everywhere = NamedSharding(placed.mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.core.Tracer) or _sharding(x) else jax.device_put(x, everywhere), tree
    )


def is_eager() -> bool:
    return not isinstance(jax.device_put(np.int8(0)), jax.core.Tracer)


def on_device(leaf: Any) -> jax.Array:
    """Copying an array of NumPy's compiles nothing. But a broadcast is made in place, if large or traced."""
    if isinstance(leaf, jax.Array):
        return leaf
    if 0 in leaf.strides and (leaf.size > _LARGE or not is_eager()):
        return jnp.broadcast_to(leaf[tuple(slice(None if step else 1) for step in leaf.strides)], leaf.shape)
    return jax.device_put(np.array(leaf))


def _zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return on_device(blank(shape, dtype))
