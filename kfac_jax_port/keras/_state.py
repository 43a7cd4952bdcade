"""K-FAC's state as Keras variables, and in Keras's files."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import jax
import keras
import numpy as np

from kfac_jax_port._checkpoints.migrate import migrate
from kfac_jax_port._trees import PyTree, parts_and_leaves

HEADER = "kfac"


class State:
    """Its structure depends on a batch. So it is empty, or as a file had it, until the next step."""

    def __init__(self) -> None:
        self.names: list[str] = []  # of the trained weights. A file's stay, as Keras numbers layers anew
        self.variables: list[keras.Variable] = []
        self.paths: list[Sequence[str]] = []
        self.structure: Any = None

    def settle(self, like: PyTree) -> None:
        """Takes on the structure of `like`, and its values unless a file gave some."""
        if self.variables:
            stored: dict[str, Any] = {}
            for (*above, last), variable in zip(self.paths, self.variables, strict=True):
                functools.reduce(lambda x, key: x.setdefault(key, {}), above, stored)[last] = variable.value
            like = migrate(stored, like)
        paths, leaves = zip(*parts_and_leaves(like), strict=True)
        self.paths, self.structure = list(paths), jax.tree.structure(like)
        self.variables = [variable_of(leaf, f"kfac_{index}") for index, leaf in enumerate(leaves)]

    def value(self) -> PyTree:
        return self.structure.unflatten(variable.value for variable in self.variables)

    def assign(self, state: PyTree) -> None:
        for variable, leaf in zip(self.variables, jax.tree.leaves(state), strict=True):
            variable.assign(leaf)

    def header(self) -> np.ndarray:
        """What a file needs beside the variables' values."""
        return np.frombuffer(json.dumps({"names": self.names, "paths": self.paths}).encode(), np.uint8)

    def fits(self, header: Any, leaves: int) -> bool:
        """Whether a file with that header, and so many leaves, is of as many weights and the same options."""
        found = json.loads(np.asarray(header).tobytes())
        return (len(found["names"]), len(found["paths"])) == (len(self.names), leaves)

    def open(self, header: Any, leaves: Sequence[Any]) -> None:
        found = json.loads(np.asarray(header).tobytes())
        self.names, self.paths, self.structure = found["names"], found["paths"], None
        self.variables = [variable_of(np.asarray(leaf), f"kfac_{index}") for index, leaf in enumerate(leaves)]


def variable_of(value: Any, name: str) -> keras.Variable:
    layout = getattr(value, "sharding", None) if keras.distribution.distribution() else None
    return keras.Variable(value, dtype=value.dtype, trainable=False, autocast=False, name=name, layout=layout)


def unique(paths: Sequence[str]) -> list[str]:
    """Keras lets weights share a path. K-FAC keeps its state by name."""
    names: dict[str, None] = {}
    for name in paths:
        while name in names:
            name += "_"
        names[name] = None
    return list(names)
