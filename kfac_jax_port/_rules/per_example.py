"""`"diagonal"` and `"full"`: a parameter as one long vector, whose factor sums over the examples."""

from kfac_jax_port._blocks import Activations, Outputs, per_example
from kfac_jax_port._rules.base import Context, Steps
from kfac_jax_port._rules.sizing import sized_by_parameter
from kfac_jax_port._rules.vector import Vector, VectorState
from kfac_jax_port._tracing import Layer, Lookup, Taps, Value


class PerExample(Vector):
    title, kinds = "per example", ("diagonal", "full")

    def suits(self) -> bool:
        return self.block.kind in self.kinds

    def label(self) -> str:
        return self.block.kind

    def takes_row_sparse(self) -> bool:
        return self.block.is_table and not self.block.output_full

    def taps(self, layer: Layer) -> tuple[Value, ...]:
        return layer.operands + (layer.gradient_operands if isinstance(layer, Lookup) else ())

    def observe_outputs(self, activations: Activations, cotangents: Taps) -> Outputs:
        terms = per_example.second_moments(self.block, activations.layers, activations.taps, cotangents)
        return Outputs(activations.total(terms), [])

    def apply(self, state: VectorState, context: Context) -> tuple[Steps, VectorState]:
        steps, state = super().apply(state, context)
        sized = {b.name: sized_by_parameter(b, steps.leaves[b.name], context) for b in self.blocks}
        return Steps.of(sized), state
