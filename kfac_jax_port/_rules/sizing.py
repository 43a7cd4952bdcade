"""Giving steps their size: a change of 1 in the layer's output, in RMS over the steps. All of it is flat."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port import _settings as settings
from kfac_jax_port._curvature import Block
from kfac_jax_port._factors.damping import Inverses
from kfac_jax_port._rules.base import Context, Direction, MeasuredRule
from kfac_jax_port._rules.stacking import Stacking

_NOISE = 8  # machine epsilons, relative to the largest gradient that the factors allow


def scales(
    stacking: Stacking, found: Mapping[str, Direction], memory: Any, context: Context
) -> tuple[jax.Array, jax.Array]:
    """What each direction is multiplied by, and the next `BlockHistory.typical_step`.

    Dividing each step by its own size would settle the run near a median of the gradients, not their mean.
    """
    inverses, history = context.inverses, context.history
    wanted = stacking.constant(lambda stack, _: found[stack.name].change is not None, bool)
    if not context.options.normalize:  # the factors were standardized
        true = context.unit / inverses.input_mean / inverses.output_mean
        return jnp.where(wanted, true, 1), history.typical_step
    change = stacking.flat({name: own.change for name, own in found.items()})
    size = context.unit * factors.root(change) * jax.lax.rsqrt(inverses.feature_mean)
    size *= jnp.sqrt(1 + memory)  # as momentum grows, it averages more of the noise away
    typical = factors.running_rms(history.typical_step, size, context.share)
    ratio = jnp.minimum(factors.ratio(size, typical), settings.LONGEST_STEP)
    # A learned input grows while the layer steps, so a step that suits it now would soon be far too long.
    least = stacking.constant(
        lambda s, b: (
            settings.LEAST_INPUT / b.shape[1] * (s.name in stacking.features.places and not b.reads_data)
        )
    )
    scale = ratio * factors.inverse_root(change) * jax.lax.rsqrt(jnp.maximum(inverses.feature_mean, least))
    given = stacking.flat({name: own.typical_step for name, own in found.items()})
    return jnp.where(wanted, scale * context.fade, 1), jnp.where(wanted, typical, given)


def fade(
    stacking: Stacking, norms: jax.Array, whitened: jax.Array, inverses: Inverses, noise: jax.Array
) -> jax.Array:
    """`Context.fade`. A block's factors bound its gradient, and so that gradient's rounding error."""
    has_input = stacking.constant(lambda s, _: isinstance(s, MeasuredRule) and s.has_input, bool)
    roots = stacking.constant(lambda _, block: math.sqrt(math.prod(block.shape[1:])))
    size = jnp.where(has_input, whitened, norms * jax.lax.rsqrt(inverses.input_mean))
    size, bound = size * jax.lax.rsqrt(inverses.output_mean), factors.root(noise).astype(roots.dtype) * roots
    # Without factors, the largest gradient of the same loss does. Another head's leaves no error in this one's.
    unmeasured = [
        stack for stack in stacking.stacks if stack.is_sized and not isinstance(stack, MeasuredRule)
    ]
    terms = stacking.plan.terms if unmeasured else {}
    for own in dict.fromkeys(terms[stack.name] for stack in unmeasured):
        beside = stacking.constant(lambda _, block, own=own: bool(own & terms[block.name]), bool)
        theirs = stacking.constant(lambda s, _, own=own: s in unmeasured and terms[s.name] == own, bool)
        bound = jnp.where(theirs, jnp.where(beside, norms / roots, 0).max() * roots, bound)
    floor = bound * stacking.constant(lambda _, block: _NOISE * np.finfo(block.dtype).eps)
    return jnp.where(size > floor, 1, factors.ratio(jnp.minimum(size, floor), floor) ** 2)


def size_by_parameter(block: Block, context: Context) -> jax.Array:
    """For a block that does not know its input: what takes a step of RMS 1 to about that change of output."""
    parameter, size = context.params[block.name], jnp.ones((), block.dtype)
    if context.options.normalize and parameter.ndim > 1 and not (block.is_table or block.is_vector):
        size = factors.root(jnp.mean(parameter.astype(block.dtype) ** 2))
        size = jnp.clip(size, math.prod(parameter.shape[:-1]) ** -0.5, 1)
    if block.name in context.squared_gains:
        size /= jnp.maximum(size * factors.root(context.squared_gains[block.name]), 1)
    return size
