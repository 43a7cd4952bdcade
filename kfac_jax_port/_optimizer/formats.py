"""Opening stored states: raw trees, older formats, other stackings, and tables that have gained rows.

Both trees are flattened to arrays by path, so it does not matter which containers a checkpoint library
chose. An older format is first rewritten as a flat state of today's format, in its own stacking.
"""

import collections
import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._checks import check_same_shapes
from kfac_jax_port._optimizer.state import Entry, State, entries
from kfac_jax_port._trees import PyTree, path_parts

Path = tuple[str, ...]
Flat = dict[Path, Any]

_FORMAT_2, _FORMAT_1 = (State._fields[0],), ("format", "kfac_format_1")
_BY_GROUP = ("statistics", "inverses")  # the fields of a stack whose arrays are joined along their first axis


def migrate(stored: PyTree, like: PyTree) -> PyTree:
    """The state `like`, filled from `stored`, so that the run goes on as it would have.

    Statistics, counts, momentum, the step and the schedule's position carry over. A table's new rows
    start as if they had never been looked up. Any other difference is an error that names it.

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
    source = {path_parts(path): leaf for path, leaf in jax.tree.leaves_with_path(stored, lambda x: x is None)}
    target = {path_parts(path): leaf for path, leaf in jax.tree.leaves_with_path(like)}
    values: Flat = {}
    for root in [path[:-1] for path in target if path[-1:] == _FORMAT_2]:  # each K-FAC state
        _check_format(source, root)
        own, source = _below(source, root), {p: x for p, x in source.items() if p[: len(root)] != root}
        values |= {root + path: x for path, x in _filled_state(own, _below(target, root)).items()}
    reader = _Reader(source)
    for path, leaf in target.items():
        if path not in values:
            values[path] = _with_new_rows(reader.take(path, _name(path)), leaf, _name(path))
    reader.check_all_taken()
    leaves = [_placed(values[path], leaf, _name(path)) for path, leaf in target.items()]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def _name(path: Path) -> str:
    return "/".join(path) or "params"


def _below(flat: Flat, root: Path) -> Flat:
    return {path[len(root) :]: leaf for path, leaf in flat.items() if path[: len(root)] == root}


class _Reader:
    """Stored arrays by path. It notes which were read, so that none is lost in silence."""

    def __init__(self, flat: Flat) -> None:
        self.flat = flat
        self.unread = {path for path, leaf in flat.items() if leaf is not None}

    def take(self, path: Path, name: str) -> Any:
        for found in (path, (*path, "value")):  # Flax's boxes are stored as one more level
            if self.flat.get(found) is not None:
                self.unread.discard(found)
                return self.flat[found]
        raise ValueError(
            f"`stored` has nothing for {name!r}, at {_name(path)!r}. Build `like` with the model, the chain, "
            "`blocks` and `estimator` that the stored run had."
        )

    def check_all_taken(self) -> None:
        if self.unread:
            raise ValueError(
                f"`like` has no place for {sorted(map(_name, self.unread))[:5]} of `stored`, which would "
                "be lost. Build it with the model and the chain that the stored run had."
            )


def _check_format(source: Flat, root: Path) -> None:
    """Refuses a tree that has no state of a known format where `like` has K-FAC's."""
    found = {}
    for path in source:
        for index, part in enumerate(path):
            if part.startswith("kfac_format_"):  # a field of the state; in format 1, a key in its field
                found[path[: index - 1 if part == _FORMAT_1[1] else index]] = part
    if root not in found:
        theirs = f"one at {list(next(iter(found)))}" if found else "none"
        raise ValueError(
            f"`like` has a K-FAC state at the path {list(root)}, and `stored` has {theirs}. Pass the same "
            "part of both: a state, or what Flax's `msgpack_restore` or Orbax's `restore` gives for it."
        )
    if found[root] not in (_FORMAT_1[1], _FORMAT_2[0]):
        raise ValueError(
            f"`stored` has the format {found[root].partition('__')[0]!r}, and this release reads "
            "kfac_format_1 and kfac_format_2. Use the release that wrote it, or a later one."
        )


def _index(flat: Flat) -> dict[str, Entry]:
    return entries(path[1] for path in flat if path[0] == "starts")


def _filled_state(stored: Flat, like: Flat) -> Flat:
    """One K-FAC state. Each block is found by its name, whichever stack holds it."""
    if _below(stored, _FORMAT_1):
        stored = _from_format_1(stored, like)
    old, new = _index(stored), _index(like)
    grown = _check_same_model(old, new)
    reader = _Reader({path: leaf for path, leaf in stored.items() if path[0] != "starts"})
    members = collections.defaultdict(list)
    values: Flat = {}
    for name in sorted(new, key=lambda name: new[name].start):
        members[new[name].stack].append(name)

    def part(name: str, field: Path, shape: tuple[int, ...]) -> Any:
        value = reader.take(("stacks", old[name].stack, *field), name)
        if field[0] in _BY_GROUP:
            value = np.asarray(value)[old[name].start : old[name].stop]
            shape = (new[name].stop - new[name].start, *shape[1:])
        return _grown(value, shape, name, grown.get(name), is_inverse=field[0] == "inverses")

    for path, leaf in like.items():
        match path:
            case ("starts", key):
                values[path] = np.int32(Entry(*json.loads(key)).start)
            case ("stacks", stack, field, *_) if field in _BY_GROUP:
                values[path] = np.concatenate([part(name, path[2:], leaf.shape) for name in members[stack]])
            case ("stacks", stack, _, name, *_) if name in members[stack]:  # one array a block
                values[path] = part(name, path[2:], leaf.shape)
            case ("stacks", stack, *_):  # the same for all of a stack
                values[path], *_ = [part(name, path[2:], leaf.shape) for name in members[stack]]
            case ("velocity", *_):
                name = _name(path[1:])
                values[path] = _grown(reader.take(path, name), leaf.shape, name, grown.get(name))
            case _:
                values[path] = reader.take(path, _name(path))
    reader.check_all_taken()
    return values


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
                "`like`. Build `like` with the `blocks` and `estimator` that the stored run had."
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


