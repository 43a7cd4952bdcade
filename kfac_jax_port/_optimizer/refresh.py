"""Averaging the statistics and inverting the factors: each on its own schedule, and both when stale."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from optax.tree import cast

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._inversion import invert_all
from kfac_jax_port._optimizer.agreement import on_any_replica
from kfac_jax_port._optimizer.evidence import Evidence
from kfac_jax_port._optimizer.state import KfacState
from kfac_jax_port._placement import auto_sharded, spec_of
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.context import Norms, Options
from kfac_jax_port._rules.damping import Damped
from kfac_jax_port._rules.history import BlockHistory
from kfac_jax_port._trees import Leaves, PyTree


class Due(NamedTuple):
    statistics: jax.Array
    inverses: jax.Array
    scheduled: jax.Array  # whether the statistics would have been due anyway
    stale: jax.Array  # for each group of the measured stacks, whether it calls for both
    norms: Leaves  # the `whitened_norms` that showed it
    finite: jax.Array  # whether the gradient is


class _Carry(NamedTuple):
    wanted: jax.Array
    state: KfacState
    live: jax.Array
    finite: jax.Array


def whitened_norms(plan: Plan, stacks: Leaves, norms: Norms) -> Leaves:
    """By stack, of each group's gradient."""
    return factors.norms({s.name: s.whiten(stacks[s.name], norms.parts[s.name]) for s in plan.sized})


def what_is_due(plan: Plan, state: KfacState, norms: Norms, options: Options, can_measure: Any = True) -> Due:
    """The same on all replicas."""

    def judge(stacks: Leaves, histories: Leaves, norms: Norms, gap: jax.Array) -> tuple[Leaves, jax.Array]:
        found = whitened_norms(plan, stacks, norms)
        stale = [histories[s.name].is_stale(found[s.name], gap) & options.normalize for s in plan.measured]
        return found, jnp.concatenate([jnp.zeros(0, bool), *stale])

    gap = _longest_gap(state.steps, options.update_every)
    found, stale = auto_sharded(judge, state.stacks, state.histories, norms, gap)
    flags = on_any_replica(jnp.concatenate([stale & can_measure, ~norms.finite[None]]), plan.program)
    stale, finite = flags[:-1], ~flags[-1]
    statistics, inverses = (
        _on_schedule(state.steps, n) for n in (options.update_every, options.invert_every)
    )
    return Due(statistics | stale.any(), inverses | stale.any(), statistics, stale, found, finite)


def may_be_due(plan: Plan, state: KfacState, norms: Norms, options: Options) -> jax.Array:
    """Whether a step may need fresh statistics, given the gradient of one of its microbatches.

    A mean gradient is no longer than the longest of its terms. So if it is too long, one of those is.
    """
    due, gap = (
        what_is_due(plan, state, norms, options).statistics,
        _longest_gap(state.steps, options.update_every),
    )
    for stack in plan.measured if options.normalize else ():
        due |= state.histories[stack.name].is_overdue(jnp.zeros(()), gap).any()
    return due


def _on_schedule(steps: jax.Array, every: Any) -> jax.Array:
    """Curvature changes fastest at the start, so the interval starts at 1 and doubles up to `every`."""
    power_of_two = 1 << (31 - jax.lax.clz(jnp.maximum(steps, 1)))
    every = jnp.maximum(jnp.minimum(power_of_two, every).astype(jnp.int32), 1)  # a schedule's is not checked
    return steps % every == 0


def _longest_gap(steps: jax.Array, every: Any) -> jax.Array:
    """In that schedule. Going from the powers of two to the multiples of `every`, it may miss one."""
    return jnp.where(steps > 2 * every, every, 2 * every)


def refresh(
    plan: Plan, state: KfacState, due: Due, evidence: Evidence, options: Options
) -> tuple[KfacState, Leaves, jax.Array]:
    """The state after whatever is due; `Context.live`; and whether the statistics are finite too.

    An accelerator's host waits for the device at each conditional, so all of them are inside one loop, which
    turns once or never. Unlike a conditional, that copies no state, and is still skipped under `vmap`.
    """
    if not plan.measured:
        return state, {}, due.finite

    def invert_and_tidy(state: KfacState, due: jax.Array, options: Options) -> KfacState:
        state = _refresh_inverses(plan, state, due, options)
        return state._replace(
            stacks=state.stacks | {s.name: s.upkeep(state.stacks[s.name]) for s in plan.measured}
        )

    def turn(carry: _Carry) -> _Carry:
        state, live, sound = _refresh_statistics(plan, carry.state, carry.live, due, evidence, options)
        specs = jax.tree.map(spec_of, state)
        state = auto_sharded(invert_and_tidy, state, due.inverses & sound, options, specs=specs)
        asked = auto_sharded(lambda x: plan.by_block(plan.measured, x.astype(jnp.int32)) > 0, due.stale)
        counts = state.unscheduled_refreshes + (asked & sound & ~due.scheduled)
        return _Carry(jnp.zeros_like(carry.wanted), state._replace(unscheduled_refreshes=counts), live, sound)

    wanted, live = due.statistics | due.inverses, dict(sorted(evidence.live.items()))
    for stack in plan.measured:
        wanted |= stack.needs_upkeep(state.stacks[stack.name])
    own = state._replace(
        stacks={s.name: state.stacks[s.name] for s in plan.measured}, velocity=None, sweeps={}
    )
    _, own, joined, finite = jax.lax.while_loop(
        lambda carry: carry.wanted, turn, _Carry(wanted & due.finite, own, _joined(live), due.finite)
    )
    live = dict(zip(live, jax.lax.split(joined, [0, *map(len, live.values())])[1:], strict=True))
    state = state._replace(
        histories=own.histories,
        refused_inversions=own.refused_inversions,
        unscheduled_refreshes=own.unscheduled_refreshes,
    )
    return state._replace(stacks=state.stacks | own.stacks), live, finite


