"""Computing on arrays wherever they lie: sharded over a mesh, inside `shard_map`, or in host memory."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import compute_on
from jax.sharding import NamedSharding, PartitionSpec

from kfac_jax_port._trees import PyTree, is_array


def spec_of(array: Any) -> PartitionSpec:
    """The sharding in an array's type. It names explicit mesh axes only."""
    return jax.typeof(array).sharding.spec


def row_shards(sharding: NamedSharding) -> int:
    """Into how many parts the sharding cuts a table's rows."""
    if not isinstance(sharding, NamedSharding):
        raise TypeError(f"`sharding` is {sharding!r}. Pass the table's `jax.NamedSharding`.")
    return math.prod(sharding.mesh.shape[axis] for axis in axis_names(next(iter(sharding.spec), None)))


def may_be_sharded(table: jax.Array) -> bool:
    """A tracer does not show the `in_shardings` of its `jit`, so only a lone device rules sharding out."""
    return jax.device_count() > 1 or jax.typeof(table).sharding.mesh.size > 1


def mesh_of(tree: PyTree) -> Any:
    meshes = (jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(tree))
    return next((mesh for mesh in meshes if not mesh.empty), jax.sharding.get_abstract_mesh())


def auto_sharded(fn: Callable[..., Any], *args: PyTree, specs: PyTree = None) -> Any:
    """`fn(*args)`, with the compiler choosing the shardings inside even on an explicit mesh.

    The results are replicated, unless `specs` says otherwise. `fn` must not close over arrays.
    """
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        specs = PartitionSpec() if specs is None else specs
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=specs)(*args)


def batch_splits(batch: PyTree, params: PyTree) -> Iterator[PyTree]:
    """The batch's shapes, split over each explicit axis of the parameters' mesh in turn, and over all."""
    mesh = mesh_of([leaf for leaf in jax.tree.leaves(params) if is_array(leaf)])

    def split(axes: tuple[str, ...], leaf: Any) -> Any:
        devices = math.prod(mesh.shape[axis] for axis in axes)
        if not getattr(leaf, "shape", ()) or leaf.shape[0] % devices:
            return leaf
        return jax.ShapeDtypeStruct(
            leaf.shape, jax.typeof(leaf).dtype, sharding=NamedSharding(mesh, PartitionSpec(axes))
        )

    for axes in dict.fromkeys([*((axis,) for axis in mesh.explicit_axes), mesh.explicit_axes]):
        if axes:
            yield jax.tree.map(functools.partial(split, axes), batch)


def replicate(array: jax.Array) -> jax.Array:
    """Puts a batch-sized array on every device, so that the compiler never moves a table to meet it."""
    mesh = jax.typeof(array).sharding.mesh
    if mesh.explicit_axes:
        array = jax.sharding.reshard(array, NamedSharding(mesh, PartitionSpec()))
    if mesh.auto_axes and not mesh.explicit_axes and isinstance(array, jax.core.Tracer):
        array = jax.lax.with_sharding_constraint(array, NamedSharding(mesh, PartitionSpec()))
    return array


def on_host(array: Any) -> bool:
    return jax.typeof(array).memory_space == jax.memory.Space.Host


def fetched(array: Any) -> Any:
    return jax.device_put(array, jax.memory.Space.Device) if on_host(array) else array


def in_memory_of(table: jax.Array, fn: Callable[..., jax.Array], *args: Any, fetch: bool) -> jax.Array:
    """`fn(table, *args)` in the table's memory. With `fetch`, the result comes to the device."""
    if not on_host(table):
        return fn(table, *args)
    host = jax.memory.Space.Host
    decorator: Any = getattr(compute_on, "compute_on2", compute_on.compute_on)  # renamed after JAX 0.10
    run = decorator(fn, compute_type="device_host", out_memory_spaces=host)
    result = jax.jit(run)(table, *jax.device_put(args, host))
    return jax.device_put(result, jax.memory.Space.Device) if fetch else result


