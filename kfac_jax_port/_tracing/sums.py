"""What each linear step makes of an array whose elements are weighted sums of a table's rows."""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port._tracing import listing as lists
from kfac_jax_port._tracing.linear import over_loops, widened
from kfac_jax_port._tracing.listing import Listing
from kfac_jax_port._tracing.primitives import MOVES, SELECTIONS, UNCHANGED
from kfac_jax_port._tracing.program import Step, Value
from kfac_jax_port._tracing.rearrange import static_scalar
from kfac_jax_port._tracing.ties import (
    Ties,
    is_constant_along,
    of_axes,
    through,
    tied_last,
    tied_size,
    untied_shape,
)
from kfac_jax_port._tracing.uses import Taps

_HIGHEST = jax.lax.Precision.HIGHEST


class Stage(enum.IntEnum):
    LOOKED_UP = enum.auto()  # and at most moved
    WEIGHED = enum.auto()
    FUSED = enum.auto()  # by `embedding_bag`
    SUMMED = enum.auto()
    IN_USE = enum.auto()  # summed, and then given to a layer


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """A value that is such an array, plus anything that does not come from these rows."""

    value: Value
    ties: Ties  # to the features
    stage: Stage
    listing: Callable[..., Listing]  # from the taps and the parents' listings
    parents: tuple["Sums", ...] = ()
    operands: tuple[Value, ...] = ()  # the taps that its step reads
    pools: bool = False  # its step is part of a bag, and not just what happens to follow one
    is_exact: bool = True  # each term has one weight for all features
    ragged: frozenset[Value] = frozenset()  # the sums of unequal lengths that are among its terms
    # Maps that all rows go through commute with the sums. These take a cotangent back through each.
    maps: tuple[Callable[[Taps, jax.Array], jax.Array], ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return untied_shape(self.value.tap_shape, self.ties)


def following(value: Value, ties: Sequence[Ties], parents: Sequence[Sums], **fields: Any) -> Sums | None:
    """`value`, if its parents' features arrive whole and at the same `ties`."""
    ragged = [key for parent in parents for key in parent.ragged]
    size = tied_size(parents[0].ties)
    if len({*ties}) > 1 or len({own.maps for own in parents}) > 1 or len(ragged) > len({*ragged}):
        return None
    if tied_size(ties[0]) != size or math.prod(untied_shape(value.tap_shape, ties[0])) * size != _size(value):
        return None
    inherited = {
        "stage": max(parent.stage for parent in parents),
        "is_exact": all(parent.is_exact for parent in parents),
        "ragged": frozenset(ragged),
        "maps": parents[0].maps,
    }
    return Sums(value, ties[0], parents=tuple(parents), **(inherited | fields))


def _size(value: Value) -> int:
    return math.prod(value.tap_shape)


def may_repeat(parent: Sums) -> bool:
    """A bag that goes into many sums is an input of what follows. Listing those would square their number."""
    return parent.stage < Stage.FUSED


def after_step(step: Step, value: Value, known: Mapping[Value, Sums]) -> Sums | None:
    """What the step's result `value` is, or None if it is no array of sums."""
    parents = {side: known[x] for side, x in enumerate(step.inputs) if x in known and x in value.sources}
    rule = _move if step.name in (*UNCHANGED, *MOVES) else _RULES.get(step.name)
    if rule is None or not value.is_float or not _size(value):
        return None
    return rule(_Step(step, value, parents)) or _shared_map(_Step(step, value, parents))


class _Step:
    def __init__(self, step: Step, value: Value, parents: dict[int, Sums]) -> None:
        self.step, self.value, self.parents, self.params = step, value, parents, step.params
        self.arrived = [through(step, side, value, own.ties) for side, own in parents.items()]
        self.ties, self.depth = self.arrived[0], len(value.body.loops)
        self.shape = untied_shape(value.tap_shape, self.ties)
        self.side, self.first = next(iter(parents.items()))
        self.stage = max(own.stage for own in parents.values())

    def result(self, listing: Callable[..., Listing], **fields: Any) -> Sums | None:
        return following(self.value, self.arrived, [*self.parents.values()], listing=listing, **fields)

    def ties_of(self, side: int) -> Ties:
        return through(self.step, side, self.value, self.ties, backward=True)

    def shape_of(self, side: int) -> tuple[int, ...]:
        return untied_shape(self.step.inputs[side].tap_shape, self.ties_of(side))

    def aligned(self, array: jax.Array) -> jax.Array:
        """With as many axes as the result's lists, where the operand was a scalar."""
        return jnp.expand_dims(array, range(self.depth, self.depth + len(self.shape) + 1 - array.ndim))

    def broadcast(self, listing: Listing) -> Listing:
        return lists.mapped(lambda x: jnp.broadcast_to(self.aligned(x), (*self.shape, x.shape[-1])), listing)

    @property
    def repeats(self) -> list[Sums]:
        return [own for own in self.parents.values() if math.prod(own.shape) < math.prod(self.shape)]


class _Weights:
    """An operand that multiplies the rows. Where it differs by feature, as in dropout, its RMS counts."""

    def __init__(self, at: _Step, side: int) -> None:
        self.value, self.ties, self.shape = at.step.inputs[side], at.ties_of(side), at.shape_of(side)
        self.is_learned = "params" in self.value.origins
        self.is_exact = is_constant_along(self.value, self.ties)
        # One that is learned and differs by feature or by sum is another layer's output, or a kernel.
        self.fits = not self.is_learned or self.is_exact

    def read(self, taps: Taps, fn: Callable[[jax.Array], jax.Array] = widened) -> jax.Array:
        matrix = tied_last(fn(taps[self.value]), self.ties)
        weights = matrix[:, 0] if self.is_exact else jnp.sqrt(jnp.mean(matrix * matrix, 1))
        return weights.reshape(*self.shape, 1)

    def result(self, at: _Step, listing: Callable[..., Listing]) -> Sums | None:
        """Of an elementwise step. Data that weighs a finished sum, as a mean's count does, joins the bag."""
        if not self.fits or any(self.is_learned or not may_repeat(own) for own in at.repeats):
            return None
        is_plain = self.is_exact and not self.is_learned
        stage = max(at.stage, Stage.WEIGHED) if is_plain or at.stage < Stage.FUSED else Stage.IN_USE
        pools = stage == Stage.SUMMED or (stage == Stage.FUSED and static_scalar(self.value) is None)
        is_exact = self.is_exact and all(own.is_exact for own in at.parents.values())
        return at.result(listing, stage=stage, pools=pools, is_exact=is_exact, operands=(self.value,))


def _add(at: _Step) -> Sums | None:
    signs = [-1 if (at.step.name, side) in (("sub", 1), ("neg", 0)) else 1 for side in at.parents]

    def listing(_: Taps, *parents: Listing) -> Listing:
        signed = (
            x if sign > 0 else lists.weighed(x, jnp.negative) for x, sign in zip(parents, signs, strict=True)
        )
        return lists.added([*map(at.broadcast, signed)])

    if not all(map(may_repeat, at.repeats)):
        return None
    return at.result(listing, stage=Stage.SUMMED, pools=True) if len(signs) > 1 else at.result(listing)


def _multiply(at: _Step) -> Sums | None:
    if len(at.parents) > 1 or (at.step.name, at.side) == ("div", 1) or _scales_features(at):
        return None
    weights = _Weights(at, 1 - at.side)

    def listing(taps: Taps, parent: Listing) -> Listing:
        factor = weights.read(taps, lambda x: 1 / widened(x) if at.step.name == "div" else widened(x))
        return lists.weighed(at.broadcast(parent), lambda old: old * at.aligned(factor))

    return weights.result(at, listing)


def _select(at: _Step) -> Sums | None:
    weights = _Weights(at, 0)

    def listing(taps: Taps, *parents: Listing) -> Listing:
        def case(side: int, parent: Listing) -> Listing:
            share = at.aligned(weights.read(taps, lambda x: (x == side - 1).astype(jnp.float32)))
            return lists.weighed(at.broadcast(parent), lambda old: jnp.where(share > 0, old * share, 0))

        return lists.added([*map(case, at.parents, parents)])

    return weights.result(at, listing)


def _reduce(at: _Step) -> Sums | None:
    axes = [axis + at.depth for axis in at.params["axes"]]
    # Without features, an axis of length one may stand for them.
    if not at.ties and all(at.first.shape[axis] == 1 for axis in axes):
        return at.result(lambda _, parent: lists.summed(parent, axes))
    return at.result(lambda _, parent: lists.summed(parent, axes), stage=Stage.SUMMED, pools=True)


def _contract(at: _Step) -> Sums | None:
    if len(at.parents) > 1:
        return None
    weights, (contracting, batch) = _Weights(at, 1 - at.side), at.params["dimension_numbers"]
    free = [len(x.shape) - len(contracting[0]) - len(batch[0]) for x in at.step.inputs]
    first, rank = at.depth + len(batch[0]), len(at.shape)

    def joint(side: int, array: jax.Array) -> jax.Array:
        """With the result's axes, and then the contracted ones."""
        last = range(array.ndim - 1 - len(contracting[side]), array.ndim - 1)
        axes = [axis + at.depth for axis in (*batch[side], *contracting[side])]
        array = jnp.moveaxis(array, axes, [*range(at.depth, first), *last])
        return jnp.expand_dims(array, range(first, first + free[0]) if side else range(first + free[0], rank))

    def listing(taps: Taps, parent: Listing) -> Listing:
        factor = joint(1 - at.side, weights.read(taps))
        products = lists.weighed(lists.mapped(lambda x: joint(at.side, x), parent), lambda old: old * factor)
        return lists.summed(products, range(rank, rank + len(contracting[0])))

    terms = math.prod(at.first.shape[axis + at.depth] for axis in contracting[at.side])
    repeats = terms * math.prod(at.shape) > math.prod(at.first.shape)
    if not weights.fits or (repeats and (weights.is_learned or not may_repeat(at.first))):
        return None
    fields = {"is_exact": weights.is_exact and at.first.is_exact, "operands": (weights.value,)}
    return at.result(
        listing, stage=Stage.SUMMED, pools=terms > 1 or bool(at.ties and contracting[0]), **fields
    )


def _scatter(at: _Step) -> Sums | None:
    numbers, indices = at.params["dimension_numbers"], at.step.inputs[1]
    reverse = jax.lax.GatherDimensionNumbers(
        numbers.update_window_dims,
        numbers.inserted_window_dims,
        numbers.scatter_dims_to_operand_dims,
        numbers.operand_batching_dims,
        numbers.scatter_indices_batching_dims,
    )
    if 2 not in at.parents:
        return at.result(lambda _, parent: parent)
    windows = iter(at.parents[2].shape[axis + at.depth] for axis in numbers.update_window_dims)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    sizes = [1 if axis in single else next(windows) for axis in range(len(at.value.shape))]

    def listing(taps: Taps, *parents: Listing) -> Listing:
        sums, flat = lists.numbered(at.shape), lists.flattened(parents[-1])
        targets = over_loops(lambda x, i: _gather(at, x, i, reverse, sizes), at.value)(sums, taps[indices])
        flat = flat._replace(sums=targets.ravel()[flat.sums - 1], size=sums.size)
        return lists.added([*parents[:-1], lists.of_flat(at.value, flat, sums)])

    ragged = frozenset([at.value, *(at.parents[0].ragged if 0 in at.parents else ())])
    return at.result(listing, stage=Stage.SUMMED, pools=True, operands=(indices,), ragged=ragged)


def _gather(at: _Step, array: jax.Array, indices: jax.Array, numbers: Any, sizes: Sequence[int]) -> jax.Array:
    """Unless the step clips an index that is out of range, no gradient passes it."""
    mode = "clip" if at.params["mode"] == jax.lax.GatherScatterMode.CLIP else "fill"
    return jax.lax.gather(array, indices, numbers, sizes, mode=mode, fill_value=0)


def _slide(at: _Step) -> Sums | None:
    """Sums over a window that slides along the rows. A cumulative sum is one of the whole length."""
    old, ones = at.first.shape[at.depth :], [1] * len(at.value.shape)
    if at.step.name == "cumsum":
        window = [size if axis == at.params["axis"] else 1 for axis, size in enumerate(old)]
        padding = [(0, size - 1) if at.params["reverse"] else (size - 1, 0) for size in window]
    else:
        window, padding = at.params["window_dimensions"], at.params["padding"]
    strides, spread, gaps = (at.params.get(key, ones) for key in _WINDOW_STEPS)

    def windows(array: jax.Array) -> jax.Array:
        config = [*[(0, 0, 0)] * at.depth, *((*own, n - 1) for own, n in zip(padding, spread, strict=True))]
        array = jax.lax.pad(array, jnp.zeros((), array.dtype), [*config, (0, 0, 0)])
        for axis, (size, stride, gap) in enumerate(zip(window, strides, gaps, strict=True), at.depth):
            if (size, stride) != (1, 1):
                places = stride * jnp.arange(at.shape[axis])[:, None] + gap * jnp.arange(size)
                array = jax.lax.collapse(jnp.moveaxis(jnp.take(array, places, axis), axis + 1, -2), -2)
        return array

    if not may_repeat(at.first):
        return None
    return at.result(lambda _, parent: lists.mapped(windows, parent), stage=Stage.SUMMED, pools=True)


def _move(at: _Step) -> Sums | None:
    name, inputs = at.step.name, at.step.inputs
    if name in UNCHANGED:
        return at.result(lambda _, parent: parent) if len(inputs) == 1 else None
    sides = range(len(inputs) if name in ("concatenate", "stack") else 1)
    indices = tuple(inputs[1:]) if name in ("gather", "dynamic_slice") else ()
    is_whole = all(tied_size(at.ties_of(side)) == tied_size(at.first.ties) for side in sides)
    repeats = at.repeats if name in ("broadcast_in_dim", "tile", "gather") else []
    repeats += [at.first] if name == "gather" and at.first.ragged else []
    if not is_whole or not at.parents.keys() <= {*sides} or (repeats and not may_repeat(at.first)):
        return None

    def listing(taps: Taps, *parents: Listing) -> Listing:
        def move(*arrays: jax.Array) -> jax.Array:
            return over_loops(lambda *xs: _moved(at, *xs), at.value)(*arrays, *(taps[x] for x in indices))

        by_side = dict(zip(at.parents, parents, strict=True))
        return lists.moved(move, [by_side.get(side, {}) for side in sides], [*map(at.shape_of, sides)])

    selects = name in SELECTIONS and at.stage not in (
        Stage.WEIGHED,
        Stage.IN_USE,
    )  # so the rest is not counted
    return at.result(listing, operands=indices, pools=selects)


def _moved(at: _Step, array: jax.Array, *others: jax.Array) -> jax.Array:
    """The step, for operands that lack the features."""
    name, params, shape = at.step.name, at.params, at.shape[at.depth :]
    full, index = at.step.inputs[0].shape, at.step.outputs.index(at.value)

    def shrunk(positions: Sequence[int]) -> list[int]:
        return [n * new // old for n, new, old in zip(positions, array.shape, full, strict=True)]

    if name in ("reshape", "squeeze"):
        return array.reshape(shape)
    if name == "broadcast_in_dim":
        return jax.lax.broadcast_in_dim(array, shape, params["broadcast_dimensions"])
    if name == "slice":
        corners = map(shrunk, (params["start_indices"], params["limit_indices"]))
        return jax.lax.slice(array, *corners, params["strides"])
    if name == "split":
        ends = np.cumsum(params["sizes"]) * array.shape[params["axis"]] // full[params["axis"]]
        return jnp.split(array, ends[:-1], params["axis"])[index]
    if name == "unstack":
        return jax.lax.index_in_dim(array, index, params["axis"], keepdims=False)
    if name == "gather":
        return _gather(at, array, others[0], params["dimension_numbers"], shrunk(params["slice_sizes"]))
    if name == "dynamic_slice":
        return jax.lax.dynamic_slice(array, others, shape, allow_negative_indices=False)
    if name == "pad":
        return jax.lax.pad(array, jnp.zeros((), array.dtype), params["padding_config"])
    if name in ("concatenate", "stack"):
        return getattr(jnp, name)([array, *others], params["axis" if name == "stack" else "dimension"])
    return at.step.eqn.primitive.bind(array, **params)


def _scales_features(at: _Step) -> bool:
    """Whether the other operand is one vector for all rows."""
    side, other = 1 - at.side, at.step.inputs[1 - at.side]
    is_vector = _size(other) == tied_size(at.ties) == tied_size(at.ties_of(side)) and not at.repeats
    return is_vector and not is_constant_along(other, at.ties_of(side))


def _shared_map(at: _Step) -> Sums | None:
    """A step that changes the features of all rows alike: a scale, a kernel, or more columns beside them."""
    step, parent, shape = at.step, at.first, at.value.tap_shape
    operands: tuple[Value, ...] = tuple(x for x in step.inputs if x is not parent.value)
    if len(at.parents) > 1:
        return None

    def holds_features(axes: Sequence[int]) -> bool:
        return bool(parent.ties) and parent.ties == of_axes(
            parent.value.tap_shape, [a + at.depth for a in axes]
        )

    if step.name == "concatenate" and holds_features([axis := at.params["dimension"]]):
        ties, operands = of_axes(shape, [axis + at.depth]), ()
        start = sum(value.shape[axis] for value in step.inputs[: at.side])

        def back(_: Taps, cotangent: jax.Array) -> jax.Array:
            return cotangent[:, start : start + tied_size(parent.ties)]

    elif (step.name, at.side) in (("mul", 0), ("mul", 1), ("div", 0)) and _scales_features(at):
        ties = at.ties

        def back(taps: Taps, cotangent: jax.Array) -> jax.Array:
            scale = tied_last(widened(taps[operands[0]]), at.ties_of(1 - at.side))
            return cotangent / scale if step.name == "div" else cotangent * scale

    elif step.name == "dot_general" and not at.depth and not at.params["dimension_numbers"][1][0]:
        contracting = at.params["dimension_numbers"][0]
        free = len(operands[0].shape) - len(contracting[0])
        if not holds_features(contracting[at.side]) or "batch" in operands[0].origins:
            return None
        ties = of_axes(shape, range(free) if at.side else range(len(shape) - free, len(shape)))

        def back(taps: Taps, cotangent: jax.Array) -> jax.Array:
            kernel = tied_last(
                widened(taps[operands[0]]), of_axes(operands[0].shape, contracting[1 - at.side])
            )
            return jnp.matmul(cotangent, kernel, precision=_HIGHEST)

    else:
        return None

    def listing(_: Taps, old: Listing) -> Listing:
        return lists.mapped(lambda x: x.reshape(*untied_shape(shape, ties), -1), old)

    stage = Stage.IN_USE if at.stage >= Stage.FUSED else Stage.WEIGHED
    changed = {"value": at.value, "ties": ties, "stage": stage, "listing": listing, "operands": operands}
    return dataclasses.replace(parent, parents=(parent,), pools=False, maps=(*parent.maps, back), **changed)


_WINDOW_STEPS = ("window_strides", "base_dilation", "window_dilation")
_RULES: dict[str, Callable[[_Step], Sums | None]] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg"), _add),
    **dict.fromkeys(("mul", "div"), _multiply),
    **dict.fromkeys(("cumsum", "reduce_window_sum"), _slide),
    "select_n": _select,
    "reduce_sum": _reduce,
    "dot_general": _contract,
    "scatter-add": _scatter,
}