def _joined(live: Leaves) -> jax.Array:
    """Each array that enters the loop is a kernel's work, so the tables share one."""
    return jnp.concatenate([jnp.zeros(0, bool), *(live[name] for name in sorted(live))])


def _refresh_statistics(
    plan: Plan, state: KfacState, live: jax.Array, due: Due, evidence: Evidence, options: Options
) -> tuple[KfacState, jax.Array, jax.Array]:
    """The state with this batch's statistics in, if they are due and finite; `live`; and whether they are."""

    def measured(old: PyTree) -> tuple[PyTree, jax.Array, jax.Array]:
        new, found = evidence.measure()
        diagonals = [factors.diagonal(x).ravel() for x in jax.tree.leaves(new)]
        finite = jnp.isfinite(jnp.concatenate(diagonals)).all()  # a second moment is if its diagonal is
        finite = ~on_any_replica(~finite, plan.program)
        stale = dict(zip(new, jax.lax.split(due.stale, [s.groups for s in plan.measured]), strict=True))
        averages = {name: _averaged(old[name], new[name], stale[name], finite, options) for name in old}
        return averages, _joined(found), finite

    old = {name: (state.stacks[name].statistics, state.histories[name]) for name in state.stacks}
    new, live, sound = jax.lax.cond(due.statistics, measured, lambda old: (old, live, jnp.bool(True)), old)
    stacks = state.stacks | {name: state.stacks[name]._replace(statistics=x) for name, (x, _) in new.items()}
    histories = state.histories | {name: x for name, (_, x) in new.items()}
    return state._replace(stacks=stacks, histories=histories), live, sound


def _averaged(
    kept: tuple[PyTree, BlockHistory],
    fresh: tuple[PyTree, jax.Array],
    stale: jax.Array,
    finite: jax.Array,
    options: Options,
) -> tuple[PyTree, BlockHistory]:
    """One stack's statistics and history, with a batch's statistics and noise in."""
    (old, history), (new, noise) = kept, fresh
    wanted, count = jnp.broadcast_to(finite, noise.shape), history.refreshes
    if options.normalize:
        before, now = (jnp.stack([factors.trace(x) for x in jax.tree.leaves(own)]) for own in (old, new))
        wanted &= (now > 0).any(0)  # a group that the batch did not use keeps its average
        # An outlier would rule the average for a thousand steps, so a much smaller factor starts it again.
        fallen = ((now > 0) & (now < before / settings.STALE_TRACE)).any(0)
        # So does a feature that has woken up: at a fifth of its size, it would get too long a step.
        risen = stale & (_diagonals(new) > settings.STALE_RISE * _diagonals(old)).any(1)
        count = jnp.where(fallen | risen, 0, count)
    share = factors.newest_share(options.decay, count + 1)
    averages = jax.tree.map(lambda x, y: factors.blend(x, y, share, wanted), old, new)
    noise = jnp.where(wanted, noise, history.noise)
    return averages, history._replace(refreshes=jnp.where(wanted, count + 1, history.refreshes), noise=noise)


def _refresh_inverses(plan: Plan, state: KfacState, due: jax.Array, options: Options) -> KfacState:
    """The state with new inverses, if they are due. A group whose inversion fails keeps its last ones."""

    def inverted(old: dict[str, Damped]) -> tuple[dict[str, Damped], jax.Array]:
        statistics, refused = {name: state.stacks[name].statistics for name in old}, jnp.int32(0)
        new = {s.name: cast(s.damp(statistics[s.name], options), s.block.dtype) for s in plan.measured}
        sides, structure = jax.tree.flatten({name: (own.input, own.output) for name, own in new.items()})
        for name, (inputs, outputs) in jax.tree.unflatten(structure, invert_all(sides)).items():
            new[name], good = _where_sound(new[name]._replace(input=inputs, output=outputs), old[name])
            refused += jnp.sum(~good, dtype=jnp.int32)
        return new, refused

    old = {stack.name: state.stacks[stack.name].inverses for stack in plan.measured}
    new, refused = jax.lax.cond(due, inverted, lambda old: (old, jnp.int32(0)), old)
    stacks = state.stacks | {name: state.stacks[name]._replace(inverses=x) for name, x in new.items()}
    return state._replace(stacks=stacks, refused_inversions=state.refused_inversions + refused)


def _where_sound(new: Damped, old: Damped) -> tuple[Damped, jax.Array]:
    good = jnp.isfinite(_diagonals(new)).all(1) & (new.output_mean > 0)
    return factors.where_groups(good, new, old), good


def _diagonals(arrays: PyTree) -> jax.Array:
    """Those of a stack's arrays side by side, for each group."""
    return jnp.concatenate([factors.diagonal(x).reshape(len(x), -1) for x in jax.tree.leaves(arrays)], axis=1)
