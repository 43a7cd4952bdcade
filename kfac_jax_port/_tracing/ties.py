"""Following an array's axes through a program, however they are merged, split or moved on the way.

Shapes here are those of taps: they have a leading axis for each scan around the value.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._primitives import UNCHANGED
from kfac_jax_port._tracing.marks import mark_p
from kfac_jax_port._tracing.pool import pool_p
from kfac_jax_port._tracing.program import Step, Value

Shape = Sequence[int]


class Tie(NamedTuple):
    """A digit of a value's flat index, `index // stride % size`, that is one of another array's too."""

    stride: int
    size: int
    origin: int  # its stride in that array


Ties = tuple[Tie, ...]


class Link(NamedTuple):
    """An operand's axis that a step carries over to its result, and how far it shifts it."""

    old: int
    new: int
    shift: int = 0


def tied_size(ties: Iterable[Tie]) -> int:
    return math.prod(tie.size for tie in ties)


def of_axes(shape: Shape, axes: Sequence[int]) -> Ties:
    """Ties those axes to an array that has them alone."""
    sizes = [shape[axis] for axis in axes]
    return _tidy(Tie(_stride(shape, axis), sizes[i], _stride(sizes, i)) for i, axis in enumerate(axes))


def inverse(ties: Ties) -> Ties:
    return _tidy(Tie(tie.origin, tie.size, tie.stride) for tie in ties)


