"""Giving steps their size: a change of 1 in the layer's output, in RMS over the steps."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Block
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Rule
from kfac_jax_port._rules.context import Context
from kfac_jax_port._rules.damping import Damped
from kfac_jax_port._rules.history import running_rms

_NOISE = 8  # machine epsilons, relative to the largest gradient that the factors allow


def fade_out_noise(norm: jax.Array, bound: Any) -> jax.Array:
    """1, falling to 0 for a gradient that is only the rounding error of one with the norm `bound`."""
    floor = bound * (_NOISE * jnp.finfo(norm.dtype).eps)
    return jnp.where(norm > floor, 1, factors.ratio(jnp.minimum(norm, floor), floor) ** 2)


def inverse_root(value: jax.Array) -> jax.Array:
    return jnp.where(value > 0, jax.lax.rsqrt(jnp.where(value > 0, value, 1)), 0)


def against_typical(rule: Rule, size: jax.Array, context: Context) -> tuple[jax.Array, jax.Array]:
    """`size` over its running RMS, and that RMS.

    Dividing each step by its own size would settle the run near a median of the gradients, not their mean.
    """
    history = context.histories[rule.name]
    if rule.takes_average:  # as momentum grows, it averages more of the noise away
        size *= jnp.sqrt(1 + context.memory).astype(size.dtype)
    typical = running_rms(history.typical_step, size, history.share)
    return jnp.minimum(factors.ratio(size, typical), settings.LONGEST_STEP), typical


def to_rate(
    rule: Rule, change: jax.Array, unit: jax.Array, input_mean: jax.Array, inverses: Damped, context: Context
) -> tuple[jax.Array, jax.Array]:
    """What each group's direction `U` is multiplied by, and `Steps.typical`.

    `U` is that of the gradient over `unit`. `change` is `tr(UᵀAU)`, for `A` over its mean eigenvalue.
    """
    _, inputs, outputs = rule.block.shape
    size = unit * factors.root(change / outputs) * jax.lax.rsqrt(input_mean)
    ratio, typical = against_typical(rule, size, context)
    # A learned input grows while the layer steps, so a step that suits it now would soon be far too long.
    learned = np.array([not b.reads_data for b in rule.blocks for _ in range(b.shape[0])], input_mean.dtype)
    input_mean = jnp.maximum(input_mean, learned * (settings.LEAST_INPUT / inputs))
    scale = ratio * inverse_root(change / outputs) * jax.lax.rsqrt(input_mean)
    return scale * fade(rule, inverses, context), typical


def fade(rule: Rule, inverses: Damped, context: Context) -> jax.Array:
    """`fade_out_noise` for a block whose factors bound its gradient."""
    norm = context.norms.wholes if inverses.input is None else context.whitened
    bound = factors.root(context.histories[rule.name].noise) * math.sqrt(math.prod(rule.block.shape[1:]))
    return fade_out_noise(norm[rule.name] * jax.lax.rsqrt(inverses.output_mean), bound)


def in_true_units(step: jax.Array, inverses: Damped) -> jax.Array:
    """Textbook K-FAC's step, from that of the standardized factors."""
    return step / inverses.input_mean[:, None, None] / inverses.output_mean[:, None, None]


def sized_by_parameter(block: Block, step: jax.Array, context: Context) -> jax.Array:
    """A step of RMS 1, for a block that does not know its input, scaled to move the output by about 1."""
    parameter, size = context.params[block.name], jnp.ones((), block.dtype)
    if context.options.normalize and parameter.ndim > 1 and not (block.is_table or block.is_vector):
        size = factors.root(jnp.mean(parameter.astype(block.dtype) ** 2))
        size = jnp.clip(size, math.prod(parameter.shape[:-1]) ** -0.5, 1)
    if block.name in context.gains:
        size /= jnp.maximum(size * context.gains[block.name], 1)
    return context.gradients.compacted(block.name, step * size)
