"""Opening stored states: raw trees, older formats, other stackings, and tables that have gained rows."""

import collections
import json
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._checks import check_same_shapes
from kfac_jax_port._optimizer import pickles
from kfac_jax_port._optimizer.decay import Sweep
from kfac_jax_port._optimizer.flat import (
    FORMAT_1,
    FORMAT_2,
    FORMAT_3,
    Flat,
    Path,
    Reader,
    below,
    index_of,
)
from kfac_jax_port._optimizer.format_1 import from_format_1
from kfac_jax_port._optimizer.format_2 import from_format_2
from kfac_jax_port._optimizer.state import Entry
from kfac_jax_port._trees import PyTree, name_of, parts_and_leaves

# The fields of a stack whose arrays are joined along their first axis.
_BY_GROUP = ("statistics", "inverses", "gram", "lookup_square")

pickles.register()


def migrate(stored: PyTree, like: PyTree) -> PyTree:
    """The state `like`, filled from `stored`, so that the run goes on from where it was.

    Statistics, counts, momentum, the step and the schedule's position carry over. A table's new rows
    start as if they had never been looked up. `normalize` may differ, and the momentum whose meaning it
    changes then starts again. So may `decay_idle_rows`. Any other difference is an error that names it.

    Args:
        stored: A state, or the raw tree that Flax's `msgpack_restore` or Orbax's `restore` gives with no
            target. It may be of an older format, and its tables may have fewer rows.
        like: The state from `tx.init(params)`, where `tx` may be a whole chain; or any tree that holds one,
            such as a train state. The result has its structure and its shardings. Outside K-FAC's own
            state, an array that is longer on its first axis takes its new rows from `like`.

    Examples:
        >>> tx = kfac(0.03, lambda table, ids: losses.l2_loss(table[ids]).mean(), jnp.arange(2))
        >>> table, ids = jnp.ones((3, 1)), jnp.array([0, 2])
        >>> _, state = tx.update(table, tx.init(table), table, batch=ids)
        >>> state = migrate(state, tx.init(jnp.ones((5, 1))))  # two more rows
        >>> int(diagnostics(state)["steps"])
        1
    """
    source, target = dict(parts_and_leaves(stored, lambda x: x is None)), dict(parts_and_leaves(like))
    values: Flat = {}
    for root in [path[:-1] for path in target if path[-1:] == FORMAT_3]:  # each K-FAC state
        _check_format(source, root)
        own, source = below(source, root), {p: x for p, x in source.items() if p[: len(root)] != root}
        values |= {root + path: x for path, x in _filled_state(own, below(target, root)).items()}
    reader = Reader(source)
    for path, leaf in target.items():
        if path not in values:
            values[path] = _with_new_rows(reader.take(path, name_of(path)), leaf, name_of(path))
    reader.check_all_taken()
    leaves = [_placed(values[path], leaf, name_of(path)) for path, leaf in target.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _check_format(source: Flat, root: Path) -> None:
    """Refuses a tree that has no state of a known format where `like` has K-FAC's."""
    found = {}
    for path in source:
        for index, part in enumerate(path):
            if part.startswith("kfac_format_"):  # a field of the state; in format 1, a key in its field
                found[path[: index - 1 if part == FORMAT_1[1] else index]] = part
    if root not in found:
        theirs = f"one at {list(next(iter(found)))}" if found else "none"
        raise ValueError(
            f"`like` has a K-FAC state at the path {list(root)}, and `stored` has {theirs}. Pass the same "
            "part of both: a state, or what Flax's `msgpack_restore` or Orbax's `restore` gives for it."
        )
    if found[root] not in (FORMAT_1[1], *FORMAT_2, *FORMAT_3):
        raise ValueError(
            f"`stored` has the format {found[root].partition('__')[0]!r}, and this release reads "
            "kfac_format_1 to kfac_format_3. Use the release that wrote it, or a later one."
        )


def _filled_state(stored: Flat, like: Flat) -> Flat:
    """One K-FAC state. Each block is found by its name, whichever stack holds it."""
    if below(stored, FORMAT_1):
        stored = from_format_1(stored, like)
    if below(stored, FORMAT_2):
        stored = from_format_2(stored)
    old, new = index_of(stored), index_of(like)
    grown = _check_same_model(old, new)
    stored = _with_fitting_momentum(stored, old, new)
    reader = Reader({path: leaf for path, leaf in stored.items() if path[0] not in ("starts", "sweeps")})
    members = collections.defaultdict(list)
    values = _sweeps(below(stored, ("sweeps",)), below(like, ("sweeps",)))
    for name in sorted(new, key=lambda name: new[name].start):
        members[new[name].stack].append(name)

    def part(name: str, path: Path, shape: tuple[int, ...]) -> Any:
        root, _, *field = path
        value = reader.take((root, old[name].stack, *field), name)
        if root == "histories" or field[0] in _BY_GROUP:
            value = np.asarray(value)[old[name].start : old[name].stop]
            shape = (new[name].stop - new[name].start, *shape[1:])
        return _grown(value, shape, name, grown.get(name), is_inverse=field[0] == "inverses")

    for path, leaf in like.items():
        match path:
            case ("starts", key):
                values[path] = np.int32(Entry(*json.loads(key)).start)
            case (root, stack, field, *_) if root == "histories" or (root == "stacks" and field in _BY_GROUP):
                values[path] = np.concatenate([part(name, path, leaf.shape) for name in members[stack]])
            case ("stacks", stack, _, name, *_) if name in members[stack]:  # one array a block
                values[path] = part(name, path, leaf.shape)
            case ("stacks", stack, *_):  # the same for all of a stack
                values[path], *_ = [part(name, path, leaf.shape) for name in members[stack]]
            case ("velocity", *_):
                name = name_of(path[1:])
                values[path] = _grown(reader.take(path, name), leaf.shape, name, grown.get(name))
            case _ if path not in values:
                values[path] = reader.take(path, name_of(path))
    reader.check_all_taken()
    return values


def _sweeps(stored: Flat, like: Flat) -> Flat:
    """Rows lack no decay if they are new, or if the stored run did not decay idle rows."""
    if not any(leaf is not None for leaf in stored.values()):
        return {("sweeps", *path): np.zeros(leaf.shape, leaf.dtype) for path, leaf in like.items()}
    values: Flat = {}
    for name in {path[0] for path in like}:
        own = {field: np.asarray(Reader(stored).take((name, field), name)) for field in Sweep._fields}
        added = like[name, "applied"].shape[0] - len(own["applied"])
        own["applied"] = np.pad(own["applied"], (0, added), constant_values=own["this_lap"] + own["last_lap"])
        values |= {("sweeps", name, field): value for field, value in own.items()}
    return values


def _with_fitting_momentum(stored: Flat, old: dict[str, Entry], new: dict[str, Entry]) -> Flat:
    """An average of gradients is no average of steps, so momentum starts again where it changes sides."""
    changed = (entry for name, entry in old.items() if entry.takes_average != new[name].takes_average)
    parameters, stored = {name for entry in changed for name in entry.shapes}, dict(stored)
    for path, leaf in stored.items():
        names = name_of(path[1:]), name_of(path[1:]).removesuffix("/value")
        if path[0] == "velocity" and leaf is not None and not parameters.isdisjoint(names):
            stored[path] = np.zeros(leaf.shape, leaf.dtype)
    return stored


def _check_same_model(old: dict[str, Entry], new: dict[str, Entry]) -> dict[str, tuple[int, int]]:
    """Refuses any difference but in the stacking and in tables' new rows. Gives those tables' two lengths."""
    before, after = ({n: tuple(s) for e in own.values() for n, s in e.shapes.items()} for own in (old, new))
    grown = {}
    for name in (name for name, entry in new.items() if entry.can_grow and before.get(name)):
        (rows, *width), (new_rows, *new_width) = before[name], after[name]
        if width == new_width and rows > new_rows:
            raise ValueError(
                f"The table {name!r} has shrunk from {rows:,} rows to {new_rows:,}, and `migrate` cannot "
                "tell which are gone. Keep its length, or start again from `tx.init`."
            )
        if width == new_width and rows < new_rows:
            grown[name], before[name] = (rows, new_rows), after[name]
    check_same_shapes(before, after, "`like`'s parameters", "the stored run's", "Only a table may gain rows.")

    was, now = (
        {n: f"a {e.rule!r} block of {list(e.shapes)} (estimator {e.estimator!r})" for n, e in own.items()}
        for own in (old, new)
    )
    for name in old | new:
        if was.get(name) != now.get(name):
            raise ValueError(
                f"{name!r} has {was.get(name, 'no block')} in `stored`, and {now.get(name, 'none')} in "
                "`like`. Build `like` with the `blocks` and `estimator` that the stored run had. For a "
                f"layer that had the fallback then, that is `blocks={{{name!r}: 'squared_gradient'}}`."
            )
    return grown


def _grown(
    value: Any, shape: tuple[int, ...], name: str, rows: tuple[int, int] | None, is_inverse: bool = False
) -> Any:
    """An array of a block, padded on the axes that follow its table's `rows`, before and after."""
    if value.shape == shape:
        return value
    before, after = rows or (1, 1)
    sizes = list(zip(value.shape, shape, strict=False))
    if value.ndim != len(shape) or any(m != n and m * after != n * before for m, n in sizes):
        raise ValueError(
            f"The state of {name!r} has shape {value.shape} in `stored`, and {shape} in `like`. Build `like` "
            "with the model and the `blocks` that the stored run had."
        )
    padded = np.pad(np.asarray(value), [(0, n - m) for m, n in sizes])
    if is_inverse:  # zeros would freeze the new rows until the next inversion, so they get the rarest row's
        diagonal: Any = (slice(None), *[np.arange(value.shape[1], shape[1])] * (value.ndim - 1))
        padded[diagonal] = padded.reshape(len(padded), -1).max(1, keepdims=True)
    return padded


def _with_new_rows(value: Any, like: Any, name: str) -> Any:
    """An array that is not K-FAC's, such as Adam's moment of a table, or the table itself."""
    old, new = np.shape(value), np.shape(like)
    if old == new:
        return value
    if len(old) != len(new) or old[1:] != new[1:] or old > new:
        raise ValueError(
            f"{name!r} has shape {old} in `stored`, and {new} in `like`. Only new rows at the end of a table "
            "can be carried over. Build `like` with the model that the stored run had."
        )
    if isinstance(like, jax.ShapeDtypeStruct):
        raise TypeError(
            f"{name!r} has gained rows, and `like` has only their shape. Pass real arrays from `init`."
        )
    return np.concatenate([np.asarray(value), np.asarray(like)[len(value) :]])


def _placed(value: Any, like: Any, name: str) -> Any:
    if not isinstance(like, jax.Array | np.ndarray | jax.ShapeDtypeStruct):
        return value
    if getattr(value, "dtype", like.dtype) != like.dtype:
        raise ValueError(
            f"{name!r} is {value.dtype} in `stored`, and {like.dtype} in `like`. Build `like` from "
            "parameters of the stored run's dtype, and with its setting of `jax_enable_x64`."
        )
    if isinstance(like, np.ndarray):
        return np.asarray(value, like.dtype)
    if isinstance(like, jax.Array) and not like.committed:  # then the result follows the parameters too
        return jnp.asarray(jax.device_get(value), like.dtype)
    return jax.device_put(value if hasattr(value, "dtype") else np.asarray(value, like.dtype), like.sharding)
