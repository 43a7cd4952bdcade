"""A lone bias or scale by default: `M G⁻¹`, sized by what it does to the sum or the product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, Moments, Outputs, linear
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Damped, Gradients, Leaves, MeasuredRule, Options, Steps
from kfac_jax_port._rules.damping import damp_output
from kfac_jax_port._rules.sizing import sized


class ElementwiseState(NamedTuple):
    statistics: Moments  # its input has the squares of what multiplies each entry
    inverses: Damped


class Elementwise(MeasuredRule[ElementwiseState]):
    title, kinds, momentum_first, needs_orthogonalize = "elementwise", ("kronecker",), True, True

    def suits(self) -> bool:
        return super().suits() and self.block.is_vector

    def init(self, params: Leaves) -> ElementwiseState:
        outputs = self.zeros(self.block.factor_shapes[1])
        statistics = Moments(self.zeros(self.block.shape[2:]), self.zeros(), outputs)
        return ElementwiseState(statistics, Damped.identity(None, outputs))

    def observe(self, activations: Activations, outputs: Outputs) -> Moments:
        uses: Any = zip(activations.layers, outputs.live, strict=True)
        terms = (linear.multiplier_sums(use, activations.taps, live, self.block.dtype) for use, live in uses)
        squares, rows = activations.total(terms)
        return Moments(squares, rows, outputs.moment)

    def damp(self, statistics: Moments, options: Options) -> Damped:
        return damp_output(statistics.output, None, options, settings.ORTHOGONAL_OUTPUT_DAMPING)

    def scale(self, table_scale: Any, normalize: bool) -> Any:
        return settings.VECTOR_SCALE

    def norms(self, gradients: Gradients) -> jax.Array:
        return abs(self.fold(gradients)[:, 0])

    def whiten(self, state: ElementwiseState, norms: jax.Array) -> jax.Array:
        return norms * jax.lax.rsqrt(_multipliers(state.statistics)[0])

    def apply(self, state: ElementwiseState, context: Context) -> tuple[Steps, ElementwiseState]:
        matrix, (squares, mean) = self.fold(context.gradients), _multipliers(state.statistics)
        step = factors.right(
            matrix / factors.per_group(factors.largest(matrix), matrix), state.inverses.output
        )
        step = sized(self.block, step, factors.inner(step, step * squares[:, None]), state.inverses, context)
        return self.unfold(step * factors.per_group(jax.lax.rsqrt(mean), step), context), state


def _multipliers(statistics: Moments) -> tuple[jax.Array, jax.Array]:
    """The mean square of what multiplies each entry, over the mean of all; and that mean."""
    squares, mean = factors.standardize(statistics.mean_input)
    return jnp.maximum(squares, settings.UNSEEN_SHARE), mean
