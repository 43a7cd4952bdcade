"""A lone bias or scale: one factor, and the step `∇ G⁻¹`."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, OutputMoment, Outputs
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Leaves, MeasuredRule, Options, Steps
from kfac_jax_port._rules.damping import Damped, damp_output
from kfac_jax_port._rules.sizing import sized


class VectorState(NamedTuple):
    statistics: OutputMoment
    inverses: Damped


class Vector(MeasuredRule[VectorState]):
    title = "vector"
    kinds: ClassVar[tuple[str, ...]] = ("kronecker",)

    def suits(self) -> bool:
        return super().suits() and self.block.is_vector

    def init(self, params: Leaves) -> VectorState:
        zeros = self.zeros(self.block.factor_shapes[1])
        return VectorState(OutputMoment(zeros), Damped.identity(None, zeros))

    def observe(self, activations: Activations, outputs: Outputs) -> OutputMoment:
        return OutputMoment(outputs.moment)

    def factors(self, statistics: OutputMoment) -> tuple[jax.Array, jax.Array]:
        return jnp.ones((len(statistics.output), 1), self.block.dtype), statistics.output

    def damp(self, statistics: OutputMoment, options: Options) -> Damped:
        return damp_output(statistics.output, None, options, settings.OUTPUT_DAMPING)

    def apply(self, state: VectorState, context: Context) -> tuple[Steps, VectorState]:
        step = factors.right(self.fold(context.gradients), state.inverses.output)
        step = sized(self.block, step, factors.inner(step, step), state.inverses, context)
        return self.unfold(step, context), state