def complement(ties: Ties, size: int) -> Ties:
    """Ties the other digits of an array of `size`, to one that has them alone."""
    edges = [1, *(edge for tie in ties for edge in (tie.stride, tie.stride * tie.size)), size]
    gaps = zip(edges[::2], edges[1::2], strict=True)
    return _tidy(Tie(low, high // low, low // _below(ties, low)) for low, high in gaps)


def _below(ties: Ties, stride: int) -> int:
    return tied_size(tie for tie in ties if tie.stride < stride)


def _stride(shape: Shape, axis: int) -> int:
    return math.prod(shape[axis + 1 :])


def _tidy(ties: Iterable[Tie]) -> Ties:
    """In ascending order, with neighbours joined, so that equal ties compare equal."""
    joined: list[Tie] = []
    for tie in sorted(tie for tie in ties if tie.size > 1):
        last = joined[-1] if joined else None
        if last and (last.stride * last.size, last.origin * last.size) == (tie.stride, tie.origin):
            joined[-1] = last._replace(size=last.size * tie.size)
        else:
            joined.append(tie)
    return tuple(joined)


def _within(ties: Ties, stride: int, size: int) -> Iterator[Tie]:
    """The parts of `ties` that lie in that digit."""
    for tie in ties:
        low, high = math.lcm(tie.stride, stride), math.gcd(tie.stride * tie.size, stride * size)
        if 0 < low < high and high % low == 0:
            yield Tie(low, high // low, tie.origin * low // tie.stride)


def untied_shape(shape: Shape, ties: Ties) -> tuple[int, ...]:
    """What is left of each axis without the ties."""
    return tuple(n // tied_size(_within(ties, _stride(shape, axis), n)) for axis, n in enumerate(shape))


def relinked(ties: Ties, old: Shape, new: Shape, links: Iterable[Link]) -> Ties:
    return _tidy(
        tie._replace(stride=tie.stride // _stride(old, a) * _stride(new, b))
        for a, b, shift in (links if 0 not in (*old, *new) else ())
        for tie in _within(ties, _stride(old, a), math.gcd(old[a], new[b], shift))
    )


def through(step: Step, side: int, result: Value, ties: Ties, backward: bool = False) -> Ties:
    """What the ties of operand `side` become in `result`, or the other way round."""
    operand, depth = step.inputs[side], len(result.body.loops)
    if step.name == "reshape" and step.params["dimensions"] is None:
        return ties
    links = [Link(axis, axis) for axis in range(depth)]
    links += [Link(a + depth, b + depth, shift) for a, b, shift in _links(step, side, result)]
    if backward:
        return relinked(ties, result.tap_shape, operand.tap_shape, (Link(b, a, at) for a, b, at in links))
    return relinked(ties, operand.tap_shape, result.tap_shape, links)


def across(start: Value, end: Value, ties: Ties) -> Ties:
    """The same between two values on either side of the edge of a body."""
    old, new = start.tap_shape, end.tap_shape
    if len(old) == len(new) and start.body is not end.body:
        return ties
    # A scan's constant or carry is the same thing in all iterations.
    depth = min(len(start.body.loops), len(end.body.loops)) - (start.body is end.body)
    links = [Link(len(old) - back, len(new) - back) for back in range(1, len(start.shape) + 1)]
    return relinked(ties, old, new, [*(Link(axis, axis) for axis in range(depth)), *links])


def _links(step: Step, side: int, result: Value) -> list[Link]:
    name, params, old, new = step.name, step.params, step.inputs[side].shape, result.shape
    axes, index = range(len(old)), step.outputs.index(result)

    def paired(first: Iterable[int], second: Iterable[int]) -> list[Link]:
        return list(map(Link, first, second))

    def without(axes: Iterable[int], *left_out: Sequence[int]) -> list[int]:
        return [axis for axis in axes if not any(axis in own for own in left_out)]

    def whole(links: list[Link]) -> list[Link]:
        return [link for link in links if old[link.old] == new[link.new]]

    if name in UNCHANGED:
        return paired(axes, axes) if side == index else []
    if name == mark_p.name:
        return paired(axes, range(len(new)))
    if name == "transpose":
        return paired(params["permutation"], axes)
    if name == "broadcast_in_dim":
        return paired(axes, params["broadcast_dimensions"])
    if name == "stack":
        return paired(axes, without(range(len(new)), [params["axis"]]))
    if name == "slice":
        strides = params["strides"] or [1] * len(old)
        return [Link(axis, axis, params["start_indices"][axis]) for axis in axes if strides[axis] == 1]
    if name in ("concatenate", "split"):
        along = params["dimension" if name == "concatenate" else "axis"]
        shift = step.offsets[side + index]
        return [Link(axis, axis, shift * (axis == along)) for axis in axes]
    if name == "dot_general":
        contracting, batch = params["dimension_numbers"]
        free = without(axes, contracting[side], batch[side])
        first = len(new) - len(free) if side else len(batch[0])
        return paired(batch[side], itertools.count()) + paired(free, itertools.count(first))
    if name == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        return [] if side else whole([Link(numbers.lhs_spec[0], numbers.out_spec[0])])
    if name == pool_p.name:  # padded bags lie along the first axis of the ids and of their weights
        return [Link(1, 1)] if side == 0 else [Link(0, 0)] * (len(old) == 2)
    if name == "gather":
        numbers = params["dimension_numbers"]
        batch, mapped = without(range(len(new)), numbers.offset_dims), numbers.operand_batching_dims
        if side:
            return paired(axes, batch)
        links = paired(without(axes, numbers.collapsed_slice_dims, mapped), numbers.offset_dims)
        return whole(links) + paired(mapped, (batch[i] for i in numbers.start_indices_batching_dims))
    if name.startswith("scatter") and side:
        numbers = params["dimension_numbers"]
        batch, mapped = without(axes, numbers.update_window_dims), numbers.operand_batching_dims
        if side == 1:
            return paired(numbers.scatter_indices_batching_dims, mapped)
        windows = without(range(len(new)), numbers.inserted_window_dims, mapped)
        links = paired((batch[i] for i in numbers.scatter_indices_batching_dims), mapped)
        return whole(paired(numbers.update_window_dims, windows)) + links
    if name in ("while", "shard_map", "fft", "reshape") or name.endswith(("call", "callback")):
        return whole(paired(axes[:1], range(len(new))))  # they may mix any axis, but seldom the examples
    # Any other step works along the axes that it names, and leaves the rest alone.
    named = [params.get(key) for key in ("axis", "axes", "dimension", "dimensions")]
    mixed = [axis for own in named if own is not None for axis in np.ravel(own).tolist()]
    mixed += [axis for axis, size in enumerate(params.get("window_dimensions", ())) if size > 1]
    mixed += [axis for axis, padding in enumerate(params.get("padding_config", ())) if any(padding)]
    kept = without(axes, mixed)
    if len(new) == len(old):
        return paired(kept, kept) if name == "tile" else whole(paired(kept, kept))
    return whole(paired(kept, itertools.count())) if len(new) == len(kept) else []


def _before(value: Value, ties: Ties) -> list[tuple[Value, Ties]]:
    """The values that `value` is made from, and what becomes of its ties there."""
    step = value.producer
    if step is None or step.bodies:
        return [(source, across(value, source, ties)) for source in value.sources]
    if step.callee:
        return [(step.callee.outputs[step.outputs.index(value)], ties)]
    return [(x, through(step, side, value, ties, backward=True)) for side, x in enumerate(step.inputs)]


def dependence(result: Value) -> dict[Value, Ties]:
    """For each value that `result` is made from, the digits along which each element reaches only its own."""
    found = {result: of_axes(result.tap_shape, range(len(result.tap_shape)))}
    pending = [result]
    while pending:
        value = pending.pop()
        for source, ties in _before(value, found[value]):
            if (known := found.get(source)) is not None:
                ties = _tidy(part for tie in ties for part in _agreeing(known, tie))
            if ties != known:
                found[source] = ties
                pending.append(source)
    return found


def _agreeing(ties: Ties, other: Tie) -> Iterator[Tie]:
    parts = _within(ties, other.stride, other.size)
    return (tie for tie in parts if tie.origin * other.stride == other.origin * tie.stride)


def is_constant_along(value: Value, ties: Ties) -> bool:
    """Whether the program makes `value` the same all along those digits, by broadcasting."""
    seen, pending = set(), [(value, ties)]
    while pending:
        value, ties = pair = pending.pop()
        if not ties or pair in seen:
            continue
        seen.add(pair)
        before = _before(value, ties)
        repeats = value.producer is not None and value.producer.name in ("broadcast_in_dim", "tile")
        if not repeats and all(tied_size(own) < tied_size(ties) for _, own in before):
            return False
        pending += before
    return True


def _digits(size: int, ties: Ties) -> tuple[list[int], list[int]]:
    """A shape with an axis for each tie and for each gap, and an order that puts the ties' last."""
    shape = []
    for tie in reversed(ties):
        shape += [size // (tie.stride * tie.size), tie.size]
        size = tie.stride
    by_origin = sorted(range(len(ties)), key=lambda place: -ties[-1 - place].origin)
    return [*shape, size], [*range(0, len(shape) + 1, 2), *(2 * place + 1 for place in by_origin)]


def tied_last(array: jax.Array, ties: Ties) -> jax.Array:
    """`array` as a matrix, with a column for each value of the tied digits."""
    shape, order = _digits(array.size, ties)
    return array.reshape(shape).transpose(order).reshape(-1, tied_size(ties))


def _from_tied_last(matrix: jax.Array, ties: Ties) -> jax.Array:
    """The flat array that `tied_last` makes `matrix` of."""
    shape, order = _digits(matrix.size, ties)
    return matrix.reshape([shape[axis] for axis in order]).transpose(np.argsort(order)).ravel()


def in_groups(
    fn: Callable[[jax.Array], jax.Array], matrix: jax.Array, ties: Ties, columns: Ties
) -> jax.Array:
    """`fn` of `tied_last(array, columns)`, which it takes as `(other digits, array's ties, columns)`."""

    def with_columns(width: int) -> Ties:
        rows = (Tie(x.stride // _below(columns, x.stride) * width, x.size, x.origin * width) for x in ties)
        return _tidy([Tie(1, width, 1), *rows])

    width = matrix.shape[1]
    result = fn(tied_last(matrix, with_columns(width)).reshape(-1, tied_size(ties), width))
    return _from_tied_last(result, with_columns(result.shape[2])).reshape(len(matrix), -1)


def any_tied(flags: jax.Array, ties: Ties, shape: Shape) -> jax.Array:
    """For each element of an array of `shape`, whether one of the `flags` that it is tied to is set."""
    columns = tied_last(flags, _tidy(tie._replace(stride=tie.origin) for tie in ties)).any(0)
    spread = jnp.broadcast_to(columns, (math.prod(shape) // len(columns), len(columns)))
    return _from_tied_last(spread, ties).reshape(shape)
