"""NumPy arrays that stay in the host's memory, or in a file."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np


def beside(table: np.ndarray, shape: tuple[int, ...], dtype: Any, fill: Any = 0) -> np.ndarray:
    """A new array that lies with `table`. Beside a memory map, that is a temporary file in its folder."""
    if folder := _folder_of(table):
        with tempfile.TemporaryFile(dir=folder) as file:
            array: np.ndarray = np.memmap(file, dtype, "w+", shape=shape)  # type: ignore[call-overload]
        vars(array)["folder"] = folder  # the file has no name that would tell
    else:
        array = np.zeros(shape, dtype)
    if fill != 0:  # zeros take no room until they are written
        array[...] = fill
    return array


def _folder_of(array: Any) -> Path | None:
    """The folder of the file that `array` maps, or is a view of."""
    while isinstance(array, np.ndarray):
        if getattr(array, "filename", None):
            return Path(array.filename).parent  # type: ignore[attr-defined]
        if folder := getattr(array, "folder", None):
            return folder
        array = array.base
    return None
