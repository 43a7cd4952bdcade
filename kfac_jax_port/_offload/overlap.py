"""Finding NumPy arrays that share their memory, or a part of a file."""

import contextlib
import mmap
import os
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np


class _Span(NamedTuple):
    start: int
    stop: int
    place: int  # of its array


def overlaps(arrays: Sequence[np.ndarray]) -> dict[int, int]:
    """For the place of each array that a write to another would change, or the reverse, that one's place."""
    if len({id(array) for array in arrays if array.flags.owndata}) == len(arrays):
        return {}
    maps, found = [_map_of(array) for array in arrays], dict[int, int]()
    spaces: dict[Hashable, list[_Span]] = {None: []}  # the memory, and each file
    for place, (array, source) in enumerate(zip(arrays, maps, strict=True)):
        start, stop = np.lib.array_utils.byte_bounds(array)
        spaces[None].append(_Span(start, stop, place))
        if source is not None:
            shift = source.offset - source.ctypes.data
            spaces.setdefault(_identity(source), []).append(_Span(start + shift, stop + shift, place))
    for file, spans in spaces.items():
        for a, b in _meeting(spans):
            if file is None:  # slices of columns interleave, and may share nothing
                shares = np.shares_memory(arrays[a], arrays[b])
            else:
                shares = maps[a] is not maps[b] and (_writes_file(maps[a]) or _writes_file(maps[b]))
            if shares:
                found |= {a: b, b: a}
    return found


def _meeting(spans: Sequence[_Span]) -> Iterator[tuple[int, int]]:
    open_spans: list[_Span] = []
    for span in sorted(spans):
        open_spans = [other for other in open_spans if other.stop > span.start]
        yield from ((other.place, span.place) for other in open_spans)
        open_spans.append(span)


def _map_of(array: np.ndarray) -> np.memmap | None:
    """The memory map of a named file that `array` is, or is a view of."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_map = isinstance(array.base, mmap.mmap)
    return array if is_map and isinstance(array, np.memmap) and array.filename else None


def _identity(source: np.memmap) -> Hashable:
    """The same for all names of a file."""
    with contextlib.suppress(OSError):  # it was deleted or moved
        status = os.stat(str(source.filename))
        return status.st_dev, status.st_ino
    return str(source.filename)


def _writes_file(source: np.memmap | None) -> bool:
    return source is not None and source.mode in ("r+", "w+")
