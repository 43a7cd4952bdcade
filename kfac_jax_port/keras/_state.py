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
    """Its structure depends on a batch. So it is empty, or as it was stored, until the next step."""

    def __init__(self) -> None:
        self.names: list[str] = []  # of the trained weights. Stored ones stay, as Keras numbers layers anew
        self.variables: list[keras.Variable] = []  # JSON of the names and the leaves' paths; the leaves
        self.structure: Any = None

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
        """Whether they are the variables of a state, and for as many weights as this one."""
        is_ours = len(arrays) and np.asarray(arrays[0]).dtype == np.uint8
        return bool(is_ours) and len(_read(arrays[0])["names"]) == len(self.names)

    def open(self, arrays: Sequence[Any]) -> None:
        self.names, self.structure = _read(arrays[0])["names"], None
        self.variables = _variables([np.asarray(array) for array in arrays])

    def value(self) -> PyTree:
        return self.structure.unflatten(variable.value for variable in self.variables[1:])

    def assign(self, state: PyTree) -> None:
        for variable, leaf in zip(self.variables[1:], jax.tree.leaves(state), strict=True):
            variable.assign(leaf)


def _read(header: Any) -> Any:
    return json.loads(np.asarray(header).tobytes())


def _variables(arrays: Sequence[Any]) -> list[keras.Variable]:
    def variable(index: int, array: Any) -> keras.Variable:
        layout = getattr(array, "sharding", None) if keras.distribution.distribution() else None
        options = {"trainable": False, "autocast": False, "name": f"{PREFIX}{index}", "layout": layout}
        return keras.Variable(array, dtype=array.dtype, **options)

    return [variable(*pair) for pair in enumerate(arrays)]


def unique(paths: Sequence[str]) -> list[str]:
    """Keras lets weights share a path. K-FAC keeps its state by name."""
    names: dict[str, None] = {}
    for name in paths:
        while name in names:
            name += "_"
        names[name] = None
    return list(names)
