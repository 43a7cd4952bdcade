"""Arrays of about one size as one array, so that one kernel serves them all.

The first axis of every array is that of its groups, and its other axes have one length: its side.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Buckets = list[jax.Array]
_SLACK = 2**15  # entries of padding that cost less than another kernel


class Place(NamedTuple):
    bucket: int
    start: int  # its first row there
    group: int  # the number of its first group, among those of all stacks
    shape: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where some named arrays lie. A bucket joins its members along their groups, padded with zeros."""

    places: dict[Any, Place]

    @classmethod
    def of(
        cls,
        arrays: Mapping[Any, Any],
        group: Callable[[Any], int],
        slack: int = _SLACK,
        cubic: bool = False,
        kind: Callable[[Any], Any] = lambda name: None,
    ) -> "Layout":
        """Padding adds `slack` and an eighth at most to a bucket's entries, or if `cubic` its products."""
        places, count, last = {}, itertools.count(), dict[Any, tuple[int, int, int, float]]()
        for name in sorted(arrays, key=lambda name: -_padded(arrays[name].shape)[1]):
            array = arrays[name]
            (groups, *sides), key = _padded(array.shape), (array.ndim > 2, array.dtype, kind(name))
            cost = sides[0] ** (len(sides) + (cubic and len(sides) > 1))
            bucket, rows, most, spare = last.get(key, (0, 0, cost, -np.inf))
            if spare < groups * (most - cost * 9 / 8):
                bucket, rows, most, spare = next(count), 0, cost, slack
            places[name] = Place(bucket, rows, group(name), array.shape)
            last[key] = bucket, rows + groups, most, spare - groups * (most - cost * 9 / 8)
        return cls(places)

    @functools.cached_property
    def members(self) -> list[list[Any]]:
        ordered = sorted(self.places, key=self.places.__getitem__)
        return [list(names) for _, names in itertools.groupby(ordered, lambda name: self.places[name].bucket)]

    @functools.cached_property
    def groups(self) -> list[np.ndarray]:
        """By bucket, the number of each row's group."""
        spans = ([self.places[name] for name in names] for names in self.members)
        return [
            np.concatenate([x.group + np.arange(x.shape[0], dtype=np.int32) for x in own]) for own in spans
        ]

    @property
    def diagonals(self) -> "Layout":
        """That of the members' diagonals, in the same rows."""
        return Layout({name: x._replace(shape=x.shape[:2]) for name, x in self.places.items()})

    def join(self, arrays: Mapping[Any, Any]) -> Buckets:
        """With zeros for what `arrays` lacks. NumPy's arrays give one of NumPy's."""
        buckets = []
        for names in self.members:
            sides = _padded(self.places[names[0]].shape)[1:]
            dtype = next((arrays[name].dtype for name in names if name in arrays), np.float32)
            own = [arrays[n] if n in arrays else np.zeros(self.places[n].shape, dtype) for n in names]
            own = [_pad(x.reshape(_padded(x.shape)), sides) for x in own]
            buckets.append(concatenate(own))
        return buckets

    def zeros(self, arrays: Mapping[Any, Any]) -> list[np.ndarray]:
        """Buckets for arrays of those dtypes, which take no memory."""
        widest = (
            (arrays[names[0]], len(rows)) for names, rows in zip(self.members, self.groups, strict=True)
        )
        return [np.broadcast_to(np.zeros((), x.dtype), (rows, *_padded(x.shape)[1:])) for x, rows in widest]

    def take(self, buckets: Sequence[Any], name: Any) -> Any:
        bucket, start, _, shape = self.places[name]
        (groups, *sides), array = _padded(shape), buckets[bucket]
        if isinstance(array, np.ndarray):
            return array[(slice(start, start + groups), *map(slice, sides))].reshape(shape)
        return jax.lax.slice(array, (start, *[0] * len(sides)), (start + groups, *sides)).reshape(shape)

    def by_row(self, flat: jax.Array) -> list[jax.Array]:
        """By bucket, each row's entry in a vector of all groups."""
        return self.cut(pick(flat, np.concatenate(self.groups))) if self.places else []

    def cut(self, rows: jax.Array) -> list[jax.Array]:
        """By bucket, from the rows of all."""
        return list(jax.lax.split(rows, [*map(len, self.groups)]))

    def constant(self, value: Callable[[Any], Any], dtype: Any = None) -> list[np.ndarray]:
        """By bucket, for each row the `value` of its member's name."""
        return [
            np.repeat(
                np.array([*map(value, names)], dtype), [self.places[name].shape[0] for name in names], 0
            )
            for names in self.members
        ]

    def by_group(
        self, rows: Sequence[jax.Array], default: Any, chosen: Callable[[Any], bool] = lambda name: True
    ) -> jax.Array:
        """Undoes `by_row`, for the `chosen` members. A group with none has its entry in `default`."""
        if not self.places:
            return default
        groups, wanted = np.concatenate(self.groups), np.concatenate(self.constant(chosen, bool))
        index = np.full(len(default), -1, np.int32)
        index[groups[wanted]] = np.flatnonzero(wanted)
        found = pick(concatenate([x.astype(default.dtype) for x in rows]), np.maximum(index, 0))
        return found if index.min() >= 0 else jnp.where(index >= 0, found, default)

    def any_by_group(self, flags: jax.Array, size: int) -> jax.Array:
        """For each of `size` groups, whether a row of it has a flag. `flags` has the rows of all buckets."""
        return gathered(flags, np.concatenate(self.groups), size).any(1)


