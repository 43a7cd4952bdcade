"""Dense layers, convolutions and experts: the step `A⁻¹ ∇ G⁻¹`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, Moments, Outputs
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Leaves, MeasuredRule, Options, State, Steps
from kfac_jax_port._rules.damping import Damped, damp_output
from kfac_jax_port._rules.sizing import sized


class TwoFactors(MeasuredRule[State]):
    """What the rules with an input factor and an output factor share."""

    kinds = ("kronecker",)

    def relative_damping(self) -> tuple[Any, Any]:
        return settings.INPUT_DAMPING, settings.OUTPUT_DAMPING

    def damp(self, statistics: Any, options: Options) -> Damped:
        (inputs, outputs), (input_damping, output_damping) = self.factors(statistics), self.relative_damping()
        inputs, input_mean = factors.standardize(inputs)
        damped = damp_output(outputs, input_mean, options, output_damping)
        shift = damped.shift + options.damping * input_damping
        return damped._replace(input=factors.add_diagonal(inputs, shift[:, None]), shift=shift)

    def precondition(self, inverses: Any, context: Context) -> tuple[jax.Array, jax.Array]:
        """`∇ G⁻¹` and `A⁻¹ ∇ G⁻¹`."""
        half = factors.right(self.fold(context.gradients), inverses.output)
        return half, factors.left(inverses.input, half)

    def scale(self, table_scale: Any, normalize: bool) -> Any:
        """A decoder is told by its shape, as an untagged loss does not say which layer gives the logits."""
        (_, inputs, outputs), scale = self.block.shape, super().scale(table_scale, normalize)
        wide = outputs > max(settings.DECODER_OUTPUTS, settings.DECODER_RATIO * inputs)
        farther = {"tied table": settings.TIED_SCALE, "dense": settings.DECODER_SCALE if wide else 1}
        return scale * farther.get(self.block.layer, 1) if normalize else scale


class KroneckerState(NamedTuple):
    statistics: Moments
    inverses: Damped


class Kronecker(TwoFactors[KroneckerState]):
    title = "kronecker"

    def init(self, params: Leaves) -> KroneckerState:
        inputs, outputs = self.block.factor_shapes
        statistics = Moments(self.zeros(inputs), self.zeros(), self.zeros(outputs))
        return KroneckerState(statistics, Damped.identity(statistics.input, statistics.output))

    def observe(self, activations: Activations, outputs: Outputs) -> Moments:
        return activations.moments(outputs, self.block.input_full, bias=len(self.block.names) > 1)

    def factors(self, statistics: Moments) -> tuple[jax.Array, jax.Array]:
        return statistics.mean_input, statistics.output

    def apply(self, state: KroneckerState, context: Context) -> tuple[Steps, KroneckerState]:
        half, step = self.precondition(state.inverses, context)
        # (A + shift)·step is `half`, which gives tr(stepᵀ A step) without another product. The floor is
        # for a step outside the span of the inputs seen so far, which would seem to change nothing.
        length, shift = factors.inner(step, step), state.inverses.shift
        change = jnp.maximum(factors.inner(step, half) - shift * length, (1e-4 + 1e-6 * shift) * length)
        return self.unfold(sized(self.block, step, change, state.inverses, context), context), state
