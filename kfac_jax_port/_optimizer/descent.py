"""What `kfac` adds: momentum, each block's scale, weight decay and the learning rate."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import Block
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._optimizer import momentum
from kfac_jax_port._optimizer.decay import Sweep, touched_part, with_idle_rows
from kfac_jax_port._optimizer.state import KfacState
from kfac_jax_port._rules.context import Context
from kfac_jax_port._trees import Leaves, PyTree, named, only


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Descent:
    """The last stage of `kfac`."""

    learning_rate: Any  # a schedule is evaluated before `apply`
    momentum: Any
    weight_decay: Any  # None for none, so that tables need not be read
    table_scale: Any
    decay_idle_rows: bool = dataclasses.field(metadata={"static": True})

    def init(self, plan: Plan, params: PyTree, state: KfacState) -> KfacState:
        """Adds the velocity. Tables have none: it would move rows that the batch did not touch."""
        leaves, moving = named(params), (rule.block for rule in plan.rules if not rule.block.is_table)
        velocity = {n: placement.zeros_like(leaves[n], b.dtype) for b in moving for n in b.names}
        swept = (rule.block for rule in plan.rules if self.decay_idle_rows and rule.takes_row_sparse())
        sweeps = {block.name: Sweep.start(leaves[block.name], block.dtype) for block in swept}
        return state._replace(velocity=only(params, velocity), sweeps=sweeps)

    def average(self, plan: Plan, state: KfacState, context: Context) -> tuple[Context, KfacState]:
        """The context with the gradients' averages, for the rules that take momentum first."""
        beta, gradients = momentum.grown(self.momentum, context.steps), context.gradients
        own = {name: gradients.leaves[name] for name in _moving(plan, context, first=True)}
        averages, velocity = momentum.averaged(own, state.velocity, beta, context.finite)
        gradients = gradients._replace(leaves=gradients.leaves | averages)
        return context._replace(averages=gradients, memory=beta / (1 - beta)), state._replace(
            velocity=velocity
        )

    def apply(
        self, plan: Plan, directions: Leaves, decaying: frozenset[str], state: KfacState, context: Context
    ) -> tuple[Leaves, KfacState]:
        """The updates, each in its gradient's form."""
        own = {name: directions[name] for name in _moving(plan, context, first=False)}
        averages, velocity = momentum.averaged(own, state.velocity, self.momentum, context.finite)
        updates, directions, sweeps = {}, directions | averages, dict(state.sweeps)
        for rule in plan.rules:
            scale = rule.scale(self.table_scale, context.options.normalize)
            for name in rule.block.names:
                step = directions[name] * scale
                if name in decaying and name not in sweeps:
                    step = step + self.weight_decay * self._decaying(plan, rule.block, name, context)
                updates[name] = context.gradients.shaped(name, -self.learning_rate * step)
        for name in sorted(decaying & sweeps.keys()):
            share, table = self.learning_rate * self.weight_decay, context.params[name]
            updates[name], sweeps[name] = with_idle_rows(
                updates[name], table, sweeps[name], share, context.finite
            )
        return updates, state._replace(velocity=velocity, sweeps=sweeps)

    def _decaying(self, plan: Plan, block: Block, name: str, context: Context) -> jax.Array:
        """Of a parameter with no sweep. Under `decay_idle_rows`, its gradient is dense."""
        return context.params[name] if self.decay_idle_rows else touched_part(plan, block, name, context)

    def rates(self, plan: Plan, context: Context) -> Any:
        """What each block's direction is multiplied by, in the order of the blocks' names."""
        return abs(self.learning_rate * _scales(plan, self.table_scale, context))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoDescent:
    """The last stage of `scale_by_kfac`, which gives each block its scale and nothing else."""

    weight_decay = None

    def init(self, plan: Plan, params: PyTree, state: KfacState) -> KfacState:
        return state

    def average(self, plan: Plan, state: KfacState, context: Context) -> tuple[Context, KfacState]:
        return context, state

    def apply(
        self, plan: Plan, directions: Leaves, decaying: frozenset[str], state: KfacState, context: Context
    ) -> tuple[Leaves, KfacState]:
        scales = {
            name: rule.scale(1.0, context.options.normalize)
            for rule in plan.rules
            for name in rule.block.names
        }
        return {
            name: context.gradients.shaped(name, step * scales[name]) for name, step in directions.items()
        }, state

    def rates(self, plan: Plan, context: Context) -> Any:
        return _scales(plan, 1.0, context)


def _scales(plan: Plan, table_scale: Any, context: Context) -> jax.Array:
    rules = sorted(plan.rules, key=lambda rule: rule.name)
    return jnp.array([rule.scale(table_scale, context.options.normalize) for rule in rules])


def _moving(plan: Plan, context: Context, first: bool) -> list[str]:
    """The parameters whose momentum comes before their rule, or those whose comes after."""
    rules = (rule for rule in plan.rules if (rule.takes_average and context.options.normalize) == first)
    return [name for rule in rules if not rule.block.is_table for name in rule.block.names]
