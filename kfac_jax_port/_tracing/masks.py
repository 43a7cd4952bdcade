"""Which of a lookup's rows serve only losses that the batch masks, found without running the model."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from kfac_jax_port._primitives import LINEAR
from kfac_jax_port._tracing.program import Program, Value, downstream
from kfac_jax_port._tracing.ties import Link, Ties, any_tied, dependence, inverse, of_axes, relinked
from kfac_jax_port._tracing.uses import Lookup


def is_masked(program: Program, losses: Sequence[Value]) -> bool:
    """Whether the batch weighs the examples' `losses`, by weights that need no forward pass."""
    masked, reached = False, downstream(program, losses)
    for step in {value.producer for value in reached - {*losses} if value.producer}:
        if step.label in ("mul", "div", "select_n", "_where", "dot_general", "gather", "scatter-add"):
            first = next(value for value in step.inputs if value in reached)
            others = frozenset().union(*(other.origins for other in step.inputs if other is not first))
            if "params" in others:
                return False
            masked |= "batch" in others
        elif not (step.bodies or step.name in LINEAR or step.name.startswith("psum")):
            return False
    return masked


class Masks:
    """From the losses' weights to each lookup's live rows."""

    def __init__(self, program: Program, losses: Sequence[Value]) -> None:
        self.program, self.losses = program, losses

    @functools.cached_property
    def _ties(self) -> list[dict[Value, Ties]]:
        return [dependence(loss) for loss in self.losses]

    def live_rows(self, layer: Lookup, weights: Sequence[jax.Array]) -> jax.Array:
        output, live = layer.output, jnp.zeros(layer.output.tap_shape, bool)
        for loss, ties, weight in zip(self.losses, self._ties, weights, strict=True):
            if output in ties and live.size and weight.size:
                own = ties[output] or self._by_batch(output, loss)
                live |= any_tied(weight != 0, own, output.tap_shape)
        return layer.by_rows(live).any(1)

    def _by_batch(self, output: Value, loss: Value) -> Ties:
        """Where examples interact, as in an in-batch softmax, a row belongs to the one that gave its id."""
        size, shape = loss.tap_shape[:1], output.tap_shape
        if not size or "batch" not in output.origins:
            return ()
        arrays = (x for x in self.program.body.inputs if "batch" in x.origins and x.shape[:1] == size)
        ties, first = dependence(output), [Link(0, 0)]
        found = [relinked(ties[x], x.shape, loss.tap_shape, first) for x in arrays if x in ties]
        if shape[:1] == size:
            found.append(relinked(of_axes(shape, range(len(shape))), shape, loss.tap_shape, first))
        return inverse(next(filter(None, found), ()))
