"""Views: how the elements of a traced value map onto those of a parameter."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np

Role = Literal["group", "input", "output"]
_ROLES: tuple[Role, ...] = ("group", "input", "output")


class Run(NamedTuple):
    """A stretch of an axis that steps evenly through a parameter, or repeats it if the stride is zero."""

    size: int
    stride: int = 0
    full: int = 1  # its length in the parameter, of which a slice may show a part
    start: int = 0
    flipped: bool = False

    @property
    def whole(self) -> bool:
        return self.size == self.full and not self.flipped

    def split(self, outer: int) -> "tuple[Run, Run] | None":
        inner = self.size // outer
        if self.size % outer or self.flipped:
            return None
        if not self.stride:
            return Run(outer), Run(inner)
        if self.full % inner or self.start % inner:
            return None
        major = Run(outer, self.stride * inner, self.full // inner, self.start // inner)
        return major, Run(inner, self.stride, inner)


Axis = tuple[Run, ...]


def size_of(axis: Iterable[Run]) -> int:
    return math.prod(run.size for run in axis)


def moving(*axes: Axis) -> list[Run]:
    """The runs that step through the parameter."""
    return [run for axis in axes for run in axis if run.stride]


def repeats(*axes: Axis) -> bool:
    return any(not run.stride and run.size > 1 for axis in axes for run in axis)


def in_storage_order(runs: Iterable[Run]) -> list[Run]:
    return sorted(runs, key=lambda run: -run.stride)


def permuted(array: jax.Array, sizes: Sequence[int], order: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """`array.reshape(sizes).transpose(order).reshape(shape)`, by one reshape if no element moves."""
    long = [axis for axis in order if sizes[axis] > 1]
    return (array if long == sorted(long) else array.reshape(sizes).transpose(order)).reshape(shape)


def _coalesce(runs: Sequence[Run]) -> list[Run]:
    merged: list[Run] = []
    for run in runs:
        last = merged[-1] if merged else None
        if last and not last.stride and not run.stride:
            merged[-1] = Run(last.size * run.size)
        elif last and run.stride and run.whole and not last.flipped and last.stride == run.stride * run.full:
            merged[-1] = Run(last.size * run.size, run.stride, last.full * run.full, last.start * run.full)
        else:
            merged.append(run)
    return merged


def regroup(runs: Sequence[Run], shape: Sequence[int]) -> tuple[Axis, ...] | None:
    """Deals runs out to the axes of `shape`, in order, or gives None if one would be torn."""

    def deal(pending: list[Run]) -> tuple[Axis, ...] | None:
        axes = []
        for length in shape:
            axis: list[Run] = []
            while (missing := length // size_of(axis)) > 1:
                run = pending.pop(0)
                if missing % run.size:
                    if (parts := run.split(missing)) is None:
                        return None
                    run = parts[0]
                    pending.insert(0, parts[1])
                axis.append(run)
            axes.append(tuple(axis))
        return tuple(axes)

    runs = [run for run in runs if run.size > 1]
    return deal(list(runs)) or deal(_coalesce(runs)) if shape else ()


@dataclasses.dataclass(frozen=True)
class View:
    """A box within a value that is `gain` times a rearranged part of one parameter, plus anything."""

    name: str
    axes: tuple[Axis, ...]
    starts: tuple[int, ...]  # the box's corner, which a concatenation moves
    loops: tuple[Axis, ...] = ()  # one for each scan around the value
    fixed: Axis = ()  # runs that were indexed away
    gain: float = 1.0

    @classmethod
    def of(cls, name: str, shape: Sequence[int]) -> "View":
        axes = ((Run(n, math.prod(shape[i + 1 :]), n),) if n > 1 else () for i, n in enumerate(shape))
        return cls(name, tuple(axes), (0,) * len(shape))

    @classmethod
    def stacked(cls, name: str, loops: Sequence[int], shape: Sequence[int]) -> "View":
        """Returns the view, inside scans of lengths `loops`, of an array with a leading axis for each."""
        axes = cls.of(name, (*loops, *shape)).axes
        return cls(name, axes[len(loops) :], (0,) * len(shape), axes[: len(loops)])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size_of(axis) for axis in self.axes)

    def transpose(self, order: Sequence[int]) -> "View":
        axes, starts = tuple(self.axes[i] for i in order), tuple(self.starts[i] for i in order)
        return dataclasses.replace(self, axes=axes, starts=starts)

    def broadcast(self, old: Sequence[int], new: Sequence[int], kept: Sequence[int]) -> "View":
        axes: list[Axis] = [(Run(size),) for size in new]
        starts = [0] * len(new)
        fixed = self.fixed
        for source, target in enumerate(kept):
            if old[source] == new[target] and self.axes[source]:
                axes[target], starts[target] = self.axes[source], self.starts[source]
            elif old[source] == new[target]:
                axes[target], starts[target] = (Run(1),), self.starts[source]
            else:
                fixed += tuple(moving(self.axes[source]))
        return dataclasses.replace(self, axes=tuple(axes), starts=tuple(starts), fixed=fixed)

    def reshape(self, old: Sequence[int], new: Sequence[int]) -> "View | None":
        long = [index for index, size in enumerate(old) if size != 1]
        if [old[index] for index in long] == [size for size in new if size != 1]:
            sources = iter(long)
            picks = [None if size == 1 else next(sources) for size in new]
            axes = tuple(() if pick is None else self.axes[pick] for pick in picks)
            starts = tuple(0 if pick is None else self.starts[pick] for pick in picks)
            dropped = moving(*(axis for axis, size in zip(self.axes, old, strict=True) if size == 1))
            return dataclasses.replace(self, axes=axes, starts=starts, fixed=(*self.fixed, *dropped))
        runs = [run for axis in self.axes for run in axis]
        if self.shape != tuple(old) or (regrouped := regroup(runs, new)) is None:
            return None
        fixed = (*self.fixed, *(run for run in moving(*self.axes) if run.size == 1))
        return dataclasses.replace(self, axes=regrouped, starts=(0,) * len(new), fixed=fixed)

    def window(self, begins: Sequence[int], ends: Sequence[int]) -> "list[View] | None":
        """What a slice keeps of the view: itself or a part, nothing, or None if that has no strides."""
        axes, starts = [], []
        for axis, corner, begin, end in zip(self.axes, self.starts, begins, ends, strict=True):
            low, high = max(begin - corner, 0), min(end - corner, size_of(axis))
            if high <= low:
                return []
            if high - low < size_of(axis):
                run, *others = _coalesce(axis)
                if others or run.flipped:
                    return None
                axis = (run._replace(size=high - low, start=run.start + low),)
            axes.append(axis)
            starts.append(max(corner - begin, 0))
        return [dataclasses.replace(self, axes=tuple(axes), starts=tuple(starts))]

    def flip(self, shape: Sequence[int], flipped: Sequence[int]) -> "View":
        axes, starts = list(self.axes), list(self.starts)
        for index in flipped:
            axes[index] = tuple(run._replace(flipped=not run.flipped) for run in axes[index])
            starts[index] = shape[index] - starts[index] - self.shape[index]
        return dataclasses.replace(self, axes=tuple(axes), starts=tuple(starts))


@dataclasses.dataclass(frozen=True)
class Folding:
    """How a parameter folds into a stack of matrices, `(groups, inputs, outputs)`."""

    sizes: tuple[int, ...]
    roles: tuple[Role, ...]

    @classmethod
    def of(
        cls, groups: Iterable[Run] = (), inputs: Iterable[Run] = (), outputs: Iterable[Run] = ()
    ) -> "Folding":
        by_role = zip((groups, inputs, outputs), _ROLES, strict=True)
        tagged = [(run, role) for runs, role in by_role for run in runs]
        sizes: list[int] = []
        roles: list[Role] = []
        for run, role in sorted(tagged, key=lambda pair: -pair[0].stride):
            if roles and roles[-1] == role:
                sizes[-1] *= run.full
            elif run.full > 1:
                sizes.append(run.full)
                roles.append(role)
        return cls(tuple(sizes), tuple(roles))

    @classmethod
    def flat(cls, shape: Sequence[int]) -> "Folding":
        return cls.of(outputs=moving(*View.of("", shape).axes))

    @classmethod
    def by_rows(cls, shape: Sequence[int]) -> "Folding":
        axes = View.of("", shape).axes
        return cls.of(inputs=moving(*axes[:1]), outputs=moving(*axes[1:]))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        pairs = list(zip(self.sizes, self.roles, strict=True))
        return tuple(math.prod(size for size, own in pairs if own == role) for role in _ROLES)

    @property
    def transposed(self) -> "Folding":
        swap: dict[Role, Role] = {"input": "output", "output": "input", "group": "group"}
        return Folding(self.sizes, tuple(swap[role] for role in self.roles))

    def _order(self) -> list[int]:
        return sorted(range(len(self.roles)), key=lambda index: _ROLES.index(self.roles[index]))

    def fold(self, array: jax.Array) -> jax.Array:
        return permuted(array, self.sizes, self._order(), self.shape)

    def unfold(self, matrices: jax.Array, shape: Sequence[int]) -> jax.Array:
        order = self._order()
        return permuted(matrices, [self.sizes[i] for i in order], np.argsort(order).tolist(), shape)
