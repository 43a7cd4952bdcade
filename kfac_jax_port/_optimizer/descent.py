"""What `kfac` adds: momentum, each block's scale, weight decay and the learning rate."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import Block
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._optimizer import momentum
from kfac_jax_port._rules.context import Context
from kfac_jax_port._trees import Leaves, PyTree, named, only


class Descent(NamedTuple):
    """The last stage of `kfac`."""

    learning_rate: Any  # a schedule is evaluated before `apply`
    momentum: Any
    weight_decay: Any  # None for none, so that tables need not be read
    table_scale: Any

    def init(self, plan: Plan, params: PyTree) -> PyTree:
        """The velocity. Tables have none: it would move rows that the batch did not touch."""
        leaves, moving = named(params), (rule.block for rule in plan.rules if not rule.block.is_table)
        return only(params, {n: placement.zeros_like(leaves[n], b.dtype) for b in moving for n in b.names})

    def average(self, plan: Plan, clips: Leaves, velocity: Any, context: Context) -> tuple[Leaves, Any]:
        """What the rules that take momentum first are given in place of their gradients."""
        return momentum.of_gradients(plan, clips, velocity, self.momentum, context)

    def apply(self, plan: Plan, directions: Leaves, velocity: Any, context: Context) -> tuple[Leaves, Any]:
        averages, velocity = momentum.of_steps(plan, directions, velocity, self.momentum, context)
        updates, directions = {}, directions | averages
        for rule in plan.rules:
            scale = rule.scale(self.table_scale, context.options.normalize)
            for name in rule.block.names:
                step = directions[name] * scale
                if self.weight_decay is not None:
                    step = step + self.weight_decay * _decaying(plan, rule.block, name, context)
                updates[name] = -self.learning_rate * step
        return updates, velocity


class NoDescent(NamedTuple):
    """The last stage of `scale_by_kfac`, which hands the preconditioned gradient on as it is."""

    def init(self, plan: Plan, params: PyTree) -> None:
        return None

    def average(self, plan: Plan, clips: Leaves, velocity: None, context: Context) -> tuple[Leaves, None]:
        return {}, None

    def apply(self, plan: Plan, directions: Leaves, velocity: None, context: Context) -> tuple[Leaves, None]:
        return directions, None


def _decaying(plan: Plan, block: Block, name: str, context: Context) -> jax.Array:
    """The part of a parameter that weight decay touches: of a table, the rows that were looked up."""
    parameter = context.params[name]
    if not block.is_table or name in context.gradients.merged:
        return context.gradients.compacted(name, parameter)
    folding, ids = plan.layers[name][0].folding, context.gradients.looked_up[name].ids
    touched = jax.ops.segment_sum(jnp.ones_like(ids), ids, folding.shape[1]) > 0
    return folding.unfold(jnp.where(touched[:, None], folding.fold(parameter), 0), parameter.shape)
