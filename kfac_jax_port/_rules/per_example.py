"""`"diagonal"` and `"full"`: a parameter as one long vector, whose factor sums over the examples."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, OutputMoment, Outputs, per_example
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Leaves, MeasuredRule, Options, Steps
from kfac_jax_port._rules.damping import Damped, damp_output
from kfac_jax_port._rules.sizing import against_typical, fade, in_true_units, inverse_root, sized_by_parameter
from kfac_jax_port._rules.vector import VectorState
from kfac_jax_port._tracing import Layer, Lookup, Taps, Value


class PerExample(MeasuredRule[VectorState]):
    title, kinds = "per example", ("diagonal", "full")

    def label(self) -> str:
        return self.block.kind

    def takes_row_sparse(self) -> bool:
        return self.block.is_table and not self.block.output_full

    def stack_key(self) -> Hashable:
        return self.block.factor_shapes, self.block.is_table  # a table has no momentum

    def init(self, params: Leaves) -> VectorState:
        zeros = self.zeros(self.block.factor_shapes[1])
        return VectorState(OutputMoment(zeros), Damped.identity(None, zeros))

    def taps(self, layer: Layer) -> tuple[Value, ...]:
        return layer.operands + (layer.gradient_operands if isinstance(layer, Lookup) else ())

    def observe_outputs(self, activations: Activations, cotangents: Taps) -> Outputs:
        terms = per_example.second_moments(self.block, activations.layers, activations.taps, cotangents)
        return Outputs(activations.total(terms), [])

    def observe(self, activations: Activations, outputs: Outputs) -> OutputMoment:
        return OutputMoment(outputs.moment)

    def factors(self, statistics: OutputMoment) -> tuple[jax.Array, jax.Array]:
        return jnp.ones((len(statistics.output), 1), self.block.dtype), statistics.output

    def damp(self, statistics: OutputMoment, options: Options) -> Damped:
        return damp_output(statistics.output, None, options, settings.OUTPUT_DAMPING)

    def apply(self, state: VectorState, context: Context) -> tuple[Steps, VectorState]:
        matrix, typical = self.fold(context.averages), None
        if context.options.normalize:
            unit = factors.largest(matrix)
            step = factors.right(matrix / unit[:, None, None], state.inverses.output)
            square = jnp.mean(step * step, (1, 2))
            ratio, typical = against_typical(self, unit * factors.root(square), context)
            step *= (ratio * inverse_root(square) * fade(self, state.inverses, context))[:, None, None]
        else:
            step = in_true_units(factors.right(matrix, state.inverses.output), state.inverses)
        leaves = self.unfold(step, context).leaves
        return Steps.of(
            {b.name: sized_by_parameter(b, leaves[b.name], context) for b in self.blocks}, typical
        ), state
