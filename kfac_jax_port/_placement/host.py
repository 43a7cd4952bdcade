"""NumPy arrays that stay in the host's memory, or in a file."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np


def beside(table: np.ndarray, shape: tuple[int, ...], dtype: Any, fill: Any = 0) -> np.ndarray:
    """A new array that lies with `table`. Beside a memory map, that is a temporary file in its folder."""
    source: Any = table
    while isinstance(source, np.ndarray) and not getattr(source, "filename", None):
        source = source.base
    if isinstance(source, np.memmap):
        with tempfile.TemporaryFile(dir=Path(str(source.filename)).parent) as file:
            array: np.ndarray = np.memmap(file, dtype, "w+", shape=shape)  # type: ignore[call-overload]
    else:
        array = np.zeros(shape, dtype)
    if fill != 0:  # zeros take no room until they are written
        array[...] = fill
    return array
