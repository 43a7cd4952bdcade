"""Giving a step its fixed size."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._blocks import Block
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.context import Context
from kfac_jax_port._rules.damping import Damped

_NOISE = 8  # machine epsilons, relative to the largest gradient that the factors allow


def fade_out_noise(norm: jax.Array, bound: Any) -> jax.Array:
    """1, falling to 0 for a gradient that is only the rounding error of one with the norm `bound`."""
    floor = bound * (_NOISE * jnp.finfo(norm.dtype).eps)
    return jnp.where(norm > floor, 1, factors.ratio(jnp.minimum(norm, floor), floor) ** 2)


def unseen_share(block: Block, rows: jax.Array, context: Context) -> jax.Array:
    """How much of a fresh input lies in directions that a factor made of so few rows has not yet seen."""
    refreshes = jnp.maximum(context.histories[block.name].refreshes, 1)
    averaged = rows / factors.newest_share(context.options.decay, refreshes).astype(rows.dtype)
    return jnp.maximum(block.shape[1] / (block.shape[1] + averaged), settings.UNSEEN_SHARE)


def inverse_root(value: jax.Array) -> jax.Array:
    return jnp.where(value > 0, jax.lax.rsqrt(jnp.where(value > 0, value, 1)), 0)


def sized(block: Block, step: jax.Array, change: jax.Array, inverses: Damped, context: Context) -> jax.Array:
    """`step` back in true units, or with `normalize` scaled to change each output by 1 in RMS.

    `change` is `tr(stepᵀ A step)`, for `A` over its mean eigenvalue.
    """
    if not context.options.normalize:
        return step / inverses.input_mean[:, None, None] / inverses.output_mean[:, None, None]
    return step * to_unit_change(block, change, inverses, context)[:, None, None]


def to_unit_change(block: Block, change: jax.Array, inverses: Damped, context: Context) -> jax.Array:
    """What `sized` multiplies each group by, with `normalize`."""
    _, inputs, outputs = block.shape
    unit = jax.lax.rsqrt(inverses.input_mean)
    relative = context.norms.wholes[block.name] * unit * jax.lax.rsqrt(inverses.output_mean)
    bound = factors.root(context.histories[block.name].noise) * math.sqrt(inputs * outputs)
    return fade_out_noise(relative, bound) * inverse_root(change / outputs) * unit


def sized_by_parameter(block: Block, step: jax.Array, context: Context) -> jax.Array:
    """A step of RMS 1, for a block that does not know its input, scaled to move the output by about 1."""
    parameter, size = context.params[block.name], jnp.ones((), block.dtype)
    if context.options.normalize and parameter.ndim > 1 and not (block.is_table or block.is_vector):
        size = factors.root(jnp.mean(parameter.astype(block.dtype) ** 2))
        size = jnp.clip(size, math.prod(parameter.shape[:-1]) ** -0.5, 1)
    if block.name in context.gains:
        size /= jnp.maximum(size * context.gains[block.name], 1)
    return context.gradients.compacted(block.name, step * size)
