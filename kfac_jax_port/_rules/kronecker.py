"""Dense layers, convolutions and experts: `A⁻¹ M G⁻¹`, orthogonalized in the whitened space."""

import collections
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Activations, LayerMoments, Moments, Outputs, linear
from kfac_jax_port._rules import orthogonal
from kfac_jax_port._rules.base import Context, Gradients, Leaves, MeasuredRule, Options, Steps
from kfac_jax_port._rules.damping import Damped, damp_both, feature_scales
from kfac_jax_port._rules.orthogonal import Gram, Operands, Polar
from kfac_jax_port._rules.sizing import in_true_units, to_rate

_SMALL_SIDE, _SMALL_STACK = 257, 8


class DenseState(NamedTuple):
    statistics: LayerMoments
    inverses: Damped
    gram: Gram


class Kronecker(MeasuredRule[DenseState]):
    title, kinds = "kronecker", ("kronecker",)

    def init(self, params: Leaves) -> DenseState:
        (inputs, outputs), side = self.block.factor_shapes, min(self.block.shape[1:])
        statistics = LayerMoments(*map(self.zeros, (inputs, (), outputs, inputs[:1])))
        inverses = Damped.identity(statistics.input, statistics.output)
        gram = Gram(self.zeros((side, side)), self.zeros())
        return DenseState(statistics, inverses._replace(scales=self.zeros(inputs[:1]) + 1), gram)

    def observe(self, activations: Activations, outputs: Outputs) -> LayerMoments:
        block, bias = self.block, len(self.block.names) > 1
        deviations = jnp.zeros(block.shape[:2], block.dtype)
        if block.reads_data:
            deviations = activations.deviations(linear.input_totals, outputs)
            deviations = jnp.pad(deviations, [(0, 0), (0, int(bias))])
        return LayerMoments(*activations.moments(outputs, block.input_full, bias), deviations)

    def for_fisher(self, statistics: LayerMoments) -> Moments:
        return Moments(*statistics[:3])

    def factors(self, statistics: Moments | LayerMoments) -> tuple[jax.Array, jax.Array]:
        return statistics.mean_input, statistics.output

    def damp(self, statistics: LayerMoments, options: Options) -> Damped:
        return damp_both(*self.factors(statistics), options, feature_scales(statistics))

    def norms(self, gradients: Gradients) -> jax.Array:
        return factors.norm(self.fold(gradients))

    def apply(self, state: DenseState, context: Context) -> tuple[Steps, DenseState]:
        if not context.options.normalize:
            step, _ = precondition(self.fold(context.gradients), state.inverses)
            return self.unfold(in_true_units(step, state.inverses), context), state
        operands, unit = self._operands(state, context)
        if self._is_orthogonalized(context):
            return self._sized(orthogonal.orthogonalize(operands), unit, state, context)
        return self._sized(
            Polar(*precondition(operands.matrix, state.inverses), operands.gram), unit, state, context
        )

    @classmethod
    def apply_all(cls, stacks: Sequence[Self], states: Leaves, context: Context) -> list[tuple[Steps, Any]]:
        """On an accelerator small layers are padded to one shape: their time is that of their launches."""
        alike, done = collections.defaultdict(list), {}
        for stack in (stack for stack in stacks if stack._is_small and stack._is_orthogonalized(context)):
            alike[stack.block.dtype, stack.block.shape[1] >= stack.block.shape[2]].append(stack)
        for small in (small for small in alike.values() if len(small) > 1):
            operands, units = zip(
                *(stack._operands(states[stack.name], context) for stack in small), strict=True
            )
            found = jax.lax.platform_dependent(
                [*operands], cpu=orthogonal.one_by_one, default=orthogonal.together
            )
            for stack, polar, unit in zip(small, found, units, strict=True):
                done[stack] = stack._sized(polar, unit, states[stack.name], context)
        return [done.get(stack) or stack.apply(states[stack.name], context) for stack in stacks]

    def _is_orthogonalized(self, context: Context) -> bool:
        return context.options.normalize and context.options.orthogonalize and min(self.block.shape[1:]) > 1

    @property
    def _is_small(self) -> bool:
        full = self.block.input_full and self.block.output_full
        return full and max(self.block.shape[1:]) <= _SMALL_SIDE and self.groups <= _SMALL_STACK

    def _operands(self, state: DenseState, context: Context) -> tuple[Operands, jax.Array]:
        """They are in a unit in which no square overflows, which is given too."""
        matrix, inverses = self.fold(context.averages), state.inverses
        assert inverses.input is not None
        unit = factors.largest(matrix)
        gram = state.gram._replace(norm=state.gram.norm / unit * jnp.sqrt(inverses.input_mean))
        share = context.histories[self.name].share
        return Operands(matrix / unit[:, None, None], inverses.input, inverses.output, gram, share), unit

    def _sized(
        self, polar: Polar, unit: jax.Array, state: DenseState, context: Context
    ) -> tuple[Steps, DenseState]:
        (step, damped_change, gram), inverses = polar, state.inverses
        assert inverses.scales is not None
        rows = jnp.sum(step * step, 2)
        length = jnp.sum(rows * inverses.scales, 1)
        change = jnp.maximum(damped_change - inverses.shift * length, 1e-6 * inverses.shift * length)
        change += self._unseen_share(state.statistics.rows, context) * length
        scale, typical = to_rate(self, change, unit, inverses.input_mean, inverses, context)
        steps = self.unfold(step * scale[:, None, None], context)
        if self._is_orthogonalized(context):
            gram = gram._replace(norm=gram.norm * unit * jax.lax.rsqrt(inverses.input_mean))
            state = state._replace(
                gram=factors.where_groups(context.whitened[self.name] > 0, gram, state.gram)
            )
        return Steps(steps.leaves, rows.sum(1) * scale * scale, typical), state  # with no pass over the step

    def _unseen_share(self, rows: jax.Array, context: Context) -> jax.Array:
        """How much of a fresh input lies in directions that a factor made of so few rows has not yet seen."""
        inputs, refreshes = self.block.shape[1], jnp.maximum(context.histories[self.name].refreshes, 1)
        averaged = rows / factors.newest_share(context.options.decay, refreshes).astype(rows.dtype)
        return inputs / (inputs + averaged)


def precondition(matrix: jax.Array, inverses: Damped) -> tuple[jax.Array, jax.Array]:
    """`U = A⁻¹ M G⁻¹`, and `tr(UᵀAU)` for the damped `A`."""
    assert inverses.input is not None
    half = factors.right(matrix, inverses.output)
    step = factors.left(inverses.input, half)
    return step, factors.inner(step, half)