def _sharding(leaf: Any) -> NamedSharding | None:
    """The sharding of an array that is not traced, in device memory."""
    if isinstance(leaf, jax.core.Tracer) or not isinstance(getattr(leaf, "sharding", None), NamedSharding):
        return None
    return NamedSharding(leaf.sharding.mesh, leaf.sharding.spec)


def _sharded_by_compiler(leaf: Any) -> bool:
    mesh = jax.typeof(leaf).sharding.mesh
    return (
        isinstance(leaf, jax.core.Tracer) and mesh.size > 1 and mesh.are_all_axes_auto and not on_host(leaf)
    )


def zeros_like(leaf: Any, dtype: Any) -> jax.Array:
    """Zeros that are sharded like `leaf`, on the device even if it is on the host."""
    if sharding := _sharding(leaf):
        return jnp.zeros(leaf.shape, dtype, device=sharding)
    if _sharded_by_compiler(
        leaf
    ):  # the sharding is not in the type, but what is computed from it inherits it
        return abs(jnp.nan_to_num(leaf.astype(dtype))) * 0
    return jnp.zeros_like(leaf, dtype)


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
    return jnp.zeros(shape, dtype)


def replicate_unplaced(tree: PyTree, like: PyTree) -> PyTree:
    """Puts on the mesh of `like` what is on none. A state that starts there lets the step compile once."""
    if not (placed := next(filter(None, map(_sharding, jax.tree.leaves(like))), None)):
        return tree
    everywhere = NamedSharding(placed.mesh, PartitionSpec())
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.core.Tracer) or _sharding(x) else jax.device_put(x, everywhere), tree
    )


def varying_axes(value: Any) -> frozenset[Hashable]:
    """The `shard_map` axes over which a value may differ."""
    return jax.typeof(value).manual_axis_type.varying


def axis_names(axis_name: Hashable | None) -> tuple[Hashable, ...]:
    return () if axis_name is None else axis_name if isinstance(axis_name, tuple) else (axis_name,)


def tracks_variance(axis_name: Hashable) -> bool:
    """False under `check_vma=False` and `vmap`, where types do not say what differs between devices."""
    return bool(varying_axes(jax.lax.axis_index(axis_name)))


def untracked_axes() -> list[Hashable]:
    """The mapped axes of which types say nothing. An unnamed `pmap` has none, as no collective can use it."""
    mesh = jax.sharding.get_abstract_mesh()
    named = (axis for axis in mesh.manual_axes if axis != "_internal_pmap_axis_name" and mesh.shape[axis] > 1)
    return [axis for axis in named if not tracks_variance(axis)]


def _differs(value: Any, axis_name: Hashable | None) -> bool:
    if axis_name is None:
        return False
    return not tracks_variance(axis_name) or not varying_axes(value).isdisjoint(axis_names(axis_name))


def sum_across(tree: PyTree, axis_name: Hashable | None) -> PyTree:
    """Sums over a mapped axis the leaves that differ along it. The others are totals already."""
    return jax.tree.map(lambda x: jax.lax.psum(x, axis_name) if _differs(x, axis_name) else x, tree)


def concatenate_across(tree: PyTree, axis_name: Hashable | None, like: Any) -> PyTree:
    """Joins the devices' parts of each array, if `like` shows that each device has a part of its own."""
    if not _differs(like, axis_name):
        return tree
    if not tracks_variance(axis_name):
        return jax.lax.all_gather(tree, axis_name, tiled=True)
    tree = jax.tree.map(lambda x: x if varying_axes(x) else jax.lax.pcast(x, axis_name, to="varying"), tree)
    return jax.lax.all_gather(tree, axis_name, tiled=True, to="invarying")


def share_of_mean(loss: jax.Array, axis_name: Hashable | None) -> Any:
    """The factor that makes the devices' gradients of `loss` add up to the gradient of their mean."""
    return 1 / jax.lax.axis_size(axis_name) if _differs(loss, axis_name) else 1.0