def for_each_row(fn: Callable[..., Any], *matrices: Sequence[jax.Array]) -> jax.Array:
    """`fn` of each matrix in the lists, joined. It works row by row, and zeros after a row change nothing."""
    starts = [0, *itertools.accumulate(map(len, matrices[0]))]
    layout = Layout.of(dict(enumerate(matrices[0])), starts.__getitem__)
    found = map(fn, *(layout.join(dict(enumerate(own))) for own in matrices))
    return pick(concatenate([*found]), np.concatenate(layout.groups).argsort().astype(np.int32))


def concatenate(arrays: Sequence[Any]) -> Any:
    if len(arrays) == 1:
        return arrays[0]
    return (np if all(isinstance(x, np.ndarray) for x in arrays) else jnp).concatenate(arrays)


def pick(values: jax.Array, places: np.ndarray) -> jax.Array:
    """`values[places]`, with no gather where a slice will do."""
    if places.ndim == 1 and len(places) and (np.diff(places) == 1).all():
        return jax.lax.slice_in_dim(values, int(places[0]), int(places[-1]) + 1)
    return _gather(values, places)


def gathered(values: jax.Array, owners: np.ndarray, size: int) -> jax.Array:
    """For each of `size` owners its `values`, along a second axis that is padded with zeros."""
    counts = np.bincount(owners, minlength=size)
    index = np.full((size, counts.max()), len(owners))
    index[np.arange(counts.max()) < counts[:, None]] = owners.argsort(kind="stable")
    return _gather(jnp.concatenate([values, np.zeros((1, *values.shape[1:]), values.dtype)]), index)


def once(values: jax.Array) -> jax.Array:
    """The same values. XLA repeats cheap arithmetic in every kernel that reads it, but not a gather."""
    return _gather(values, np.arange(len(values)))


def _gather(values: jax.Array, places: np.ndarray) -> jax.Array:
    offsets = tuple(range(places.ndim, places.ndim + values.ndim - 1))
    numbers, index = jax.lax.GatherDimensionNumbers(offsets, (0,), (0,)), places.astype(np.int32)[..., None]
    return jax.lax.gather(values, index, numbers, (1, *values.shape[1:]), mode="promise_in_bounds")


def _padded(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A number for each group counts as a side of 1."""
    return shape if len(shape) > 1 else (*shape, 1)


def _pad(array: Any, sides: tuple[int, ...]) -> Any:
    gaps = [0, *(side - own for side, own in zip(sides, array.shape[1:], strict=True))]
    if not any(gaps):
        return array
    if isinstance(array, np.ndarray):
        return np.pad(array, [(0, gap) for gap in gaps])
    return jax.lax.pad(array, np.zeros((), array.dtype), [(0, gap, 0) for gap in gaps])
