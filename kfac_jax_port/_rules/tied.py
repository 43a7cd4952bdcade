"""A matrix that is used both ways round, such as a table that is also the decoder."""

from typing import Any, NamedTuple

import jax

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, Moments
from kfac_jax_port._rules.base import Context, Leaves, MeasuredRule, Options, Steps, Taps
from kfac_jax_port._rules.damping import Damped, damp_both
from kfac_jax_port._rules.kronecker import precondition
from kfac_jax_port._rules.sizing import in_true_units, to_rate


class TiedState(NamedTuple):
    statistics: tuple[Moments, ...]  # of the uses oriented like the block, a table's decoder; then the others
    inverses: Damped


class Tied(MeasuredRule[TiedState]):
    title, kinds = "tied", ("kronecker",)

    def suits(self) -> bool:
        return super().suits() and self.block.flipped

    @property
    def takes_average(self) -> bool:
        """It is not orthogonalized, so it needs no long memory, and one would slow the decoder."""
        return False

    def init(self, params: Leaves) -> TiedState:
        sides = self.block.factor_shapes
        moments = tuple(Moments(self.zeros(a), self.zeros(), self.zeros(g)) for a, g in (sides, sides[::-1]))
        return TiedState(moments, Damped.identity(moments[0].input, moments[0].output))

    def _directions(self, activations: Activations) -> list[Activations]:
        forward = [layer for layer in activations.layers if layer.folding == self.block.foldings[0]]
        flipped = [layer for layer in activations.layers if layer not in forward]
        return [activations._replace(layers=own) for own in (forward, flipped)]

    def observe_outputs(self, activations: Activations, cotangents: Taps) -> Any:
        (forward, flipped), block = self._directions(activations), self.block
        return forward.outputs(cotangents, block.output_full), flipped.outputs(cotangents, block.input_full)

    def observe(self, activations: Activations, outputs: Any) -> tuple[Moments, ...]:
        (forward, flipped), block = self._directions(activations), self.block
        return forward.moments(outputs[0], block.input_full), flipped.moments(outputs[1], block.output_full)

    def factors(self, statistics: tuple[Moments, ...]) -> tuple[jax.Array, jax.Array]:
        """Two Kronecker products become one: on each axis, each factor times its partner's trace."""

        def trace(factor: jax.Array, like: jax.Array) -> jax.Array:
            return factors.per_group(factors.trace(factor), like)

        (a1, g1), (a2, g2) = ((moments.mean_input, moments.output) for moments in statistics)
        inputs = a1 * trace(g1, a1) + g2 * trace(a2, g2)
        return factors.ratio(inputs, trace(inputs, inputs)), g1 * trace(a1, g1) + a2 * trace(g2, a2)

    def damp(self, statistics: tuple[Moments, ...], options: Options) -> Damped:
        return damp_both(*self.factors(statistics), options)

    def apply(self, state: TiedState, context: Context) -> tuple[Steps, TiedState]:
        matrix = self.fold(context.averages)
        if not context.options.normalize:
            return self.unfold(
                in_true_units(precondition(matrix, state.inverses)[0], state.inverses), context
            ), state
        unit, (inputs, mean) = factors.largest(matrix), factors.standardize(state.statistics[0].mean_input)
        step, _ = precondition(matrix / unit[:, None, None], state.inverses)
        change = factors.inner(step, factors.left(inputs, step))
        scale, typical = to_rate(self, change, unit, mean, state.inverses, context)
        return self.unfold(step * scale[:, None, None], context)._replace(typical=typical), state
