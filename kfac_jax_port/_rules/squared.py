"""The fallback: a diagonal made of the batch's squared gradient, averaged on every step."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import OutputMoment
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Leaves, Rule, Steps
from kfac_jax_port._rules.sizing import against_typical, fade_out_noise, inverse_root, sized_by_parameter


class SquaredState(NamedTuple):
    squares: jax.Array  # shaped and sharded like the parameter


class Squared(Rule[SquaredState]):
    title, kinds = "squared", ("squared_gradient",)
    is_sized = takes_gains = True

    def label(self) -> str:
        requested = self.block.note == "as requested"
        return "squared_gradient" if requested else "diagonal fallback (squared gradient)"

    def init(self, params: Leaves) -> SquaredState:
        return SquaredState(placement.zeros_like(params[self.name], self.block.dtype))

    def apply(self, state: SquaredState, context: Context) -> tuple[Steps, SquaredState]:
        options, gradient = context.options, context.gradients.dense(self.block)[self.name]
        share, wanted = factors.newest_share(options.decay, context.steps + 1), context.finite
        if options.normalize:
            share, wanted = context.histories[self.name].share[0], context.whitened[self.name][0] > 0
        squares = factors.blend(state.squares, gradient**2, share, wanted)
        curvature = factors.root(squares) if options.normalize else squares
        damping = options.damping * settings.INPUT_DAMPING * curvature.mean() + options.absolute_damping
        step, typical = (
            factors.ratio(context.averages.dense(self.block)[self.name], curvature + damping),
            None,
        )
        if options.normalize:
            square = jnp.mean(step**2)
            ratio, typical = against_typical(self, factors.root(square)[None], context)
            rms = context.norms.wholes[self.name][0] / math.sqrt(gradient.size)
            step *= ratio[0] * inverse_root(square) * fade_out_noise(rms, context.norms.largest[self.name])
        step = sized_by_parameter(self.block, step, context)
        return Steps.of({self.name: step}, typical), SquaredState(squares)

    def from_gradient(self, gradient: Callable[[], Leaves]) -> OutputMoment:
        return OutputMoment(self.block.fold(gradient())[0] ** 2)

    def factors(self, statistics: OutputMoment) -> tuple[jax.Array, jax.Array]:
        return jnp.ones((1, 1), self.block.dtype), statistics.output
