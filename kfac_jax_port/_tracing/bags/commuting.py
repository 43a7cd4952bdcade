"""Linear maps that all rows go through alike. A sum after one is as good as a sum before it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._tracing.bags import listing as lists
from kfac_jax_port._tracing.bags.listing import Listing
from kfac_jax_port._tracing.bags.sums import Passage, Stage, Sums
from kfac_jax_port._tracing.linear import widened
from kfac_jax_port._tracing.program import Value
from kfac_jax_port._tracing.ties import (
    is_constant_along,
    of_axes,
    tied_last,
    tied_size,
    untied_shape,
)
from kfac_jax_port._tracing.uses import Taps


def scales_features(at: Passage) -> bool:
    """Whether the other operand is one vector for all rows."""
    side, other = 1 - at.side, at.step.inputs[1 - at.side]
    is_vector = other.tap_size == tied_size(at.ties) == tied_size(at.ties_of(side)) and not at.repeats
    return is_vector and not is_constant_along(other, at.ties_of(side))


def shared_map(at: Passage) -> Sums | None:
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

        def back(taps: Taps, cotangent: jax.Array) -> jax.Array:
            return cotangent[:, start : start + tied_size(parent.ties)]

    elif (step.name, at.side) in (("mul", 0), ("mul", 1), ("div", 0)) and scales_features(at):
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
            return jnp.matmul(cotangent, kernel, precision=jax.lax.Precision.HIGHEST)

    else:
        return None

    def listing(_: Taps, old: Listing) -> Listing:
        return lists.mapped(lambda x: x.reshape(*untied_shape(shape, ties), -1), old)

    stage = Stage.IN_USE if at.stage >= Stage.FUSED else Stage.WEIGHED
    changed: dict[str, Any] = {
        "value": at.value,
        "ties": ties,
        "stage": stage,
        "listing": listing,
        "operands": operands,
    }
    return dataclasses.replace(parent, parents=(parent,), pools=False, maps=(*parent.maps, back), **changed)
