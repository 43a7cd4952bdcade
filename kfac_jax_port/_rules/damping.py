"""Damped factors, in units in which no scale of the loss or the inputs can overflow."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._rules.context import Options


class Damped(NamedTuple):
    """Factors that were divided by their mean eigenvalues and then damped, or the inverses of those."""

    input: jax.Array | None  # None where the rule has none to invert
    output: jax.Array
    input_mean: jax.Array
    output_mean: jax.Array
    shift: jax.Array  # what damping adds to the input factor's diagonal

    @classmethod
    def identity(cls, inputs: jax.Array | None, outputs: jax.Array) -> "Damped":
        """For factors that are still zeros."""
        eyes = jax.tree.map(lambda x: factors.add_diagonal(x, jnp.ones((1, 1), x.dtype)), (inputs, outputs))
        return cls._make([*eyes, *(jnp.full(len(outputs), value, outputs.dtype) for value in (1, 1, 0))])


def damp_output(factor: jax.Array, input_mean: jax.Array | None, options: Options, relative: Any) -> Damped:
    """The output factor's part, with the input factor's share of the absolute damping as `shift`."""
    factor, mean = factors.standardize(factor)
    if input_mean is None:
        absolute = options.absolute_damping / mean
        input_mean, shift = jnp.ones_like(mean), jnp.zeros_like(mean)
    else:  # in these units the trace-norm π rule adds the same amount to both factors
        shift = absolute = factors.root(options.absolute_damping / input_mean / mean)
    factor = factors.add_diagonal(factor, (absolute + options.damping * relative)[:, None])
    return Damped(None, factor, input_mean, mean, shift)
