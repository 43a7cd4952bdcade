"""Damped factors, in units in which no scale of the loss or the inputs can overflow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import LayerMoments
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.context import Options


class Damped(NamedTuple):
    """Factors that were divided by their mean eigenvalues and then damped, or the inverses of those."""

    input: jax.Array | None  # None where the rule has none to invert
    output: jax.Array
    input_mean: jax.Array
    output_mean: jax.Array
    shift: jax.Array  # what damping adds to the input factor's diagonal,
    scales: jax.Array | None = None  # times these, where the rule has `feature_scales`

    @classmethod
    def identity(cls, inputs: jax.Array | None, outputs: jax.Array) -> "Damped":
        """For factors that are still zeros."""
        eyes = jax.tree.map(lambda x: factors.add_diagonal(x, jnp.ones((1, 1), x.dtype)), (inputs, outputs))
        return cls(*eyes, *(jnp.full(len(outputs), value, outputs.dtype) for value in (1, 1, 0)))


def damp_output(factor: jax.Array, input_mean: jax.Array | None, options: Options, relative: Any) -> Damped:
    """The output factor's part, with the input factor's share of the absolute damping as `shift`."""
    factor, mean = factors.standardize(factor)
    if input_mean is None:
        absolute = options.absolute_damping / mean
        input_mean, shift = jnp.ones_like(mean), jnp.zeros_like(mean)
    else:  # in these units the trace-norm π rule adds the same amount to both factors
        shift = absolute = factors.root(options.absolute_damping / input_mean / mean)
    relative = relative if options.normalize else settings.TEXTBOOK_OUTPUT_DAMPING
    factor = factors.add_diagonal(factor, absolute[:, None] + options.damping * relative)
    return Damped(None, factor, input_mean, mean, shift)


def damp_both(
    inputs: jax.Array, outputs: jax.Array, options: Options, scales: jax.Array | None = None
) -> Damped:
    inputs, input_mean = factors.standardize(inputs)
    damped = damp_output(outputs, input_mean, options, settings.OUTPUT_DAMPING)
    relative = settings.INPUT_DAMPING if options.normalize else settings.TEXTBOOK_INPUT_DAMPING
    shift = damped.shift + options.damping * relative
    added = shift[:, None] * (scales if options.normalize and scales is not None else 1)
    return damped._replace(input=factors.add_diagonal(inputs, added), shift=shift, scales=scales)


def feature_scales(moments: LayerMoments) -> jax.Array:
    """The mean square that damping is relative to, for each feature, as a share of the mean of all.

    That mean would drown a feature in smaller units. But one that is rare, constant or learned may be far
    larger in a later batch, so it counts as at least 1.
    """
    squares = factors.diagonal(moments.mean_input)
    deviation = factors.ratio(moments.deviations, moments.rows[:, None])
    may_grow = deviation**2 <= settings.RARE_FEATURE * squares
    own, mean = jnp.maximum(settings.OWN_SCALE * squares, may_grow), squares.mean(1, keepdims=True)
    return jnp.where(own < mean, factors.ratio(own, mean), 1)
