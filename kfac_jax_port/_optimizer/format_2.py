"""Rewriting a flat state of format 2 as one of today's format, in its own stacking.

Format 2 had two updates, with a rule for each. Neither kept the running means that size a step. Those start
at zero, which stands for unknown, so the first step has the size of the rate, as the last one had.
"""

import json

import jax
import numpy as np

from kfac_jax_port._optimizer.flat import FORMAT_2, FORMAT_3, Flat, Reader, below, index_of
from kfac_jax_port._optimizer.state import Entry
from kfac_jax_port._rules.history import BlockHistory
from kfac_jax_port._rules.table import Row
from kfac_jax_port._trees import name_of

_TOOK_AVERAGE = {"orthogonal": "kronecker", "elementwise": "vector"}  # and the rules that they are now
_CARRIED = ("refreshes", "age", "noise")  # of a history; its norms had other units


def from_format_2(stored: Flat) -> Flat:
    if (*FORMAT_2, "value") in stored:  # NNX boxes every array
        stored = {path[:-1]: leaf for path, leaf in stored.items() if leaf is not None}
    flat: Flat = {FORMAT_3: np.int32(3)}
    for path, leaf in stored.items():
        match path:
            case ("stacks", stack, "counts", name):
                zeros = np.zeros_like(leaf)
                flat["stacks", stack, "rows", name] = np.stack(Row(count=leaf, visits=zeros, size=zeros), 1)
            case (field, *_) if field not in (*FORMAT_2, "starts", "histories"):
                flat[path] = leaf
    for key, *_ in below(stored, ("starts",)):
        shapes, rule, *place = json.loads(key)
        entry = Entry._make([shapes, _TOOK_AVERAGE.get(rule, rule), *place, rule in _TOOK_AVERAGE])
        flat["starts", json.dumps(entry)] = None
        flat |= _added(stored, entry)
    return flat


def _added(stored: Flat, entry: Entry) -> Flat:
    """The history of a block's stack, and the fields that its rule has gained."""
    old, name = below(stored, ("stacks", entry.stack)), next(iter(entry.shapes))
    if entry.rule in ("identity", "unknown"):
        return {}
    known = {"squared": ("squares",), "tied": ("statistics", "0", "output")}
    factor = Reader(old).take(known.get(entry.rule, ("statistics", "output")), name)
    groups = 1 if entry.rule == "squared" else len(factor)

    def zeros(*shape: int) -> np.ndarray:
        return np.zeros((groups, *shape), factor.dtype)

    history = BlockHistory.empty(groups, factor.dtype)._asdict()
    history |= {key: x for (key,), x in below(stored, ("histories", entry.stack)).items() if key in _CARRIED}
    added: Flat = {}
    if entry.rule == "table":
        added = {("lookup_square",): zeros()}
    elif entry.rule == "vector":  # with no multipliers, they count as 1 until the next refresh
        added = {("statistics", "deviations"): zeros(factor.shape[1])}
        for key, empty in (("input", zeros(factor.shape[1])), ("rows", zeros())):
            added["statistics", key] = old.get(("statistics", key), empty)
    elif entry.rule == "kronecker":
        inputs = Reader(old).take(("statistics", "input"), name).shape[1]
        side = min(inputs, factor.shape[1])
        added = {("statistics", "deviations"): zeros(inputs), ("inverses", "scales"): zeros(inputs) + 1}
        added |= {("gram", "matrix"): zeros(side, side), ("gram", "norm"): zeros()}
    flat: Flat = {("histories", entry.stack, key): np.asarray(x) for key, x in history.items()}
    return flat | {("stacks", entry.stack, *path): x for path, x in added.items()}


def with_biases_anew(stored: Flat, like: Flat) -> Flat:
    """Formats 1 and 2 took a matrix of biases for a table. Its block starts again, as from `init`."""
    old, new = index_of(stored), index_of(like)
    for name, entry in new.items():
        if name not in old or (old[name].rule, entry.rule) != ("table", "vector"):
            continue
        was, stack = old.pop(name), f"{name} anew"
        is_alone = all(other.stack != was.stack for other in old.values())
        gone = [("starts", json.dumps(was)), ("stacks", was.stack, "rows", name), ("sweeps", name)]
        gone += [("stacks", was.stack), ("histories", was.stack)] if is_alone else []
        stored = {p: x for p, x in stored.items() if not any(p[: len(root)] == root for root in gone)}
        stored["starts", json.dumps(entry._replace(stack=stack))] = None
        for path, leaf in like.items():
            fresh = np.zeros(leaf.shape, leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf
            if path[0] in ("stacks", "histories") and path[1] == entry.stack:
                stored[path[0], stack, *path[2:]] = fresh
            elif path[0] == "velocity" and name_of(path[1:]).removesuffix("/value") == name:
                stored[path] = fresh
    return stored
