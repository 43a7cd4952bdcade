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
from kfac_jax_port._optimizer.state import State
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

    def init(self, plan: Plan, params: PyTree, state: State) -> State:
        """Adds the velocity. Tables have none: it would move rows that the batch did not touch."""
        leaves, moving = named(params), (rule.block for rule in plan.rules if not rule.block.is_table)
        velocity = {n: placement.zeros_like(leaves[n], b.dtype) for b in moving for n in b.names}
        swept = (rule.block for rule in plan.rules if self.decay_idle_rows and rule.takes_row_sparse())
        sweeps = {block.name: Sweep.start(leaves[block.name], block.dtype) for block in swept}
        return state._replace(velocity=only(params, velocity), sweeps=sweeps)

    def average(self, plan: Plan, clips: Leaves, state: State, context: Context) -> tuple[Leaves, State]:
        """What the rules that take momentum first are given in place of their gradients."""
        averages, velocity = momentum.of_gradients(plan, clips, state.velocity, self.momentum, context)
        return averages, state._replace(velocity=velocity)

    def apply(
        self, plan: Plan, directions: Leaves, decaying: frozenset[str], state: State, context: Context
    ) -> tuple[Leaves, State]:
        """The updates, each in its gradient's form."""
        averages, velocity = momentum.of_steps(plan, directions, state.velocity, self.momentum, context)
        updates, directions, sweeps = {}, directions | averages, dict(state.sweeps)
        decaying = frozenset() if self.weight_decay is None else decaying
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
        rules = sorted(plan.rules, key=lambda rule: rule.name)
        scales = jnp.array([rule.scale(self.table_scale, context.options.normalize) for rule in rules])
        return abs(self.learning_rate * scales)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class NoDescent:
    """The last stage of `scale_by_kfac`, which hands the preconditioned gradient on as it is."""

    def init(self, plan: Plan, params: PyTree, state: State) -> State:
        return state

    def average(self, plan: Plan, clips: Leaves, state: State, context: Context) -> tuple[Leaves, State]:
        return {}, state

    def apply(
        self, plan: Plan, directions: Leaves, decaying: frozenset[str], state: State, context: Context
    ) -> tuple[Leaves, State]:
        return {name: context.gradients.shaped(name, step) for name, step in directions.items()}, state

    def rates(self, plan: Plan, context: Context) -> Any:
        return 1.0
