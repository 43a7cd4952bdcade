"""What a step learns from its batch, apart from the gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port._curvature.gains import gains
from kfac_jax_port._curvature.ids import batch_ids, live_ids
from kfac_jax_port._curvature.measure import measure
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._rules.context import BatchIds, Options
from kfac_jax_port._trees import Leaves, PyTree, concatenated

Statistics = dict[str, tuple[PyTree, jax.Array]]  # by measured stack, with each group's noise


class Evidence(NamedTuple):
    looked_up: dict[str, BatchIds]
    live: Leaves  # this and `gains` are as in `Context`
    gains: Leaves
    measure: Callable[[], tuple[Statistics, Leaves]]  # the costly part, which also gives a better `live`
    can_measure: Any = True


def of_batch(plan: Plan, steps: jax.Array, options: Options, part: Any = 0) -> Evidence:
    """Of the batch that `plan` was traced on. A microbatch is that `part` of a larger one, from 0."""

    def measured() -> tuple[Statistics, Leaves]:
        seed = jnp.asarray(options.seed, jnp.uint32) * 0x10001 + steps.astype(jnp.uint32) * 0x3779B1
        statistics, outputs, noise = measure(plan, seed, not options.normalize, part)
        by_stack = {
            s.name: concatenated((statistics[b.name], noise[b.name]) for b in s.blocks) for s in plan.measured
        }
        return by_stack, live_ids(plan, outputs)

    live = live_ids(plan, None) if plan.measured else {}
    return Evidence(batch_ids(plan), live, gains(plan) if options.normalize else {}, measured)
