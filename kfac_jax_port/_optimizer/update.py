"""One step. docs/method.md has the same stages, with their formulas."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature.gains import gains
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._optimizer.descent import Descent, NoDescent
from kfac_jax_port._optimizer.gradients import prepare_gradients
from kfac_jax_port._optimizer.refresh import refresh, what_is_due, whitened_norms
from kfac_jax_port._optimizer.state import State, entries
from kfac_jax_port._placement import auto_sharded, spec_of
from kfac_jax_port._rows import is_row_sparse, with_rows
from kfac_jax_port._rules.context import Context, Options
from kfac_jax_port._trees import Leaves


def update(
    plan: Plan,
    grads: Leaves,
    params: Leaves,
    state: State,
    options: Options,
    descent: Descent | NoDescent,
    decaying: frozenset[str],
) -> tuple[Leaves, State]:
    """The updates of the parameters that have a block, and the next state."""
    gradients, norms = prepare_gradients(plan, grads)
    due = what_is_due(plan, state, norms, options)
    state, live, finite = refresh(plan, state, due, norms.finite, options)
    starts = dict(zip(entries(state.starts), state.starts.values(), strict=True))
    context = Context(
        options, params, gradients, norms, live, finite, state.steps, state.histories, gains(plan), starts
    )
    position = state.steps + state.skipped_steps  # in the rate's schedule
    descent = jax.tree.map(lambda x: x(position) if callable(x) else x, descent, is_leaf=callable)

    def step(
        context: Context, state: State, refreshed: jax.Array, descent: Descent | NoDescent
    ) -> tuple[Leaves, State]:
        clips, state = _track_norms(plan, state, refreshed, context)
        averages, state = descent.average(plan, clips, state, context)
        directions, lengths, state = _precondition(plan, averages, state, context)
        updates, state = descent.apply(plan, directions, decaying, state, context)
        return _finish(updates, lengths * descent.rates(plan, context), state, context)

    # `step` does not run the model, so the compiler may choose the shardings inside it.
    specs = {n: jax.P() if is_row_sparse(g) else spec_of(g) for n, g in gradients.leaves.items()}
    return auto_sharded(
        step, context, state, due.statistics, descent, specs=(specs, jax.tree.map(spec_of, state))
    )


def _track_norms(plan: Plan, state: State, refreshed: jax.Array, context: Context) -> tuple[Leaves, State]:
    """By stack, what clipping multiplies each group's gradient by; and the state with the norms noted."""
    clips, histories = {}, {}
    for name, norm in whitened_norms(plan, state.stacks, context.norms).items():
        history, norm = state.histories[name], jnp.where(context.finite, norm, 0)
        clips[name] = factors.ratio(history.clipped(norm), norm)
        histories[name] = history.after(norm, refreshed)
    return clips, state._replace(histories=histories)


def _precondition(
    plan: Plan, averages: Leaves, state: State, context: Context
) -> tuple[Leaves, jax.Array, State]:
    """The directions; their norms, in the order of the blocks' names; and the rules' next states."""
    context = context._replace(
        gradients=context.gradients._replace(leaves=context.gradients.leaves | averages)
    )
    directions: Leaves = {}
    stacks, squares, by_rule = {}, {}, collections.defaultdict(list)
    for stack in plan.stacks:
        by_rule[type(stack)].append(stack)
    for rule, own in by_rule.items():
        for stack, (steps, after) in zip(own, rule.apply_all(own, state.stacks, context), strict=True):
            directions |= steps.leaves
            squares[stack.name], stacks[stack.name] = steps.squares, after
    groups = jnp.concatenate([jnp.zeros(0), *(squares[stack.name] for stack in plan.stacks)])
    return directions, factors.root(plan.by_block(plan.stacks, groups)), state._replace(stacks=stacks)


def _finish(updates: Leaves, sizes: jax.Array, state: State, context: Context) -> tuple[Leaves, State]:
    """Counts the step and notes its sizes, or skips it, and gives each update its parameter's dtype."""
    finite = context.finite

    def finished(name: str, update: Any) -> Any:
        if is_row_sparse(update):
            return with_rows(update, finished(name, update.rows))
        return jnp.where(finite, update, 0).astype(context.params[name].dtype)

    state = state._replace(
        steps=state.steps + finite,
        skipped_steps=state.skipped_steps + ~finite,
        step_sizes=jnp.where(finite, sizes.astype(state.step_sizes.dtype), state.step_sizes),
    )
    return {name: finished(name, update) for name, update in updates.items()}, state
