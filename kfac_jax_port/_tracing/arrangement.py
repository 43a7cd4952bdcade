"""Turning a layer's input or cotangent into rows, with columns in the order of its parameter."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._tracing.views import Axis, Run, in_storage_order, moving, permuted, size_of


@dataclasses.dataclass(frozen=True)
class Arrangement:
    """The meaning of an array's axes. Runs without a stride are rows; the first of them is the examples."""

    axes: tuple[Axis, ...]
    starts: tuple[int, ...]
    loops: tuple[Axis, ...]
    groups: tuple[Run, ...] = ()

    def __call__(self, array: jax.Array) -> jax.Array:
        """`array`, with its leading loop axes, as `(groups, rows, columns)`.

        Columns that a slice of the parameter left out are zero. Groups that it left out are absent.
        """
        return self._arranged(array, has_groups=True)

    def matrix(self, array: jax.Array) -> jax.Array:
        """The same as `(rows, columns)`, where there are no groups."""
        return self._arranged(array, has_groups=False)

    def _arranged(self, array: jax.Array, has_groups: bool) -> jax.Array:
        # Each operation takes time to trace and lower, so those that would change nothing are left out.
        depth, box = len(self.loops), tuple(map(size_of, self.axes))
        if array.shape[depth:] != box:
            array = array[(..., *(slice(at, at + size) for at, size in zip(self.starts, box, strict=True)))]
        if depth:
            array = jnp.moveaxis(array, range(depth), range(-depth, 0))
        runs = [run for axis in (*self.axes, *self.loops) for run in axis]
        sizes = [run.size for run in runs]
        if flipped := [index for index, run in enumerate(runs) if run.flipped]:
            array = jnp.flip(array.reshape(sizes), flipped)
        groups = [run for run in in_storage_order(self.groups) if run in runs]
        columns = in_storage_order(run for run in moving(tuple(runs)) if run not in groups)
        rows = [index for index, run in enumerate(runs) if not run.stride]
        order = [*map(runs.index, groups), *rows, *map(runs.index, columns)]
        leading = [size_of(groups)] * has_groups + [size_of(runs[i] for i in rows)]
        shape = (*leading, math.prod(run.full for run in columns))
        if all(run.size == run.full for run in columns):
            return permuted(array, sizes, order, shape)
        array = permuted(array, sizes, order, (*leading, *(run.size for run in columns)))
        margins = [(run.start, run.full - run.start - run.size) for run in columns]
        return jnp.pad(array, [(0, 0)] * len(leading) + margins).reshape(shape)

    @property
    def examples(self) -> int:
        return next((run.size for axis in self.axes for run in axis if not run.stride), 1)

    @property
    def group_index(self) -> np.ndarray:
        """Which of the parameter's groups are present."""
        index: np.ndarray = np.zeros((), np.int32)
        for run in in_storage_order(self.groups):
            index = index[..., None] * run.full + np.arange(run.start, run.start + run.size, dtype=np.int32)
        return index.ravel()
