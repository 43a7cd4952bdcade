"""When the statistics and the inverses are due: each on its own schedule, and both when they are stale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._optimizer.agreement import on_any_replica
from kfac_jax_port._optimizer.gradients import Norms
from kfac_jax_port._optimizer.state import ScaleByKfacState
from kfac_jax_port._placement import auto_sharded
from kfac_jax_port._rules.context import Options
from kfac_jax_port._rules.stacking import Stacking


class Due(NamedTuple):
    statistics: jax.Array
    inverses: jax.Array
    scheduled: jax.Array  # whether the statistics would have been due anyway
    stale: jax.Array  # for each group, whether it calls for both
    whitened: jax.Array  # the norms that showed it
    finite: jax.Array  # whether the gradient is


def what_is_due(
    stacking: Stacking, state: ScaleByKfacState, norms: Norms, options: Options, can_measure: Any = True
) -> Due:
    """The same on all replicas."""
    whitened = auto_sharded(
        lambda norms, x: norms.whitened(stacking, x), norms, state.inverses._replace(sides={})
    )
    stale = state.history.is_stale(whitened, _longest_gap(state.steps, options.update_every))
    stale &= stacking.is_measured & options.normalize & can_measure
    flags = on_any_replica(jnp.stack([stale, ~jnp.isfinite(norms.plain)]), stacking.plan.program)
    (any_stale, broken), statistics = flags.any(1), _on_schedule(state.steps, options.update_every)
    inverses = _on_schedule(state.steps, options.invert_every)
    return Due(statistics | any_stale, inverses | any_stale, statistics, flags[0], whitened, ~broken)


def may_be_due(stacking: Stacking, state: ScaleByKfacState, norms: Norms, options: Options) -> jax.Array:
    """Whether a step may need fresh statistics, given the gradient of one of its microbatches.

    A mean gradient is no longer than the longest of its terms. So if it is too long, one of those is.
    """
    overdue = state.history.is_overdue(jnp.zeros(()), _longest_gap(state.steps, options.update_every))
    due = what_is_due(stacking, state, norms, options).statistics
    return due | (overdue & stacking.is_measured & options.normalize).any()


def _on_schedule(steps: jax.Array, every: Any) -> jax.Array:
    """Curvature changes fastest at the start, so the interval starts at 1 and doubles up to `every`."""
    power_of_two = 1 << (31 - jax.lax.clz(jnp.maximum(steps, 1)))
    every = jnp.maximum(jnp.minimum(power_of_two, every).astype(jnp.int32), 1)  # a schedule's is not checked
    return jax.lax.rem(steps, every) == 0


def _longest_gap(steps: jax.Array, every: Any) -> jax.Array:
    """In that schedule. Going from the powers of two to the multiples of `every`, it may miss one."""
    return jnp.where(steps > 2 * every, every, 2 * every)
