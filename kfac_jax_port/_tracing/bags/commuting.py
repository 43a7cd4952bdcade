"""Linear maps of the features. One that all of a bag's rows go through may as well follow their sum."""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._primitives import UNCHANGED
from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.bags.sums import Map, Passage, Stage, Sums, carried
from kfac_jax_port._tracing.linear import widened
from kfac_jax_port._tracing.program import Value
from kfac_jax_port._tracing.ties import Ties, complement, of_axes, through, tied_last, tied_size, untied_shape
from kfac_jax_port._tracing.uses import Taps


def mapped(at: Passage) -> Sums | None:
    """A step that scales the features, multiplies them by a matrix, adds them up, or joins them to others."""
    rule = _RULES.get(at.step.name)
    return rule(at) if rule and len(at.parents) == 1 and at.first.ties and at.first.is_exact else None


def _result(
    at: Passage, ties: Ties, key: Hashable, back: Any, varies: Ties = (), **fields: Any
) -> Sums | None:
    parent, shape = at.first, untied_shape(at.value.tap_shape, ties)
    if (maps := carried(at.first.maps, at.moves[at.side])) is None:
        return None

    def listing(_: Taps, old: Listing) -> Listing:
        return lists.mapped(lambda x: x.reshape(*shape, -1), old)

    changed: dict[str, Any] = {"listing": listing, "operands": (), "pools": False}
    changed |= {"stage": Stage.IN_USE if at.stage >= Stage.FUSED else Stage.WEIGHED, **fields}
    maps = (*maps, Map(key, varies, back))
    return dataclasses.replace(parent, value=at.value, ties=ties, parents=(parent,), maps=maps, **changed)


def _with_operand(at: Passage, ties: Ties, features: Ties, back: Callable[..., jax.Array]) -> Sums | None:
    """`back` takes a cotangent and the other operand, as a matrix whose columns are its `features`."""
    side = 1 - at.side
    operand = _unmoved(at.step.inputs[side])
    varies = through(at.step, side, at.value, complement(features, operand.tap_size))

    def through_operand(taps: Taps, cotangent: jax.Array) -> jax.Array:
        return back(cotangent, tied_last(widened(taps[operand]), features))

    return _result(at, ties, (at.step.name, operand, features), through_operand, varies, operands=(operand,))


def _unmoved(value: Value) -> Value:
    """The first value with the same elements in the same order, by which two uses of one are known."""
    while (step := value.producer) and len(step.inputs) == 1 and step.inputs[0].tap_size == value.tap_size:
        is_reshape = step.name == "reshape" and step.params["dimensions"] is None
        if not (is_reshape or step.name in (*UNCHANGED, "broadcast_in_dim", "squeeze")):
            break
        value = step.inputs[0]
    return value


def _scaled(at: Passage) -> Sums | None:
    if (at.step.name, at.side) == ("div", 1) or at.repeats:
        return None
    features, divides = at.ties_of(1 - at.side), at.step.name == "div"
    if tied_size(features) not in (1, tied_size(at.first.ties)):
        return None
    return _with_operand(at, at.ties, features, jnp.divide if divides else jnp.multiply)


def _multiplied(at: Passage) -> Sums | None:
    (contracting, batch), other = at.params["dimension_numbers"], at.step.inputs[1 - at.side]
    theirs = (*contracting[1 - at.side], *batch[1 - at.side])
    free = [axis for axis in range(len(other.shape)) if axis not in theirs]
    if not _are_features(at, contracting[at.side]):
        return None
    first = at.depth + (len(batch[0]) if at.side else len(at.value.shape) - len(free))
    features = of_axes(other.tap_shape, [axis + at.depth for axis in (*free, *contracting[1 - at.side])])

    def back(cotangent: jax.Array, kernels: jax.Array) -> jax.Array:
        kernels = kernels.reshape(*cotangent.shape[1:], -1)
        return jnp.einsum("gvo,voi->gvi", cotangent, kernels, precision=jax.lax.Precision.HIGHEST)

    return _with_operand(at, of_axes(at.value.tap_shape, range(first, first + len(free))), features, back)


def _added_up(at: Passage) -> Sums | None:
    def back(_: Taps, cotangent: jax.Array) -> jax.Array:
        return jnp.broadcast_to(cotangent, (*cotangent.shape[:2], tied_size(at.first.ties)))

    def listing(_: Taps, old: Listing) -> Listing:
        return lists.summed(old, [axis + at.depth for axis in at.params["axes"]])

    fields: dict[str, Any] = {"listing": listing}
    if math.prod(at.first.shape) > at.value.tap_size:  # it adds up rows too
        fields |= {"stage": Stage.SUMMED, "pools": True}
    return None if at.ties else _result(at, (), "sum", back, **fields)


def _joined(at: Passage) -> Sums | None:
    axis = at.params["dimension"]
    start = at.step.offsets[at.side]

    def back(_: Taps, cotangent: jax.Array) -> jax.Array:
        return cotangent[..., start : start + tied_size(at.first.ties)]

    ties = of_axes(at.value.tap_shape, [axis + at.depth])
    return _result(at, ties, ("columns", start), back) if _are_features(at, [axis]) else None


def _are_features(at: Passage, axes: Any) -> bool:
    return at.first.ties == of_axes(at.first.value.tap_shape, [axis + at.depth for axis in axes])


_RULES: dict[str, Callable[[Passage], Sums | None]] = {
    "mul": _scaled,
    "div": _scaled,
    "dot_general": _multiplied,
    "reduce_sum": _added_up,
    "concatenate": _joined,
}
