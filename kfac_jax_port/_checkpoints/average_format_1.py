"""Rewriting the states of `track_average` that commit 431d3fa stored.

They hold the lag of each average behind its parameter, times the total weight, in a unit for each row. The
parameters may not be at hand, so the lags stay as they are, with marks that say so: see `Polynomial`.
"""

import numpy as np

from kfac_jax_port._checkpoints.flat import Flat, Path, Reader, below, without
from kfac_jax_port._rows.average import TrackAverageState

_CLOCK = TrackAverageState._fields[0]


def with_averages_in_format_2(stored: Flat, like: Flat) -> Flat:
    """Returns `stored` with today's state wherever it has an old one and `like` has an average."""
    for root in {path[: path.index(_CLOCK)] for path in like if _CLOCK in path}:
        if below(stored, (*root, "clock")):
            names = {path[0] for path in below(like, (*root, "average_marks"))}
            new = _converted(below(stored, root), names)
            stored = without(stored, root) | {root + path: leaf for path, leaf in new.items()}
    return stored


def _converted(old: Flat, names: set[str]) -> Flat:
    reader = Reader(old)

    def array(*path: str) -> np.ndarray:
        return np.asarray(reader.take(path, path[-1]))

    steps, unit, total = (array("clock", field) for field in ("steps", "unit", "total"))
    clock = {"steps": steps, "unit": unit, "total": total, "last_mark": np.zeros_like(total)}
    run = {"whole_mark": np.zeros_like(total), "end": np.zeros_like(steps), "cursor": np.zeros_like(steps)}
    new: dict[Path, object] = {(_CLOCK, field): leaf for field, leaf in clock.items()}
    new |= {("averages", *path): leaf for path, leaf in below(old, ("lag_sums",)).items()}
    for name in names:
        # A dense update converted all rows to its unit and left `units` alone.
        units, (first_unit, end) = array("lag_units", name), np.moveaxis(array("lag_streaks", name), -1, 0)
        least = np.where(end == steps, first_unit, unit)
        marks = np.zeros((*units.shape, 2), total.dtype)
        marks[steps > 0] = -1  # before the first step there is no lag
        marks[..., 0] = np.maximum(units, np.expand_dims(least, tuple(range(least.ndim, units.ndim))))
        new["average_marks", name] = marks
        new |= {("sparse_runs", name, field): leaf for field, leaf in run.items()}
    return new
