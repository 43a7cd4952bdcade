"""Turning a layer's input or cotangent into rows, with columns in the order of its parameter."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._tracing.views import Axis, Run, in_storage_order, moving, size_of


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
        depth = len(self.loops)
        box = [slice(at, at + size_of(axis)) for at, axis in zip(self.starts, self.axes, strict=True)]
        array = jnp.moveaxis(array[(..., *box)], range(depth), range(-depth, 0))
        runs = [run for axis in (*self.axes, *self.loops) for run in axis]
        flipped = [index for index, run in enumerate(runs) if run.flipped]
        array = jnp.flip(array.reshape([run.size for run in runs]), flipped)
        groups = [run for run in in_storage_order(self.groups) if run in runs]
        columns = in_storage_order(run for run in moving(tuple(runs)) if run not in groups)
        rows = [index for index, run in enumerate(runs) if not run.stride]
        array = array.transpose([*map(runs.index, groups), *rows, *map(runs.index, columns)])
        array = array.reshape(size_of(groups), size_of(runs[i] for i in rows), *(run.size for run in columns))
        if any(run.size < run.full for run in columns):
            array = jnp.pad(array, [(0, 0), (0, 0), *((r.start, r.full - r.start - r.size) for r in columns)])
        return array.reshape(*array.shape[:2], math.prod(run.full for run in columns))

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