# Format 1 kept `statistics` and `inverses` by bundle, and `counts` and `momentum` by parameter. The keys of
# `parameters` and `blocks` gave the shapes and the bundles, but NNX drops those two, as they hold no array.

_RENAMED = {"skipped": "skipped_steps", "refused": "refused_inversions", "magnitudes": "noise"}


def _from_format_1(stored: Flat, like: Flat) -> Flat:
    if (*_FORMAT_1, "value") in stored:  # NNX boxes every array
        stored = {path[:-1]: leaf for path, leaf in stored.items() if leaf is not None}
    index = _format_1_index(stored, like)
    velocity = {_name(path[1:]): path for path in like if path[0] == "velocity"}
    flat: Flat = {_FORMAT_2: np.int32(2)} | {("starts", json.dumps(entry)): None for entry in index.values()}
    for path, leaf in stored.items():
        match path:
            case ("statistics", name, "squares"):
                flat["stacks", name, "squares"] = leaf
            case ("statistics", bundle, key) if ("statistics", bundle, "flipped_input") in stored:
                direction, _, key = key.rpartition("_")
                flat["stacks", bundle, "statistics", "1" if direction else "0", key] = leaf
            case ("statistics" | "inverses" as field, bundle, key):
                flat["stacks", bundle, field, key] = leaf
            case ("counts", name):
                flat["stacks", index[name].stack, "counts", name] = leaf
                flat["stacks", index[name].stack, "unit"] = np.asarray(stored["growth",]).copy()
            case ("momentum", name):
                flat[velocity.get(name, ("velocity", name))] = leaf
            case (field, *rest) if field not in ("format", "parameters", "blocks", "starts", "growth"):
                flat[_RENAMED.get(field, field), *rest] = leaf
    return flat


def _format_1_index(stored: Flat, like: Flat) -> dict[str, Entry]:
    """Format 1 did not name its rules, so a block is given that of `like`. Its arrays must then fit."""
    names = {
        name for field in ("starts", "statistics", "counts", "momentum") for name in _keys(stored, field)
    }
    spans = {name: span for name, *span in map(json.loads, _keys(stored, "blocks"))} or _bundles(like)
    listed = (key.rpartition(" [") for key in _keys(stored, "parameters"))
    shapes = {name: json.loads("[" + shape) for name, _, shape in listed}
    shapes = shapes or _shapes(stored, like, names, spans)
    index = {}
    for name, entry in _index(like).items():
        if name in shapes:
            stack, start, stop = spans.get(name, (name, 0, 1))
            own = {name: shapes[name] for name in entry.shapes if name in shapes}
            index[name] = entry._replace(shapes=own, stack=stack, start=start, stop=stop)
    for name in names - {name for entry in index.values() for name in entry.shapes}:  # `like` lacks these
        index[name] = Entry({name: shapes.get(name, [])}, "unknown", "", False, name, 0, 1)
    return index


def _shapes(stored: Flat, like: Flat, names: set[str], spans: dict[str, Any]) -> dict[str, list[int]]:
    """The parameters' shapes, as far as their arrays show them, and else those of `like`."""
    shapes: dict[str, list[int]] = {}
    for name, entry in _index(like).items():
        shapes |= entry.shapes if name in names or entry.rule == "identity" else {}
        if entry.rule == "table" and entry.can_grow and ("counts", name) in stored:
            (rows, *width), own = entry.shapes[name], _below(like, ("stacks", entry.stack))
            factor = stored.get(("statistics", spans[name][0], "output"), ())
            if np.shape(factor)[1:] == own["statistics", "output"].shape[1:]:
                shapes[name] = [rows * len(stored["counts", name]) // own["counts", name].shape[0], *width]
    for path, leaf in stored.items():
        if path[0] == "momentum" or path[::2] == ("statistics", "squares"):
            shapes[path[1]] = list(leaf.shape)
    return shapes


def _keys(stored: Flat, field: str) -> Iterable[str]:
    return [path[1] for path in stored if path[0] == field and path[1:]]


def _bundles(like: Flat) -> dict[str, Any]:
    """Format 1's stacking: by name, the blocks with one estimator and statistics of one shape and dtype."""
    statistics = collections.defaultdict(list)
    for path, leaf in like.items():
        if path[0] == "stacks" and path[2] == "statistics":
            statistics[path[1]].append((path[3:], leaf.shape[1:], leaf.dtype))
    spans: dict[str, Any] = {}
    ends: dict[Any, tuple[str, int]] = {}  # each bundle's name, and its length so far
    for name, entry in sorted(_index(like).items()):
        if entry.stack in statistics:
            key = frozenset(statistics[entry.stack]), entry.estimator
            bundle, start = ends.get(key, (name, 0))
            ends[key] = bundle, start + entry.stop - entry.start
            spans[name] = bundle, start, ends[key][1]
    return spans
