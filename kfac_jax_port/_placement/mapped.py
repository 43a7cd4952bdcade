"""Values inside `shard_map`, `pmap` or `vmap`, which may differ along a mapped axis."""

from collections.abc import Hashable
from typing import Any

import jax

from kfac_jax_port._trees import PyTree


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
