"""The formulas of a table's step, as docs/method.md gives them. They work row by row.

A number for each table has been spread to its rows, so all arrays broadcast against each other. A row's
`count` already includes this step's `lookups`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _settings as settings
from kfac_jax_port._rules.context import Context
from kfac_jax_port._rules.row_state import Row


class Pace(NamedTuple):
    """What a table's rows have in common on one step."""

    lookup_square: Any  # `e`: the squared norm that one lookup typically adds to `∇ G⁻¹`
    rate: Any  # what the caller will multiply the direction by
    reach: Any  # `√(t + 16)`, times what a bag adds by pooling the row with others
    steepness: Any  # the rate, over the length of a step that would remove the typical loss
    scale: Any  # the factor `s` that the table has found, times the root of its width
    forgetting: Any  # the logarithm of what a rare row is divided by in an epoch, once the data repeats


def textbook_factor(row: Row, lookups: jax.Array, steps: jax.Array, is_damped: Any) -> jax.Array:
    """A row's lookups in a batch, on average. With damping, this batch's if those are more."""
    average = row.count / (steps + 1).astype(lookups.dtype)
    return jnp.where(is_damped, jnp.maximum(average, lookups), average)


def with_square(row: Row, lookups: jax.Array, square: jax.Array, pace: Pace) -> Row:
    """The row, with the squared norm of this step's `∇ G⁻¹` in its mean.

    The mean ages by lookups. By steps, a rare row would forget its last click before the next.
    """
    mean = jnp.where(row.square > 0, row.square, 1)
    fresh = factors.ratio(square, pace.lookup_square * jnp.maximum(lookups, 1))
    fresh = jnp.minimum(fresh, settings.CLIP**2 * jnp.maximum(mean, 1))
    share = jnp.maximum(lookups / (row.count + settings.PRIOR_SQUARES), 1 / settings.MEMORY)
    return row._replace(square=mean + share * (fresh - mean))


def multiplier(row: Row, square: jax.Array, lookups: jax.Array, pace: Pace, context: Context) -> jax.Array:
    """What takes a row's `∇ G⁻¹`, whose squared norm is `square`, to its step over the rate."""
    evidence = jnp.sqrt(row.count + settings.PRIOR_COUNT) / pace.reach
    # A row's curvature grows with its lookups, as far as their gradients do not already count in its size.
    crowding = lookups * jax.lax.rsqrt(jnp.maximum(row.square, 1)) / settings.MANY_LOOKUPS
    steepness = pace.steepness * (1 + jnp.minimum(crowding, settings.MANY_LOOKUPS))
    if context.steps_per_epoch is not None:
        evidence /= 1 + (settings.REPEAT_BOOST - 1) * _memorizing(row, context)
        steepness /= 1 + (settings.REPEAT_BOUND - 1) * context.repetition.astype(square.dtype)
    # A row without a click must not take long steps on its small gradients, so the table's size is a floor.
    size = pace.lookup_square * jnp.maximum(row.square, 1)
    size = jnp.maximum(size, square / (settings.CLIP**2 * jnp.maximum(lookups, 1)))
    return pace.scale / (evidence + steepness) * factors.inverse_root(size)


def forgotten(row: Row, lookups: jax.Array, pace: Pace, context: Context) -> jax.Array:
    """The share of the row that this visit takes away: its part of an epoch's forgetting."""
    part = jnp.minimum(factors.ratio(lookups * context.epochs.astype(lookups.dtype), row.count), 1)
    return -jnp.expm1(-pace.forgetting * _memorizing(row, context) * part)


def _memorizing(row: Row, context: Context) -> jax.Array:
    """Near 1 for a row with few lookups in an epoch, once the data repeats. Near 0 for a common row."""
    few = settings.FEW_LOOKUPS * context.epochs
    return (context.repetition * few / (few + row.count)).astype(row.count.dtype)
