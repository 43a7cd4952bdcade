"""Names for the leaves of a parameter tree, and a split of any tree into arrays and the rest."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Leaves = dict[str, Any]  # by name


def path_parts(path: Sequence[Any]) -> tuple[str, ...]:
    """A key path in words. Flax's boxes are left out, so boxed and bare parameters share names."""
    parts = list(path)
    while parts and isinstance(parts[-1], jax.tree_util.GetAttrKey) and parts[-1].name == "value":
        parts.pop()
    return tuple(jax.tree_util.keystr((part,), simple=True) for part in parts)


def path_name(path: Sequence[Any]) -> str:
    return "/".join(path_parts(path)) or "params"


def named(tree: PyTree, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """The leaves of `tree` by name, in flattening order."""
    leaves: dict[str, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        name = path_name(path)
        if name in leaves:
            raise ValueError(
                f"Two parameters have the path {name!r}, and the optimizer keeps its state by path. "
                "Rename one of them."
            )
        leaves[name] = leaf
    return leaves


def replace(tree: PyTree, leaves: dict[str, Any], is_leaf: Callable[[Any], bool] | None = None) -> PyTree:
    """`tree` with the named leaves replaced."""
    return jax.tree.map_with_path(lambda path, old: leaves.get(path_name(path), old), tree, is_leaf=is_leaf)


def concatenated(trees: Iterable[PyTree]) -> PyTree:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), *trees)


def is_box(node: Any) -> bool:
    """Whether `node` is one of Flax's, which hold one array beside its metadata."""
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return [path for path, _ in children] == [(jax.tree_util.GetAttrKey("value"),)]


def only(tree: PyTree, leaves: Leaves) -> PyTree:
    """`tree` with the named leaves replaced, and None in place of the others and their boxes."""
    kept = jax.tree.map_with_path(lambda at, x: x if path_name(at) in leaves else None, tree, is_leaf=is_box)
    return replace(kept, leaves)


def shapes_of(leaves: Leaves) -> dict[str, tuple[int, ...]]:
    return {name: getattr(x, "shape", ()) for name, x in leaves.items() if is_array(x) or hasattr(x, "shape")}


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | float)


def is_trainable(leaf: Any) -> bool:
    """Whether `leaf` has a gradient: floating point, and not empty."""
    return is_array(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) and 0 not in np.shape(leaf)


def working_dtype(*dtypes: Any) -> np.dtype:
    """The type for statistics on values of `dtypes`: float32 at least."""
    return jnp.result_type(jnp.float32, *dtypes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A tree that can cross `jit` although it holds strings, flags or functions."""

    arrays: list[Any]
    others: tuple[tuple[int, Any], ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, is_traced: Callable[[Any], bool] = is_array) -> "Split":
        leaves, structure = jax.tree.flatten(tree)
        others = tuple((index, leaf) for index, leaf in enumerate(leaves) if not is_traced(leaf))
        return cls([leaf for leaf in leaves if is_traced(leaf)], others, structure)

    def join(self, arrays: Sequence[Any] | None = None) -> PyTree:
        leaves = list(self.arrays if arrays is None else arrays)
        for index, leaf in self.others:
            leaves.insert(index, leaf)
        return self.structure.unflatten(leaves)
