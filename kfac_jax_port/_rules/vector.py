"""A lone bias or scale: `M G⁻¹`, sized by what it does to the sum or the product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, LayerMoments, OutputMoment, Outputs, linear
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Gradients, Leaves, MeasuredRule, Options, Steps
from kfac_jax_port._rules.damping import Damped, damp_output, feature_scales
from kfac_jax_port._rules.sizing import in_true_units, to_rate


class VectorState(NamedTuple):
    statistics: Any  # here `LayerMoments`, whose input is what multiplies each entry
    inverses: Damped


class Vector(MeasuredRule[VectorState]):
    title, kinds = "vector", ("kronecker",)

    def suits(self) -> bool:
        return super().suits() and self.block.is_vector

    def init(self, params: Leaves) -> VectorState:
        entries = self.block.shape[2:]
        statistics = LayerMoments(*map(self.zeros, (entries, (), self.block.factor_shapes[1], entries)))
        return VectorState(statistics, Damped.identity(None, statistics.output))

    def observe(self, activations: Activations, outputs: Outputs) -> LayerMoments:
        uses: Any = zip(activations.layers, outputs.live, strict=True)
        squares, rows = activations.total(
            linear.multiplier_sums(use, activations.taps, live) for use, live in uses
        )
        deviations = jnp.zeros(self.block.shape[::2], self.block.dtype)
        if self.block.reads_data and self.block.layer == "scale":
            deviations = activations.deviations(linear.multiplier_totals, outputs)
        return LayerMoments(squares, rows, outputs.moment, deviations)

    def for_fisher(self, statistics: LayerMoments) -> OutputMoment:
        return OutputMoment(statistics.output)

    def factors(self, statistics: OutputMoment) -> tuple[jax.Array, jax.Array]:
        return jnp.ones((len(statistics.output), 1), self.block.dtype), statistics.output

    def damp(self, statistics: LayerMoments, options: Options) -> Damped:
        return damp_output(
            statistics.output, None, options, settings.OUTPUT_DAMPING * feature_scales(statistics)
        )

    def scale(self, table_scale: Any, normalize: bool) -> Any:
        return settings.VECTOR_SCALE if normalize else 1.0

    def norms(self, gradients: Gradients) -> jax.Array:
        return abs(self.fold(gradients)[:, 0])

    def whiten(self, state: VectorState, norms: jax.Array) -> jax.Array:
        squares, mean = _multipliers(state.statistics)
        return norms * jax.lax.rsqrt(squares * mean[:, None])

    def apply(self, state: VectorState, context: Context) -> tuple[Steps, VectorState]:
        if not context.options.normalize:
            step = factors.right(self.fold(context.gradients), state.inverses.output)
            return self.unfold(in_true_units(step, state.inverses), context), state
        matrix, (squares, mean) = self.fold(context.averages), _multipliers(state.statistics)
        unit = factors.largest(matrix)
        step = factors.right(matrix / unit[:, None, None], state.inverses.output)
        change = factors.inner(step, step * squares[:, None])
        scale, typical = to_rate(self, change, unit, mean, state.inverses, context)
        return self.unfold(step * scale[:, None, None], context)._replace(typical=typical), state


def _multipliers(statistics: LayerMoments) -> tuple[jax.Array, jax.Array]:
    """The mean square of what multiplies each entry, over the mean of all; and that mean."""
    squares, mean = factors.standardize(statistics.mean_input)
    return jnp.maximum(squares, settings.INPUT_DAMPING * feature_scales(statistics)), mean
