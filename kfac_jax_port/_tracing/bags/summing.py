"""What each linear step makes of sums of rows. Those that weigh and add them are here."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from kfac_jax_port._primitives import MOVES, UNCHANGED
from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.commuting import mapped
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.bags.moving import gathered, move
from kfac_jax_port._tracing.bags.sums import Passage, Stage, Sums, may_repeat
from kfac_jax_port._tracing.linear import over_loops, widened
from kfac_jax_port._tracing.program import Step, Value
from kfac_jax_port._tracing.rearrange import static_scalar
from kfac_jax_port._tracing.ties import (
    is_constant_along,
    tied_last,
)
from kfac_jax_port._tracing.uses import Taps

_WINDOW_STEPS = ("window_strides", "base_dilation", "window_dilation")


def after_step(step: Step, value: Value, known: Mapping[Value, Sums]) -> Sums | None:
    """What the step's result `value` is, or None if it is no array of sums."""
    parents = {side: known[x] for side, x in enumerate(step.inputs) if x in known and x in value.sources}
    rule = move if step.name in (*UNCHANGED, *MOVES) else _RULES.get(step.name)
    if rule is None or not value.is_float or not value.tap_size:
        return None
    at = Passage(step, value, parents)
    return (mapped(at) or rule(at)) if step.name == "concatenate" else (rule(at) or mapped(at))


class _Weights:
    """What multiplies the rows. A mask that differs by feature, as dropout's, counts by its RMS."""

    def __init__(self, at: Passage, side: int) -> None:
        self.value, self.ties, self.shape = at.step.inputs[side], at.ties_of(side), at.shape_of(side)
        self.is_learned = "params" in self.value.origins
        self.is_exact = is_constant_along(self.value, self.ties)
        self.fits = self.is_exact or (not self.is_learned and _is_mask(self.value))

    def read(self, taps: Taps, fn: Callable[[jax.Array], jax.Array] = widened) -> jax.Array:
        matrix = tied_last(fn(taps[self.value]), self.ties)
        weights = matrix[:, 0] if self.is_exact else jnp.sqrt(jnp.mean(matrix * matrix, 1))
        return weights.reshape(*self.shape, 1)

    def result(self, at: Passage, listing: Callable[..., Listing]) -> Sums | None:
        """Of an elementwise step. Data that weighs a finished sum, as a mean's count does, joins the bag."""
        if not self.fits or any(self.is_learned or not may_repeat(own) for own in at.repeats):
            return None
        is_plain = self.is_exact and not self.is_learned
        stage = max(at.stage, Stage.WEIGHED) if is_plain or at.stage < Stage.FUSED else Stage.IN_USE
        pools = stage == Stage.SUMMED or (stage == Stage.FUSED and static_scalar(self.value) is None)
        is_exact = self.is_exact and all(own.is_exact for own in at.parents.values())
        fields = {"is_exact": is_exact, "is_learned": self.is_learned, "operands": (self.value,)}
        return at.result(listing, stage=stage, pools=pools, **fields)


def _is_mask(value: Value) -> bool:
    """Whether it is made of flags, and at most scaled."""
    step = value.producer
    if not value.shape or value.aval.dtype == bool:
        return True
    return (
        step is not None
        and step.name in (*UNCHANGED, *MOVES, "mul", "div")
        and all(map(_is_mask, step.inputs))
    )


def _add(at: Passage) -> Sums | None:
    signs = [-1 if (at.step.name, side) in (("sub", 1), ("neg", 0)) else 1 for side in at.parents]

    def listing(_: Taps, *parents: Listing) -> Listing:
        signed = (
            x if sign > 0 else lists.weighed(x, jnp.negative) for x, sign in zip(parents, signs, strict=True)
        )
        return lists.added([*map(at.broadcast, signed)])

    if not all(map(may_repeat, at.repeats)):
        return None
    return at.result(listing, stage=Stage.SUMMED, pools=True) if len(signs) > 1 else at.result(listing)


def _multiply(at: Passage) -> Sums | None:
    if len(at.parents) > 1 or (at.step.name, at.side) == ("div", 1):
        return None
    weights = _Weights(at, 1 - at.side)
    if weights.is_learned and at.ties and weights.value.tap_size == 1:
        return None  # as a map, it leaves the step what it is with the factor after the sum

    def listing(taps: Taps, parent: Listing) -> Listing:
        factor = weights.read(taps, lambda x: 1 / widened(x) if at.step.name == "div" else widened(x))
        return lists.weighed(at.broadcast(parent), lambda old: old * at.aligned(factor))

    return weights.result(at, listing)


def _select(at: Passage) -> Sums | None:
    weights = _Weights(at, 0)

    def listing(taps: Taps, *parents: Listing) -> Listing:
        def case(side: int, parent: Listing) -> Listing:
            share = at.aligned(weights.read(taps, lambda x: (x == side - 1).astype(jnp.float32)))
            return lists.weighed(at.broadcast(parent), lambda old: jnp.where(share > 0, old * share, 0))

        return lists.added([*map(case, at.parents, parents)])

    return weights.result(at, listing)


def _reduce(at: Passage) -> Sums | None:
    axes = [axis + at.depth for axis in at.params["axes"]]
    # Without features, an axis of length one may stand for them.
    if not at.ties and all(at.first.shape[axis] == 1 for axis in axes):
        return at.result(lambda _, parent: lists.summed(parent, axes))
    return at.result(lambda _, parent: lists.summed(parent, axes), stage=Stage.SUMMED, pools=True)


def _contract(at: Passage) -> Sums | None:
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
    fields["is_learned"] = weights.is_learned
    return at.result(
        listing, stage=Stage.SUMMED, pools=terms > 1 or bool(at.ties and contracting[0]), **fields
    )


def _scatter(at: Passage) -> Sums | None:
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
        targets = over_loops(lambda x, i: gathered(at, x, i, reverse, sizes), at.value)(sums, taps[indices])
        flat = flat._replace(sums=targets.ravel()[flat.sums - 1], size=sums.size)
        return lists.added([*parents[:-1], lists.of_flat(at.value, flat, sums)])

    ragged = frozenset([at.value, *(at.parents[0].ragged if 0 in at.parents else ())])
    return at.result(listing, stage=Stage.SUMMED, pools=True, operands=(indices,), ragged=ragged)


def _slide(at: Passage) -> Sums | None:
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


_RULES: dict[str, Callable[[Passage], Sums | None]] = {
    **dict.fromkeys(("add", "add_any", "sub", "neg"), _add),
    **dict.fromkeys(("mul", "div"), _multiply),
    **dict.fromkeys(("cumsum", "reduce_window_sum"), _slide),
    "select_n": _select,
    "reduce_sum": _reduce,
    "dot_general": _contract,
    "scatter-add": _scatter,
}
