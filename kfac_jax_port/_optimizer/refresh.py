"""Averaging the statistics and inverting the factors, each on its own schedule."""

from typing import Any

import jax
import jax.numpy as jnp
from optax.tree import cast

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature.ids import live_ids
from kfac_jax_port._curvature.measure import measure
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._inversion import invert_all
from kfac_jax_port._optimizer.state import State
from kfac_jax_port._rules.context import Options
from kfac_jax_port._rules.damping import Damped
from kfac_jax_port._trees import Leaves, PyTree, concatenated


def _is_due(steps: jax.Array, every: Any) -> jax.Array:
    """Curvature changes fastest at the start, so the interval starts at 1 and doubles up to `every`."""
    power_of_two = 1 << (31 - jax.lax.clz(jnp.maximum(steps, 1)))
    return steps % jnp.minimum(power_of_two, every) == 0


def refresh_statistics(
    plan: Plan, state: State, finite: jax.Array, options: Options
) -> tuple[State, Leaves, jax.Array]:
    """The state with this batch's statistics in, if they are due and finite; `Context.live`; and `finite`."""

    def refresh(old: PyTree) -> tuple[PyTree, Leaves, jax.Array]:
        seed = jnp.asarray(options.seed, jnp.uint32) * 0x10001 + state.steps.astype(jnp.uint32) * 0x3779B1
        statistics, outputs, noise = measure(plan, seed)
        new = {s.name: concatenated(statistics[b.name] for b in s.blocks) for s in plan.measured}, noise
        diagonals = [factors.diagonal(x).ravel() for x in jax.tree.leaves(new)]
        finite = jnp.isfinite(jnp.concatenate(diagonals)).all()  # a second moment is if its diagonal is
        share = factors.newest_share(options.decay, state.refreshes + 1)
        averages = jax.tree.map(lambda old, new: factors.blend(old, new, share, finite), old, new)
        return averages, live_ids(plan, outputs), finite

    if not plan.measured:
        return state, {}, finite
    due = finite & _is_due(state.steps, options.update_every)
    old = {stack.name: state.stacks[stack.name].statistics for stack in plan.measured}, state.noise
    (new, noise), live, sound = jax.lax.cond(due, refresh, lambda x: (x, live_ids(plan, None), finite), old)
    stacks = state.stacks | {name: state.stacks[name]._replace(statistics=x) for name, x in new.items()}
    return state._replace(stacks=stacks, noise=noise, refreshes=state.refreshes + (due & sound)), live, sound


def refresh_inverses(plan: Plan, state: State, finite: jax.Array, options: Options) -> State:
    """The state with new inverses, if they are due. A group whose inversion fails keeps its last ones."""

    def refresh(old: dict[str, Damped]) -> tuple[dict[str, Damped], jax.Array]:
        statistics, refused = {name: state.stacks[name].statistics for name in old}, jnp.int32(0)
        new = {s.name: cast(s.damp(statistics[s.name], options), s.block.dtype) for s in plan.measured}
        sides, structure = jax.tree.flatten({name: (own.input, own.output) for name, own in new.items()})
        for name, (inputs, outputs) in jax.tree.unflatten(structure, invert_all(sides)).items():
            new[name], good = _where_sound(new[name]._replace(input=inputs, output=outputs), old[name])
            refused += jnp.sum(~good, dtype=jnp.int32)
        return new, refused

    if not plan.measured:
        return state
    due = finite & _is_due(state.steps, options.invert_every)
    old = {stack.name: state.stacks[stack.name].inverses for stack in plan.measured}
    new, refused = jax.lax.cond(due, refresh, lambda old: (old, jnp.int32(0)), old)
    stacks = state.stacks | {name: state.stacks[name]._replace(inverses=x) for name, x in new.items()}
    return state._replace(stacks=stacks, refused_inversions=state.refused_inversions + refused)


def _where_sound(new: Damped, old: Damped) -> tuple[Damped, jax.Array]:
    diagonals = [factors.diagonal(x).reshape(len(x), -1) for x in jax.tree.leaves(new)]
    good = jnp.isfinite(jnp.concatenate(diagonals, axis=1)).all(1) & (new.output_mean > 0)
    return jax.tree.map(lambda x, y: jnp.where(factors.per_group(good, x), x, y), new, old), good
