"""Computing on arrays that are sharded over a mesh."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from kfac_jax_port._placement.mapped import axis_names
from kfac_jax_port._trees import PyTree, is_array


def spec_of(array: Any) -> PartitionSpec:
    """The sharding in an array's type. It names explicit mesh axes only."""
    return jax.typeof(array).sharding.spec


def known_spec(array: Any) -> PartitionSpec | None:
    """Returns how an array is sharded over its mesh, or None if it is traced and its type does not say."""
    if isinstance(array, jax.core.Tracer):
        mesh = jax.typeof(array).sharding.mesh
        return spec_of(array) if mesh.explicit_axes and mesh.are_all_axes_explicit else None
    sharding = getattr(array, "sharding", None)
    if isinstance(sharding, NamedSharding):
        return PartitionSpec(*sharding.spec, *[None] * (array.ndim - len(sharding.spec)))
    return (
        PartitionSpec(*[None] * np.ndim(array)) if sharding is None or sharding.is_fully_replicated else None
    )


def check_on_device(name: str, array: Any) -> None:
    if is_array(array) and jax.typeof(array).memory_space == jax.memory.Space.Host:
        raise ValueError(
            f"{name} is in `pinned_host` memory, where XLA would copy all of it on every step. Keep it as a "
            "NumPy array, and use `kfac_jax_port.offload` in place of `jax.jit`."
        )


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

    The results are replicated, unless `specs` says otherwise. That may be a function of their shapes and
    the mesh. `fn` must not close over arrays.
    """
    mesh = mesh_of(args)
    if not mesh.explicit_axes:
        return fn(*args)
    with jax.sharding.use_abstract_mesh(mesh):
        wrapped = functools.partial(jax.sharding.auto_axes, axes=mesh.explicit_axes)
        if callable(specs):
            fn = jax.jit(functools.partial(fn))  # so that it is traced once, and anew for each call
            specs = specs(jax.eval_shape(wrapped(fn, out_sharding=PartitionSpec()), *args), mesh)
        return wrapped(fn, out_sharding=PartitionSpec() if specs is None else specs)(*args)


def shares_of(tree: PyTree, mesh: Any) -> PyTree:
    """Specs that split each array's first axis over all explicit axes, where its length allows."""
    devices = math.prod(mesh.shape[axis] for axis in mesh.explicit_axes)
    split, whole = PartitionSpec(mesh.explicit_axes), PartitionSpec()
    return jax.tree.map(
        lambda x: split if x.shape and x.shape[0] % devices == 0 < x.shape[0] else whole, tree
    )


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
