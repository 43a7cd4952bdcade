"""Reading a gather, a slice or a bag as a lookup in a table."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._rows import take_rows, widen
from kfac_jax_port._tracing.arrangement import Arrangement
from kfac_jax_port._tracing.linear import elementwise, over_loops, times, widened
from kfac_jax_port._tracing.program import Step, Value
from kfac_jax_port._tracing.uses import Entries, Features, Lookup, Taps
from kfac_jax_port._tracing.views import Axis, Folding, Run, View, moving, repeats, size_of


class _Table:
    """A view whose `indexed` axes pick a row and whose other axes lie along it."""

    def __init__(self, view: View, indexed: Sequence[int], output: Value) -> None:
        self.view, self.indexed, self.output = view, indexed, output
        self.index_runs = moving(*(view.axes[i] for i in indexed), *view.loops, view.fixed)
        self.along = [i for i in range(len(view.axes)) if i not in indexed]
        self.folding = Folding.of((), self.index_runs, moving(*(view.axes[i] for i in self.along)))
        self.repeats = repeats(*(view.axes[i] for i in self.along))

    def is_plain(self, length: int) -> bool:
        """Whether one axis, of this length, holds all the rows in order, so that a coordinate is an id."""
        (axis, *others), view = (self.view.axes[i] for i in self.indexed), self.view
        in_order = len(axis) == 1 and axis[0].whole and axis[0].size == length == self.folding.shape[1]
        return bool(in_order and moving(axis) and view.gain and not (others or self.output.body.parent))

    def _offset(self, axis: Axis, coordinate: Any) -> Any:
        total = 0
        for position, run in enumerate(axis):
            if run.stride:
                inner = size_of(axis[position + 1 :])
                local = coordinate if len(axis) == 1 else coordinate // inner % run.size
                step = math.prod(other.full for other in self.index_runs if other.stride < run.stride)
                total = total + (run.start + (run.size - 1 - local if run.flipped else local)) * step
        return total

    def ids(self, locate: Callable[..., Any], taps: Taps, operands: Sequence[Value]) -> jax.Array:
        """The row of each entry, with loop axes last. `locate` gives one iteration's coordinates."""
        view, body = self.view, self.output.body

        def once(ran: jax.Array, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
            coordinates, valid = locate(*arrays)
            ids = jnp.full(valid.shape, self._offset(view.fixed, 0), jnp.int32)
            for index, coordinate in zip(self.indexed, coordinates, strict=True):
                coordinate = coordinate - view.starts[index]
                valid &= (coordinate >= 0) & (coordinate < view.shape[index])
                ids += self._offset(view.axes[index], coordinate)
            return ids, valid & ran

        ids, valid = over_loops(once, self.output, -1)(taps[body.ran], *(taps[value] for value in operands))
        for depth, axis in enumerate(view.loops):
            ids += self._offset(axis, _coordinate(ids.shape, ids.ndim - len(view.loops) + depth))
        return jnp.where(valid & (view.gain != 0), ids, self.folding.shape[1])

    def arrangement(self, shape: Sequence[int], places: Sequence[int]) -> Arrangement:
        """For an array of `shape` that holds the row's axes at `places`."""
        axes: list[Axis] = [(Run(size),) for size in shape]
        starts = [0] * len(shape)
        for index, place in zip(self.along, places, strict=True):
            axes[place], starts[place] = tuple(moving(self.view.axes[index])), self.view.starts[index]
        return Arrangement(tuple(axes), tuple(starts), tuple((Run(n),) for n in self.output.body.loops))

    def features(self, places: Sequence[int]) -> Features | None:
        shape = tuple(self.output.shape[place] for place in places)
        axes = tuple(tuple(moving(self.view.axes[index])) for index in self.along)
        starts = tuple(self.view.starts[index] for index in self.along)
        return Features(tuple(places), shape, axes, starts, self.view.gain) if self.view.gain else None

    def gradients(self, after: Arrangement) -> Callable[[Taps, jax.Array], jax.Array]:
        return lambda _, cotangent: times(after.matrix(widened(cotangent)), self.view.gain)


def _coordinate(shape: Sequence[int], axis: int) -> jax.Array:
    return jax.lax.broadcasted_iota(jnp.int32, shape, axis)


def examples_of(rows: jax.Array, count: int, examples: int) -> jax.Array:
    """Each row's example, where `count` rows are shared out evenly. An empty batch has none of either."""
    each = count // max(examples, 1)
    return rows // each if each > 1 else rows


def _one_hot(ids: jax.Array, examples: int) -> Entries:
    rows = jnp.arange(ids.size, dtype=jnp.int32)
    return Entries(ids.ravel(), jnp.ones(ids.size, jnp.float32), rows, examples_of(rows, ids.size, examples))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _plain_entries(ids: jax.Array, length: int, clips: bool, examples: int) -> Entries:
    """For int32 ids. The length is an operand, so that all tables share one trace and one lowering."""
    ids = jnp.clip(ids, 0, length - 1) if clips else jnp.where((ids >= 0) & (ids < length), ids, length)
    return _one_hot(ids, examples)


class _Window(NamedTuple):
    """A gather or a slice, in the terms that they share."""

    sizes: Sequence[int]
    places: dict[int, int]  # the output axis of each operand axis that has one
    mapped: dict[int, int]  # the output axis along which an operand axis is walked (under vmap)
    starts: Callable[..., dict[int, Any]]
    clips: bool


def _window(step: Step) -> _Window:
    params, rank = step.params, len(step.inputs[0].shape)
    if step.name != "gather":
        fixed = params.get("start_indices", ())
        same = {axis: axis for axis in range(rank)}
        return _Window(step.outputs[0].shape, same, {}, lambda *xs: dict(enumerate(xs or fixed)), True)
    numbers = params["dimension_numbers"]
    gone = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    places = dict(zip((axis for axis in range(rank) if axis not in gone), numbers.offset_dims, strict=True))
    batch = [axis for axis in range(len(step.outputs[0].shape)) if axis not in numbers.offset_dims]
    mapped = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)

    def starts(indices: jax.Array) -> dict[int, Any]:
        columns = enumerate(numbers.start_index_map)
        return {axis: jnp.expand_dims(indices[..., column], numbers.offset_dims) for column, axis in columns}

    # In the other modes the gradient of an id out of range is dropped, even if the value is clamped.
    clips = params["mode"] == jax.lax.GatherScatterMode.CLIP
    return _Window(params["slice_sizes"], places, {axis: batch[i] for axis, i in mapped}, starts, clips)


