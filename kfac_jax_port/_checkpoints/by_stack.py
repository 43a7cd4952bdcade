"""A state with its buckets and flat vectors cut into each stack's own arrays, and put together again.

In that form a block's arrays have the same paths whatever the other blocks are.
"""

from typing import Any

import jax
import numpy as np

from kfac_jax_port._checkpoints.flat import Flat, Path, Reader, below, index_of
from kfac_jax_port._factors.buckets import Layout
from kfac_jax_port._factors.declared import Inverses
from kfac_jax_port._optimizer.state import layouts
from kfac_jax_port._placement import shards
from kfac_jax_port._rules.history import BlockHistory

_JOINED = ("places", "history", "statistics", "inverses")


def cut(state: Flat) -> Flat:
    """Where `state` has only shapes, its joined arrays count as zeros."""
    reader = Reader(state)

    def array(*path: str) -> np.ndarray:
        found = reader.take(path, path[0])
        return (
            np.zeros(found.shape, found.dtype)
            if isinstance(found, jax.ShapeDtypeStruct)
            else shards.to_host(found)
        )

    parts = {path: leaf for path, leaf in state.items() if path[0] not in _JOINED}
    for (stack, side, *_), leaf in below(state, ("inverses", "sides")).items():
        parts |= {} if leaf is None else {("stacks", stack, "inverses", side): leaf}
    for root, layout, paths in _buckets(state):
        buckets = [array(*root, str(index)) for index in range(len(layout.members))]
        parts |= {path: layout.take(buckets, name) for name, path in paths.items()}
    for root, spans in _vectors(state).items():
        vector = array(*root)
        parts |= {path: vector[span] for path, span in spans.items()}
    return parts


def joined(parts: Flat, like: Flat) -> Flat:
    """Undoes `cut`, in the layout of `like`."""
    state = {path: parts[path] for path in like if path[0] not in _JOINED}
    state |= {("places", key): np.int32(0) for (key,) in below(like, ("places",))}
    for stack, side in below(like, ("inverses", "sides")):
        state["inverses", "sides", stack, side] = parts["stacks", stack, "inverses", side]
    for root, layout, paths in _buckets(like):
        buckets = layout.join({name: np.asarray(parts[path]) for name, path in paths.items()})
        state |= {(*root, str(index)): bucket for index, bucket in enumerate(buckets)}
    for root, spans in _vectors(like).items():
        state[root] = np.concatenate([np.zeros(0, bool), *map(parts.__getitem__, spans)]).astype(
            like[root].dtype
        )
    return state


def _buckets(state: Flat) -> list[tuple[Path, Layout, dict[Any, Path]]]:
    """Each list of buckets: its path, its layout, and its members' paths once they are cut."""
    # Sorted, since all processes must go through the arrays in one order.
    statistics, features = layouts(sorted({path[0] for path in below(state, ("places",))}))
    found = [
        (("statistics",), statistics, {x: ("stacks", x[0], "statistics", *x[1:]) for x in statistics.places})
    ]
    return found + [
        (("inverses", field), features, {x: ("stacks", x, "inverses", field) for x in features.places})
        for field in Inverses._fields[1:3]
    ]


def _vectors(state: Flat) -> dict[Path, dict[Path, slice]]:
    """By the path of each flat vector, those of its parts in their order."""
    entries = sorted(index_of(state).values(), key=lambda entry: (entry.offset, entry.start))
    spans = {entry.stack: slice(entry.offset, entry.offset + entry.stop) for entry in entries}
    found: dict[Path, dict[Path, slice]] = {
        ("history", x): {("histories", s, x): span for s, span in spans.items()} for x in BlockHistory._fields
    }
    return found | {
        ("inverses", x): {("stacks", s, "inverses", x): span for s, span in spans.items()}
        for x in Inverses._fields[3:]
    }
