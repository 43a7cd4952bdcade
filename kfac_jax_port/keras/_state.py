"""K-FAC's state as a list of Keras variables, which describes itself in whatever way Keras stores it."""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import keras
import numpy as np
from keras.src.saving import orbax_util
from keras.src.utils import file_utils

from kfac_jax_port._checkpoints.migrate import migrate
from kfac_jax_port._placement import shards
from kfac_jax_port._trees import PyTree, parts_and_leaves

PREFIX = "kfac_"  # of the variables' names, before their numbers
Shapes = dict[str, list[int]]  # by a variable's name


class State:
    """K-FAC's state. Its structure depends on a batch, so it is empty, or as stored, until the next step."""

    def __init__(self) -> None:
        self.weights: list[keras.Variable] = []  # those that are trained
        self.names: list[str] = []  # their paths. Stored ones stay, as Keras numbers layers anew
        self.variables: list[keras.Variable] = []  # JSON of the names and the leaves' paths; the leaves
        self.structure: Any = None
        self.stored_shapes: Shapes = {}  # of the variables in a checkpoint that Keras is about to read

    def follow(self, weights: Sequence[keras.Variable]) -> None:
        self.weights, self.names = list(weights), unique([weight.path for weight in weights])

    def settle(self, like: PyTree) -> None:
        """Takes on the structure of `like`, and its values unless it has some."""
        if self.variables:
            stored: dict[str, Any] = {}
            header, *leaves = (variable.value for variable in self.variables)
            for (*above, last), leaf in zip(_read(header)["paths"], leaves, strict=True):
                functools.reduce(lambda x, key: x.setdefault(key, {}), above, stored)[last] = leaf
            try:
                like = migrate(stored, like)
            except ValueError as error:
                raise ValueError(
                    "The optimizer's state was made for other layers, options or another kind of loss. "
                    "Compile the model with a new `kfac_jax_port.keras.Optimizer`."
                ) from error
        paths, leaves = zip(*parts_and_leaves(like), strict=True)
        header = np.frombuffer(json.dumps({"names": self.names, "paths": paths}).encode(), np.uint8)
        self.variables, self.structure = _variables([header, *leaves]), jax.tree.structure(like)

    def fits(self, arrays: Sequence[Any]) -> bool:
        """Says whether `arrays` are the variables of a state, and for as many weights as this one."""
        is_ours = len(arrays) and np.dtype(arrays[0].dtype) == np.uint8
        return bool(is_ours) and len(_read(arrays[0])["names"]) == len(self.names)

    def open(self, arrays: Sequence[Any]) -> None:
        """Takes stored values, which the next step fits into its structure."""
        self.names, self.structure, self.stored_shapes = _read(arrays[0])["names"], None, {}
        arrays = [x if shards.spans_processes(x) else np.asarray(x) for x in arrays]
        if keras.distribution.distribution():
            arrays = [shards.to_devices(x, self._sharding_for(x.shape)) for x in arrays]
        self.variables = _variables(arrays)

    def stored_sharding(self, name: str) -> jax.NamedSharding:
        """Returns the sharding with which a checkpoint's variable of that name is to be read."""
        return self._sharding_for(tuple(self.stored_shapes.get(name, ())))

    def _sharding_for(self, shape: tuple[int, ...]) -> jax.NamedSharding:
        """Splits an array like a weight of its shape, or else like the rows of one of its length.

        That keeps a table's state off any one device until the first step gives it its final sharding.
        """
        shardings = [sharding_of(x) for x in self.weights if x.shape == shape]
        shardings += [sharding_of(x, axes=1) for x in self.weights if x.shape[:1] == shape[:1]]
        everywhere = jax.NamedSharding(keras.distribution.distribution().device_mesh.backend_mesh, jax.P())
        return next((x for x in shardings if x and not x.is_fully_replicated), everywhere)

    def value(self) -> PyTree:
        return self.structure.unflatten(variable.value for variable in self.variables[1:])

    def assign(self, state: PyTree) -> None:
        for variable, leaf in zip(self.variables[1:], jax.tree.leaves(state), strict=True):
            variable.assign(leaf)


@jax.tree_util.register_pytree_with_keys_class
class Placing(dict):  # type: ignore[type-arg]
    """A state tree's optimizer variables, which has a sharding for those that do not exist yet.

    Keras restores each array of an Orbax checkpoint with the sharding of `tree.get(key)`. Without one, Orbax
    would look for the devices that stored it.
    """

    def __init__(
        self, variables: dict[str, Any], by_name: Callable[[str], jax.NamedSharding], name: str = ""
    ) -> None:
        super().__init__(variables)
        self._by_name, self._name = by_name, name

    @property
    def sharding(self) -> jax.NamedSharding:
        return self._by_name(self._name)

    def get(self, key: str, default: Any = None) -> Any:
        found = super().get(key, {} if default is None else default)
        return Placing(found, self._by_name, key) if isinstance(found, dict) else found

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.DictKey, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(keys, values, strict=True))


def sharding_of(weight: keras.Variable, axes: int | None = None) -> jax.NamedSharding | None:
    """Returns the sharding of a weight, or of so many of its first axes, if Keras has placed it."""
    layout = getattr(weight._layout, "backend_layout", weight._layout)
    return layout and jax.NamedSharding(layout.mesh, jax.P(*layout.spec[:axes]))


def shapes_in_checkpoint(path: str) -> Shapes:
    """Reads the shapes of the optimizer's variables, if Keras will load `path` onto a mesh with Orbax."""
    if not (keras.distribution.distribution() and orbax_util.is_orbax_checkpoint(path)):
        return {}
    if any(name.isdigit() for name in file_utils.listdir(path)):  # a folder of steps
        path = orbax_util.find_latest_orbax_checkpoint(path)
    stored = orbax_util.build_orbax_abstract_pytree(path).get("optimizer_variables")
    return {parts[-1]: list(leaf.shape) for parts, leaf in parts_and_leaves(stored)}


def _read(header: Any) -> Any:
    return json.loads(shards.to_host(header).tobytes())


def _variables(arrays: Sequence[Any]) -> list[keras.Variable]:
    def variable(index: int, array: Any) -> keras.Variable:
        layout = getattr(array, "sharding", None) if keras.distribution.distribution() else None
        options = {"trainable": False, "autocast": False, "name": f"{PREFIX}{index}", "layout": layout}
        return keras.Variable(array, dtype=array.dtype, **options)

    return [variable(*pair) for pair in enumerate(arrays)]


def unique(paths: Sequence[str]) -> list[str]:
    """Returns a distinct name for each path, as Keras lets weights share one."""
    names: dict[str, None] = {}
    for name in paths:
        while name in names:
            name += "_"
        names[name] = None
    return list(names)