def _takes_rows(step: Step, axis: int) -> bool:
    """Whether it is a gather of one slice along `axis` for each of its ids, which are int32."""
    if step.name != "gather" or step.inputs[1].aval.dtype != jnp.int32:
        return False
    return (
        step.params["dimension_numbers"].start_index_map == (axis,) and step.params["slice_sizes"][axis] == 1
    )


def gather(step: Step, view: View) -> Lookup | str:
    """The use of `view` as the operand of a `gather`, a `dynamic_slice` or a `slice`."""
    window, shape, output = _window(step), step.inputs[0].shape, step.outputs[0]
    axes = range(len(shape))
    indexed = [axis for axis in axes if axis not in window.places or window.sizes[axis] < shape[axis]] or [0]
    table = _Table(view, indexed, output)
    if table.repeats:
        return "it is broadcast before it is looked up"
    places = [window.places[axis] for axis in table.along]
    entry_shape = [1 if axis in places else size for axis, size in enumerate(output.shape)]
    after = table.arrangement(output.shape, places)

    def locate(*indices: jax.Array) -> tuple[list[Any], jax.Array]:
        valid = jnp.ones(entry_shape, bool)
        corner = {}
        for axis, start in window.starts(*indices).items():
            limit = shape[axis] - window.sizes[axis]
            inside = widen(start, limit + 1)
            corner[axis] = jnp.where(start < 0, 0, jnp.minimum(inside, limit)) if window.clips else inside
            valid &= corner[axis] <= limit
        walked = window.places | window.mapped
        coordinates = [
            corner.get(axis, 0) + (_coordinate(entry_shape, walked[axis]) if axis in walked else 0)
            for axis in indexed
        ]
        return coordinates, valid

    length = shape[indexed[0]]
    is_plain = _takes_rows(step, indexed[0]) and table.is_plain(length)

    def entries(taps: Taps) -> Entries:
        if is_plain:
            return _plain_entries(taps[step.inputs[1]], length, window.clips, after.examples)
        return _one_hot(table.ids(locate, taps, step.inputs[1:]), after.examples)

    operands, gradients = (output.body.ran, *step.inputs[1:]), table.gradients(after)
    counts = (math.prod(entry_shape) * math.prod(output.body.loops), after.examples)
    readers = (operands, entries, gradients, after.matrix)
    features = table.features(places)
    return Lookup(view.name, output, "lookup", table.folding, *readers, *counts, gradients, features=features)


