"""K-FAC's state as a list of Keras variables, which describes itself in whatever way Keras stores it."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from kfac_jax_port._checkpoints.migrate import migrate
from kfac_jax_port._trees import PyTree, parts_and_leaves

PREFIX = "kfac_"  # of the variables' names, before their numbers


class State:
    """K-FAC's state. Its structure depends on a batch, so it is empty, or as stored, until the next step."""

    def __init__(self) -> None:
        self.weights: list[keras.Variable] = []  # those that are trained
        self.names: list[str] = []  # their paths. Stored ones stay, as Keras numbers layers anew
        self.variables: list[keras.Variable] = []  # JSON of the names and the leaves' paths; the leaves
        self.structure: Any = None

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
        self.names, self.structure = _read(arrays[0])["names"], None
        self.variables = _variables([x if _spans_processes(x) else np.asarray(x) for x in arrays])

    def value(self) -> PyTree:
        return self.structure.unflatten(variable.value for variable in self.variables[1:])

    def assign(self, state: PyTree) -> None:
        for variable, leaf in zip(self.variables[1:], jax.tree.leaves(state), strict=True):
            variable.assign(leaf)


@jax.tree_util.register_pytree_with_keys_class
class Placing(dict):  # type: ignore[type-arg]
    """A state tree's optimizer variables, which has a sharding for those that do not exist yet.

    Keras restores each array of an Orbax checkpoint with the sharding of `tree.get(key)`. Without one, Orbax
    would look for the devices that stored it. The first step gives each array its final sharding.
    """

    def __init__(self, variables: dict[str, Any], sharding: jax.sharding.Sharding) -> None:
        super().__init__(variables)
        self.sharding = sharding

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, Placing({}, self.sharding) if default is None else default)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[jax.tree_util.DictKey, Any]], tuple[str, ...]]:
        return [(jax.tree_util.DictKey(key), value) for key, value in self.items()], tuple(self)

    @classmethod
    def tree_unflatten(cls, keys: tuple[str, ...], values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(keys, values, strict=True))


def _spans_processes(array: Any) -> bool:
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def _read(header: Any) -> Any:
    return json.loads(np.asarray(header).tobytes())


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
