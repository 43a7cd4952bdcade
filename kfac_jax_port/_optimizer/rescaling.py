"""Scaling a first layer's initial weights down to suit raw features, as if those had been standardized.

Weights that were drawn for inputs of RMS 1 give logits of hundreds on distances, prices or counts. The
gradient never asks a hidden layer to shrink, so every later layer would have to work at that scale.
"""

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _settings as settings
from kfac_jax_port._rules.context import Context
from kfac_jax_port._rules.kronecker import Kronecker
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._trees import Leaves

_FIRST_STEPS = 8  # later on, large weights have been learned


def rescaling(stacking: Stacking, rate: jax.Array, context: Context) -> tuple[Leaves, jax.Array]:
    """The updates that do it, by parameter; and whether any is not zero, as none is in an ordinary model."""
    plan, usual = stacking.plan, settings.USUAL_OUTPUT
    is_far = jnp.any(stacking.is_last & (context.history.distance > usual))
    is_due = is_far & (context.steps < _FIRST_STEPS) & (rate > 0)
    updates: Leaves = {}
    found = jnp.zeros((), bool)
    for stack in (stack for stack in stacking.stacks if isinstance(stack, Kronecker)):
        statistics = context.statistics[stack.name]
        for block, span in stack.spans():
            if block.name not in plan.kernels_on_features or block.name in plan.reaches:
                continue
            squares = factors.ratio(factors.diagonal(statistics.input[span]), statistics.rows[span, None])
            kernel = block.fold(context.params)
            # The output's RMS, if all inputs had this one's size and weights.
            sizes = factors.root(squares * jnp.mean(kernel**2, axis=2) * block.shape[1])
            is_large = is_due & (sizes > usual) & (squares > usual**2)
            updates |= block.unfold(kernel * jnp.where(is_large, 1 / jnp.maximum(sizes, 1) - 1, 0)[..., None])
            found |= is_large.any()
    return updates, found