def bag(step: Step, view: View) -> Lookup | str:
    """The use of `view` as the table of an `embedding_bag`."""
    pooling, output, (source, ids, weights, *bags) = step.params["pooling"], step.outputs[0], step.inputs
    table = _Table(view, [0], output)
    if table.repeats:
        return "it is broadcast before it is looked up"
    after = table.arrangement(output.shape, [1])
    each = table.arrangement((*ids.shape, output.shape[1]), [len(ids.shape)])
    iterations = math.prod(output.body.loops)
    reads_table = pooling.maximum or pooling.max_norm is not None

    def describe(weights: jax.Array, *bags: jax.Array) -> tuple[jax.Array, jax.Array]:
        rows = bags[0] if bags else _coordinate(weights.shape, 0)
        if pooling.maximum:  # each of n entries gives about 1/n of the features, at weight one
            lengths = jax.ops.segment_sum(weights.ravel(), rows.ravel(), pooling.num_bags)
            weights = weights * jax.lax.rsqrt(jnp.maximum(lengths, 1))[rows]
        return weights, rows

    def entries(taps: Taps) -> Entries:
        if table.is_plain(source.shape[0]):
            found = widen(taps[ids], source.shape[0])
        else:
            found = table.ids(lambda ids: ([ids], ids < source.shape[0]), taps, [ids])
        values, rows = over_loops(describe, output, -1)(*(taps[value] for value in (weights, *bags)))
        rows = examples = rows.ravel()
        if iterations > 1:
            rows = examples * iterations + jax.lax.rem(_coordinate(rows.shape, 0), jnp.int32(iterations))
        return Entries(found.ravel(), values.ravel(), rows, examples)

    def pull_back(cotangent: jax.Array, whole: Any, ids: jax.Array, *rest: jax.Array) -> jax.Array:
        shape = (*ids.shape, source.shape[1])
        rows = take_rows(whole, ids) if reads_table else jnp.zeros_like(cotangent, shape=shape)
        return jax.vjp(lambda rows: pooling.combine(rows, *rest), rows)[1](cotangent)[0]

    def entry_gradients(taps: Taps, cotangent: jax.Array) -> jax.Array:
        arrays = (taps[source] if reads_table else None, *(taps[value] for value in step.inputs[1:]))
        return table.gradients(each)(taps, over_loops(pull_back, output)(cotangent, *arrays))

    return Lookup(
        view.name,
        output,
        "bag",
        table.folding,
        (output.body.ran, *step.inputs[1:]),
        entries,
        table.gradients(after),
        after.matrix,
        pooling.num_bags * iterations,
        pooling.num_bags,
        entry_gradients,
        (source,) if reads_table else (),
        is_learned="params" in weights.origins,
        is_padded=not (bags or output.body.loops),
        features=None if reads_table else table.features([1]),
    )


def empty(name: str, shape: Sequence[int], output: Value) -> Lookup:
    """A lookup of no ids."""
    folding = Folding.by_rows(shape)

    def entries(_: Taps) -> Entries:
        return _one_hot(jnp.zeros(0, jnp.int32), 0)

    def by_rows(array: jax.Array) -> jax.Array:
        return array.reshape(0, folding.shape[2])

    def gradients(_: Taps, cotangent: jax.Array) -> jax.Array:
        return by_rows(widened(cotangent))

    return Lookup(name, output, "lookup", folding, (), entries, gradients, by_rows, 0, 0, gradients)


def position(view: View, output: Value, width: int) -> Lookup | None:
    """The use of a matrix that is added as it is: a table whose rows are read in order."""
    runs = moving(*view.axes, *view.loops, view.fixed)
    if any(run.stride < width < run.stride * run.full for run in runs):
        return None
    if any(run.stride < width for run in moving(*view.loops, view.fixed)):
        return None
    index = tuple(run for run in runs if run.stride >= width)
    after = Arrangement(view.axes, view.starts, view.loops, index)
    groups = after.group_index
    folding = Folding.of((), index, (run for run in runs if run.stride < width))
    count = size_of(run for axis in (*view.axes, *view.loops) for run in axis if not run.stride)

    def by_rows(array: jax.Array) -> jax.Array:
        return jax.lax.collapse(after(array).swapaxes(0, 1), 0, 2)

    def gradients(_: Taps, cotangent: jax.Array) -> jax.Array:
        return times(by_rows(widened(cotangent)), view.gain)

    def entries(taps: Taps) -> Entries:
        ids = jnp.where(taps[output.body.ran].any(), jnp.tile(groups, count), folding.shape[1])
        return _one_hot(ids, after.examples)

    readers = ((output.body.ran,), entries, gradients, by_rows)
    counts = (count * len(groups), after.examples)
    lookup = Lookup(view.name, output, "position", folding, *readers, *counts, gradients)
    if len(groups) == 1:
        axes = tuple(tuple(run if run not in index else Run(1) for run in axis) for axis in view.axes)
        fixed = (*view.fixed, *(run for run in moving(*view.axes) if run in index))
        lookup.as_bias = elementwise(dataclasses.replace(view, axes=axes, fixed=fixed), output)
    return lookup
