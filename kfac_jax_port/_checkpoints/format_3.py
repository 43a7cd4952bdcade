"""Rewriting a flat state of format 3 as one of today's format that is cut by stack, in its own stacking.

Format 3 kept three numbers for a table's row, and no unit for a layer. It also damped a layer that stood
alone on looked-up rows ten times as much, and did not orthogonalize it.
"""

from typing import Any

import numpy as np

from kfac_jax_port._checkpoints import by_stack
from kfac_jax_port._checkpoints.flat import FORMAT_3, FORMAT_4, Flat, Path, Reader, below, without
from kfac_jax_port._placement import shards
from kfac_jax_port._rules import row_state
from kfac_jax_port._rules.history import BlockHistory

# A row's decayed count was a multiple of a unit that grew on each step, and started again in each era.
# One number held the era of its last visit, times `_VISITS`, plus its visits.
_DECAY, _ERA, _ERAS, _VISITS = 0.99, 2**12, 2**14, 2**10
_SIZES = ("moves", "typical_norm", "refresh_norm", "typical_step")
_OVERDUE = 2**30  # an age that calls for a refresh on the next step


def from_format_3(stored: Flat) -> Flat:
    reader = Reader(stored)
    steps, zeros = (
        int(reader.take(("steps",), "steps")),
        np.zeros_like(shards.to_host(reader.take(("history", "typical_norm"), "history"))),
    )
    stored = without(stored, FORMAT_3) | {FORMAT_4: np.int32(4)}
    # A distance of 1 keeps a layer's unit at 1, as it was.
    stored |= {
        ("history", field): zeros + field.endswith("distance") for field in BlockHistory._field_defaults
    }
    flat = by_stack.cut(stored)
    for path, leaf in list(flat.items()):
        match path:
            case ("stacks", _, "rows", *_):
                flat[path] = shards.map_shards(lambda rows, _: rows_of(*_decoded(rows, steps), steps), leaf)
            case ("stacks", stack, "gram", *_) if not np.any(leaf):  # its steps may have had another size
                flat |= {("histories", stack, x): np.zeros_like(flat["histories", stack, x]) for x in _SIZES}
                flat["histories", stack, "age"] = np.full_like(flat["histories", stack, "age"], _OVERDUE)
    return flat


def _decoded(rows: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's decayed count after `steps`, its visits, and its gradients' relative size."""
    count, both, size = rows.T
    eras, visits = np.divmod(both, _VISITS)
    idle = steps % _ERA + _ERA * ((steps // _ERA - eras.astype(np.int64)) % _ERAS)
    return (count * _DECAY**idle).astype(rows.dtype), visits, size


def rows_of(recent: np.ndarray, visits: np.ndarray, size: np.ndarray, steps: int) -> np.ndarray:
    """Today's `Row`s. A row counts as having been looked up at its recent pace for all of the run."""
    count = np.maximum(recent * steps * (1 - _DECAY) / (1 - _DECAY ** max(steps, 1)), visits)
    moved = [np.zeros_like(recent)] * row_state.MOVED_COLUMNS
    return np.stack([count, size, *moved], axis=1, dtype=recent.dtype, casting="unsafe")


def with_empty_tally(stored: Flat, like: Flat, root: Path) -> Flat:
    """Inside `accumulate`, forgets the statistics of an unfinished step. The running average stands in."""
    for field in ("statistics", "measured") if root else ():
        place = (*root[:-1], "tally", field)
        fresh: dict[Path, Any] = {
            place + path: shards.blank(x.shape, x.dtype) for path, x in below(like, place).items()
        }
        if fresh and below(stored, place):
            stored = without(stored, place) | fresh
    return stored
