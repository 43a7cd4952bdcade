"""The fallback: a diagonal made of the batch's squared gradient, averaged on every step."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import OutputMoment
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Leaves, Rule, Steps
from kfac_jax_port._rules.sizing import fade_out_noise, inverse_root, sized_by_parameter


class SquaredState(NamedTuple):
    squares: jax.Array  # shaped and sharded like the parameter


class Squared(Rule[SquaredState]):
    title, kinds = "squared", ("squared_gradient",)

    def label(self) -> str:
        requested = self.block.note == "as requested"
        return "squared_gradient" if requested else "diagonal fallback (squared gradient)"

    def init(self, params: Leaves) -> SquaredState:
        return SquaredState(placement.zeros_like(params[self.name], self.block.dtype))

    def apply(self, state: SquaredState, context: Context) -> tuple[Steps, SquaredState]:
        options, gradient = context.options, context.gradients.dense(self.block)[self.name]
        share = factors.newest_share(options.decay, context.steps + 1)
        squares = factors.blend(state.squares, gradient**2, share, context.finite)
        curvature = factors.root(squares) if options.normalize else squares
        damping = options.damping * settings.FALLBACK_DAMPING * curvature.mean() + options.absolute_damping
        step = factors.ratio(gradient, curvature + damping)
        if options.normalize:
            fade = fade_out_noise(factors.root(jnp.mean(gradient**2)), context.norms.largest[self.name])
            step *= fade * inverse_root(jnp.mean(step**2))
        return Steps.of({self.name: sized_by_parameter(self.block, step, context)}), SquaredState(squares)

    def from_gradient(self, gradient: Callable[[], Leaves]) -> OutputMoment:
        return OutputMoment(self.block.fold(gradient())[0] ** 2)

    def factors(self, statistics: OutputMoment) -> tuple[jax.Array, jax.Array]:
        return jnp.ones((1, 1), self.block.dtype), statistics.output


class SquaredWithGains(Squared):
    """The default, whose step is shortened where an elementwise use would magnify it."""

    takes_gains = needs_orthogonalize = True
