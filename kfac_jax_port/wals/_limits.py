"""The largest sizes that WALS takes. Past them it refuses before it allocates anything."""

import math
import os
import sys
from pathlib import Path
from typing import Any

from ._inputs import count

MOST_LINES = MOST_ENTRIES = 2**30  # ids and offsets have 32 bits
MOST_RANK, MOST_CHUNK, MOST_STEPS = 2**14, 2**24, 2**30
RENUMBER = "If the ids are raw, number them from 0 with np.unique(ids, return_inverse=True)."


def at_most(name: str, value: Any, least: int, most: int, remedy: str) -> int:
    """`value` as a Python integer in this range."""
    if (number := count(name, value, least)) > most:
        raise ValueError(f"{name} is {number:,}, and the limit is {most:,}. {remedy}")
    return number


def checked_rank(rank: Any) -> int:
    remedy = "Each solve holds matrices of rank × rank; ranks of 32 to 512 are usual."
    return at_most("rank", rank, 1, MOST_RANK, remedy)


def check_lines(name: str, shape: tuple[int, ...]) -> None:
    if max(shape) > MOST_LINES:
        raise ValueError(
            f"{name} has {shape[0]:,} rows and {shape[1]:,} columns, and the limit is {MOST_LINES:,} of "
            f"each. {RENUMBER}"
        )


def check_memory(what: str, size: int, remedy: str) -> None:
    """Refuses `size` bytes that could not fit even if no other process ran."""
    if size > 2**28 and size > (memory := _memory()):
        raise ValueError(
            f"{what} would take {size / 1e9:,.1f} GB, and this process can get {memory / 1e9:,.1f} GB. "
            f"{remedy}"
        )


def _memory() -> float:
    """The machine's, or what its container or `ulimit -v` leaves."""
    if sys.platform == "win32":
        return math.inf
    import resource

    page, cap = resource.getpagesize(), resource.getrlimit(resource.RLIMIT_AS)[0]
    left = math.inf if cap == resource.RLIM_INFINITY else cap - page * _number_in("/proc/self/statm", 0)
    return min(page * os.sysconf("SC_PHYS_PAGES"), _number_in("/sys/fs/cgroup/memory.max", math.inf), left)


def _number_in(path: str, default: float) -> float:
    try:
        return int(Path(path).read_text().split()[0])
    except (OSError, ValueError):  # not Linux, or "max"
        return default
