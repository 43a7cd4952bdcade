"""Names for the leaves of a parameter tree, and a split of any tree into arrays and the rest."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

PyTree = Any
Leaves = dict[str, Any]  # by name
_IsLeaf = Callable[[Any], bool] | None


def parts_and_leaves(tree: PyTree, is_leaf: _IsLeaf = None) -> list[tuple[tuple[str, ...], Any]]:
    """Each leaf with its path in words. Flax's boxes are left out, so boxed and bare ones share names."""
    boxes = set()

    def visit(path: Any, node: Any) -> bool:
        if is_box(node):
            boxes.add(path)
        return bool(is_leaf and is_leaf(node))

    found = []
    for path, leaf in jax.tree.leaves_with_path(tree, visit, is_leaf_takes_path=True):
        while path and path[:-1] in boxes:
            path = path[:-1]
        found.append((tuple(jax.tree_util.keystr((key,), simple=True) for key in path), leaf))
    return found


def name_of(parts: Sequence[str]) -> str:
    return "/".join(parts) or "params"


def named(tree: PyTree, is_leaf: _IsLeaf = None) -> dict[str, Any]:
    """The leaves of `tree` by name, in flattening order."""
    leaves: dict[str, Any] = {}
    for parts, leaf in parts_and_leaves(tree, is_leaf):
        if (name := name_of(parts)) in leaves:
            raise ValueError(
                f"Two parameters have the path {name!r}, and the optimizer keeps its state by path. "
                "Rename one of them."
            )
        leaves[name] = leaf
    return leaves


def replace(tree: PyTree, leaves: dict[str, Any], is_leaf: _IsLeaf = None) -> PyTree:
    """`tree` with the named leaves replaced."""
    new = [leaves.get(name_of(parts), old) for parts, old in parts_and_leaves(tree, is_leaf)]
    return jax.tree.unflatten(jax.tree.structure(tree, is_leaf), new)


def for_params(option: Any, params: PyTree) -> PyTree:
    """An option that is a tree, or a function that gives one. An Equinox module is a callable tree."""
    is_function = (
        callable(option) and not isinstance(option, Mapping) and all(map(callable, jax.tree.leaves(option)))
    )
    return option(params) if is_function else option


def by_path(tree: PyTree) -> Leaves:
    """The leaves of an option's tree. The root's path is empty, and a key may be a whole path."""
    return {"/".join(parts): leaf for parts, leaf in parts_and_leaves(tree)}


def by_prefix(option: str, tree: PyTree, params: PyTree, required: Iterable[str] = ()) -> Leaves:
    """The leaf of `tree` at or above each parameter. A key may be a whole path, and the longest decides.

    A key may also name a part of `params` that holds no parameter, such as an empty dict or None.
    """
    leaves, names = by_path(tree), named(params)
    above = {name: _prefixes(name) for name in names}
    if unknown := leaves.keys() - {path for paths in above.values() for path in paths} - {""}:
        ends = (name_of(parts) for parts, _ in parts_and_leaves(params, _has_no_children))
        unknown -= {path for name in ends for path in _prefixes(name)}
    if unknown:
        raise ValueError(
            f"`{option}` names {min(unknown)!r}, but no parameter has that path. The paths are {list(names)}."
        )
    found = {name: leaves[path] for name, paths in above.items() for path in paths if path in leaves}
    if missing := [name for name in required if name not in found]:
        raise ValueError(
            f"`{option}` has nothing for {missing[:5]}. Give a tree like the parameters, or a prefix of it."
        )
    return found


def _prefixes(name: str) -> list[str]:
    """The paths from the root down to `name`."""
    return ["", *itertools.accumulate(name.split("/"), "{}/{}".format)]


def _has_no_children(node: Any) -> bool:
    return all(child is node for child in jax.tree.leaves(node, lambda child: child is not node))


def is_box(node: Any) -> bool:
    """Whether `node` is one of Flax's, which hold one array beside its metadata, as the field `value`."""
    if not (hasattr(type(node), "unbox") or hasattr(type(node), "get_metadata")):  # linen's and NNX's
        return False
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return [path for path, _ in children] == [(jax.tree_util.GetAttrKey("value"),)]


def only(tree: PyTree, leaves: Leaves) -> PyTree:
    """`tree` with the named leaves replaced, and None in place of the others and their boxes."""
    others = {name: None for name in named(tree, is_box) if name not in leaves}
    return replace(replace(tree, others, is_box), leaves)


def shapes_of(leaves: Leaves) -> dict[str, tuple[int, ...]]:
    return {name: getattr(x, "shape", ()) for name, x in leaves.items() if is_array(x) or hasattr(x, "shape")}


def is_placeholder(params: PyTree) -> bool:
    """`optax.tree.map_params` calls `init` on a node with no leaves, to see where that ends up."""
    return not (isinstance(params, Collection | None) or jax.tree.leaves(params, lambda x: x is not params))


def is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct | float)


def crosses_jit(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.Ref)


def is_trainable(leaf: Any) -> bool:
    """Whether `leaf` has a gradient: floating point, and not empty."""
    return is_array(leaf) and jnp.issubdtype(jax.typeof(leaf).dtype, jnp.floating) and 0 not in np.shape(leaf)


def strongly_typed(params: PyTree) -> PyTree:
    """`params` with the types that a step returns: `optax.apply_updates` drops a weak one, as of `jnp.full`.

    A state that is made from these keeps its types, so it gives a step no cause to compile twice.
    """

    def strong(leaf: Any) -> Any:
        is_weak = isinstance(leaf, jax.Array | float) and jax.typeof(leaf).weak_type
        return jnp.asarray(leaf, jax.typeof(leaf).dtype) if is_weak else leaf

    return jax.tree.map(strong, params)


def working_dtype(*dtypes: Any) -> np.dtype:
    """The type for statistics on values of `dtypes`: float32 at least."""
    return jnp.result_type(jnp.float32, *(dtype for dtype in dtypes if jnp.dtype(dtype).itemsize > 2))


class _Text:
    """Stands for an array of strings, objects or dates, which JAX cannot trace and a loss may well ignore."""

    def __repr__(self) -> str:
        return (
            "The loss reads an array of strings, objects or dates, which JAX cannot trace. "
            "Turn that column into numbers first."
        )

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(repr(self))

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(repr(self))

    __array__ = __getitem__ = __iter__ = __len__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def _is_text(leaf: Any) -> bool:
    return isinstance(leaf, _Text) or getattr(getattr(leaf, "dtype", None), "kind", "") in tuple("OSUTMm")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Split:
    """A tree that can cross `jit` although it holds strings, flags or functions."""

    arrays: Sequence[Any]
    others: tuple[tuple[int, Any], ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, tree: PyTree, is_traced: Callable[[Any], bool] = crosses_jit) -> "Split":
        leaves, structure = jax.tree.flatten(tree)
        leaves = [_Text if _is_text(leaf) else leaf for leaf in leaves]  # the type, as `jit` compares these
        others = tuple((index, leaf) for index, leaf in enumerate(leaves) if not is_traced(leaf))
        return cls([leaf for leaf in leaves if is_traced(leaf)], others, structure)

    def join(self, arrays: Sequence[Any] | None = None) -> PyTree:
        leaves = list(self.arrays if arrays is None else arrays)
        for index, leaf in self.others:
            leaves.insert(index, _Text() if leaf is _Text else leaf)
        return self.structure.unflatten(leaves)
