"""One step. docs/method.md has the same stages, with their formulas."""

import collections
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._optimizer.descent import Descent, NoDescent
from kfac_jax_port._optimizer.evidence import Evidence
from kfac_jax_port._optimizer.gradients import prepare_gradients
from kfac_jax_port._optimizer.refresh import Due, refresh, what_is_due, whitened_norms
from kfac_jax_port._optimizer.state import KfacState, entries
from kfac_jax_port._placement import auto_sharded, spec_of
from kfac_jax_port._rows import is_row_sparse, with_rows
from kfac_jax_port._rules.base import Steps
from kfac_jax_port._rules.context import Context, Options
from kfac_jax_port._trees import Leaves


def update(
    plan: Plan,
    grads: Leaves,
    evidence: Evidence,
    params: Leaves,
    state: KfacState,
    options: Options,
    descent: Descent | NoDescent,
    decaying: frozenset[str],
) -> tuple[Leaves, KfacState]:
    """The updates of the parameters that have a block, and the next state."""
    gradients, norms = prepare_gradients(plan, grads, evidence.looked_up)
    due = what_is_due(plan, state, norms, options, evidence.can_measure)
    state, live, finite = refresh(plan, state, due, evidence, options)
    context = Context(
        options=options,
        params=params,
        gradients=gradients,
        averages=gradients,
        memory=0.0,
        norms=norms,
        whitened={},
        clips={},
        live=live,
        finite=finite,
        steps=state.steps,
        histories=state.histories,
        gains=evidence.gains,
        starts=dict(zip(entries(state.starts), state.starts.values(), strict=True)),
    )
    position = state.steps + state.skipped_steps  # in the rate's schedule
    descent = jax.tree.map(lambda x: x(position) if callable(x) else x, descent, is_leaf=callable)

    def step(
        context: Context, state: KfacState, due: Due, descent: Descent | NoDescent
    ) -> tuple[Leaves, KfacState]:
        clipped, judged = _clip(plan, state, due.norms, context)
        clipped, state = descent.average(plan, state, clipped)
        found, state = _precondition(plan, state, clipped)
        if options.normalize:
            histories = {
                n: x.after(judged[n], found[n].typical, due.statistics) for n, x in state.histories.items()
            }
            state = state._replace(histories=histories)
        directions = {name: leaf for steps in found.values() for name, leaf in steps.leaves.items()}
        updates, state = descent.apply(plan, directions, decaying, state, context)
        squares = jnp.concatenate([jnp.zeros(0), *(found[stack.name].squares for stack in plan.stacks)])
        sizes = factors.root(plan.by_block(plan.stacks, squares)) * descent.rates(plan, context)
        return _finish(updates, sizes, state, context)

    # `step` does not run the model, so the compiler may choose the shardings inside it.
    specs = {n: jax.P() if is_row_sparse(g) else spec_of(g) for n, g in gradients.leaves.items()}
    return auto_sharded(step, context, state, due, descent, specs=(specs, jax.tree.map(spec_of, state)))


def _clip(plan: Plan, state: KfacState, before: Leaves, context: Context) -> tuple[Context, Leaves]:
    """The context with clipped gradients; and by stack, the norms that they were judged by.

    Those are from `before` the refresh, where there were factors then. After it, a corrupt input looks usual.
    """
    whitened = whitened_norms(plan, state.stacks, context.norms)
    whitened = {name: jnp.where(context.finite, norm, 0) for name, norm in whitened.items()}
    judged, clips, leaves = {}, {}, dict(context.gradients.leaves)
    for stack in plan.sized:
        history, after = state.histories[stack.name], whitened[stack.name]
        judged[stack.name] = norm = jnp.where(
            (history.typical_norm > 0) & (after > 0), before[stack.name], after
        )
        clips[stack.name] = factors.ratio(history.clipped(norm), norm)
        if context.options.normalize:
            leaves |= stack.clipped(context.gradients, clips[stack.name])
    gradients = context.gradients._replace(leaves=leaves)
    return context._replace(gradients=gradients, averages=gradients, whitened=whitened, clips=clips), judged


def _precondition(plan: Plan, state: KfacState, context: Context) -> tuple[dict[str, Steps], KfacState]:
    """Each stack's steps, and the rules' next states."""
    found, stacks, by_rule = {}, {}, collections.defaultdict(list)
    for stack in plan.stacks:
        by_rule[type(stack)].append(stack)
    for rule, own in by_rule.items():
        for stack, (steps, after) in zip(own, rule.apply_all(own, state.stacks, context), strict=True):
            found[stack.name], stacks[stack.name] = steps, after
    return found, state._replace(stacks=stacks)


def _finish(
    updates: Leaves, sizes: jax.Array, state: KfacState, context: Context
) -> tuple[Leaves, KfacState]:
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
