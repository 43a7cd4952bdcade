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
from kfac_jax_port._factors.buckets import once
from kfac_jax_port._factors.declared import Inverses
from kfac_jax_port._rules.base import Context, Direction, MeasuredRule
from kfac_jax_port._rules.history import BlockHistory
from kfac_jax_port._rules.stacking import Stacking

_NOISE = 8  # machine epsilons, relative to the largest gradient that the factors allow


def sized(
    stacking: Stacking, found: Mapping[str, Direction], history: BlockHistory, context: Context
) -> tuple[jax.Array, BlockHistory]:
    """What each direction is multiplied by, and the history with this step in.

    Dividing each step by its own size would settle the run near a median of the gradients, not their mean.
    """
    inverses, wanted = context.inverses, stacking.where(lambda stack: found[stack.name].change is not None)
    if not context.options.normalize:  # the factors were standardized
        return jnp.where(
            wanted, context.unit / inverses.input_mean / inverses.output_mean, context.unit
        ), history
    change, direction, pull, pull_squares = (
        stacking.flat({n: x[i] for n, x in found.items()}) for i in range(2, 6)
    )
    mean = input_squares(stacking, inverses)
    # As momentum grows, it averages more of the noise away.
    size = context.unit * factors.root(change * (1 + context.memory)) * jax.lax.rsqrt(mean)
    typical = factors.running_rms(history.typical_step, size, context.share)
    ratio = jnp.minimum(factors.ratio(size, typical), settings.LONGEST_STEP)
    # A learned input grows while the layer steps, so a step that suits it now would soon be far too long.
    least = stacking.constant(lambda _, block: settings.LEAST_INPUT / block.shape[1] * (not block.reads_data))
    mean = jnp.maximum(mean, least * stacking.has_features)
    scales = ratio * factors.inverse_root(change) * jax.lax.rsqrt(mean) * context.fade
    if stacking.packed:  # data that a row has seen before always asks it to go on
        history = history.after_pull(pull, pull_squares, context.share, 1 - context.repetition)
    return once(jnp.where(wanted, scales, context.unit)), history._replace(
        typical_step=jnp.where(context.moved & wanted, typical, history.typical_step),
        typical_direction=jnp.where(context.moved, direction, history.typical_direction),
    )


def input_squares(stacking: Stacking, inverses: Inverses) -> jax.Array:
    """Flat, the mean square of the inputs that each group's parameters multiply."""
    by_features = stacking.where(lambda stack: isinstance(stack, MeasuredRule) and stack.sized_by_features)
    return jnp.where(by_features, inverses.feature_mean, inverses.input_mean)


def fade(
    stacking: Stacking, norms: jax.Array, whitened: jax.Array, inverses: Inverses, noise: jax.Array
) -> jax.Array:
    """`Context.fade`. A block's factors bound its gradient, and so that gradient's rounding error."""
    roots = stacking.constant(lambda _, block: math.sqrt(math.prod(block.shape[1:])))
    size = jnp.where(stacking.has_input, whitened, norms * jax.lax.rsqrt(inverses.input_mean))
    size, bound = size * jax.lax.rsqrt(inverses.output_mean), factors.root(noise).astype(roots.dtype) * roots
    # Without factors, the largest gradient of the same term does. Another head's leaves no error in this one.
    unmeasured = {s.name for s in stacking.stacks if s.is_sized and not isinstance(s, MeasuredRule)}
    for own in dict.fromkeys(stacking.plan.terms[name] for name in sorted(unmeasured)):
        terms = stacking.constant(lambda _, block: stacking.plan.terms[block.name], object)
        theirs = stacking.where(lambda stack: stack.name in unmeasured) & [own == x for x in terms]
        largest = jnp.where(np.array([bool(own & x) for x in terms]), norms / roots, 0).max()
        bound = jnp.where(theirs, largest * roots, bound)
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


def decay_by_parameter(block: Block, asked: Any, context: Context) -> jax.Array:
    """Returns the weight decay of a block whose step is multiplied by `size_by_parameter`.

    Such a step shrinks with the parameter, so a strong decay would outrun it at every size, and erase the
    parameter. A strong decay is therefore shortened with the step, and the two balance as they do in a table.
    """
    return jnp.maximum(asked * size_by_parameter(block, context), jnp.minimum(asked, settings.WEAK_DECAY))
