"""One step. docs/method.md has the same stages, with their formulas."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port._factors.buckets import once
from kfac_jax_port._optimizer.descent import Descent, with_momentum
from kfac_jax_port._optimizer.evidence import Evidence
from kfac_jax_port._optimizer.gradients import gradients_and_norms
from kfac_jax_port._optimizer.refresh import refresh
from kfac_jax_port._optimizer.schedule import what_is_due
from kfac_jax_port._optimizer.state import KfacState, entries
from kfac_jax_port._placement import auto_sharded, spec_of
from kfac_jax_port._rows import is_row_sparse, with_rows
from kfac_jax_port._rules import sizing
from kfac_jax_port._rules.base import Direction, MeasuredRule
from kfac_jax_port._rules.context import Context, Options
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._trees import Leaves


def update(
    stacking: Stacking,
    grads: Leaves,
    evidence: Evidence,
    params: Leaves,
    state: KfacState,
    options: Options,
    descent: Descent,
    decaying: frozenset[str],
) -> tuple[Leaves, KfacState]:
    """The updates of the parameters that have a block, and the next state."""
    gradients, norms = gradients_and_norms(stacking, grads, evidence.looked_up)
    due = what_is_due(stacking, state, norms, options, evidence.can_measure)
    state, live, whitened, finite = refresh(stacking, state, due, norms, evidence, options)

    def step(given: Any, state: KfacState, descent: Descent, due: Any, plain: Any, whitened: Any) -> Any:
        context = Context(*given, *_of_state(stacking, state), *[None] * 4)
        context, judged = _judge(stacking, context, plain, due.whitened, whitened)
        matrices, state, context, memory = _average(stacking, state, descent, context, plain)
        found, state = _precondition(stacking, matrices, state, context)
        scales, typical = sizing.scales(stacking, found, memory, context)
        updates, rates, state = descent.apply(stacking, found, scales, decaying, state, context)
        if context.options.normalize:
            direction = stacking.flat({name: own.typical_direction for name, own in found.items()})
            history = state.history.after(
                judged, due.statistics, typical_step=typical, typical_direction=direction
            )
            state = state._replace(history=history)
        lengths = factors.root(stacking.flat({name: own.squares for name, own in found.items()})) * scales
        return _finish(updates, factors.root(stacking.by_block(lengths**2)) * rates, state, context)

    # `step` does not run the model, so the compiler may choose the shardings inside it.
    given = options, params, gradients, live, evidence.squared_gains, finite
    specs = {n: jax.P() if is_row_sparse(g) else spec_of(g) for n, g in gradients.leaves.items()}
    arguments = given, state, descent.at(state.steps + state.skipped_steps), due, norms.plain, whitened
    return auto_sharded(step, *arguments, specs=(specs, jax.tree.map(spec_of, state)))


def _of_state(stacking: Stacking, state: KfacState) -> tuple[Any, ...]:
    """The fields of `Context` from `starts` to `share`."""
    starts = dict(zip(entries(state.starts), state.starts.values(), strict=True))
    statistics, history = stacking.by_stack(state.statistics), state.history
    return starts, state.steps, statistics, stacking.features, state.inverses, history, history.share


def _judge(
    stacking: Stacking, context: Context, plain: jax.Array, before: jax.Array, after: jax.Array
) -> tuple[Context, jax.Array]:
    """The context with what follows from the gradients' norms; and the whitened ones that they are judged by.

    Those are from `before` the refresh, where there were factors then. After it, a corrupt input looks usual.
    """
    history, is_sized = context.history, stacking.constant(lambda stack, _: stack.is_sized, bool)
    after = jnp.where(context.finite & is_sized, after, 0)
    judged = jnp.where((history.typical_norm > 0) & (after > 0), before, after)
    clips = jnp.where(is_sized & context.options.normalize, factors.ratio(history.clipped(judged), judged), 1)
    fade = sizing.fade(stacking, plain, after, context.inverses, history.noise)
    return context._replace(moved=after > 0, clips=once(clips), fade=fade), judged


def _average(
    stacking: Stacking, state: KfacState, descent: Descent, context: Context, plain: jax.Array
) -> tuple[Leaves, KfacState, Context, Any]:
    """By stack, the clipped gradient after any momentum that comes first, in `Context.unit`; and its memory."""
    first = descent.moving(stacking, "before", context.options.normalize)
    beta = stacking.constant(lambda stack, _: stack.name in first) * descent.grown_momentum(context.steps)
    norm = plain * context.clips
    bound = beta * state.history.momentum_norm + (1 - beta) * norm
    history = state.history._replace(
        momentum_norm=jnp.where(context.finite, bound, state.history.momentum_norm)
    )
    unit = jax.lax.stop_gradient(jnp.maximum(bound, norm))
    unit = jnp.where((unit > 0) & stacking.constant(lambda s, _: isinstance(s, MeasuredRule), bool), unit, 1)

    matrices = {stack.name: stack.gradient(context.gradients) for stack in stacking.stacks}
    loose = [
        stack for stack in stacking.stacks if not stack.is_packed
    ]  # each row of a pack has its own scale
    matrices |= {
        s.name: matrices[s.name] * factors.per_group(s.part(context.clips), matrices[s.name]) for s in loose
    }
    matrices, velocity = with_momentum(
        first, matrices, state.velocity, descent.grown_momentum(context.steps), context
    )
    matrices |= {s.name: matrices[s.name] / factors.per_group(s.part(unit), matrices[s.name]) for s in loose}
    return (
        matrices,
        state._replace(history=history, velocity=velocity),
        context._replace(unit=unit),
        beta / (1 - beta),
    )


def _precondition(
    stacking: Stacking, matrices: Leaves, state: KfacState, context: Context
) -> tuple[dict[str, Direction], KfacState]:
    """Each stack's direction, and the rules' next states."""
    found, states = {}, {}
    for rule, group in itertools.groupby(stacking.stacks, type):
        stacks = list(group)
        for stack, pair in zip(stacks, rule.directions(stacks, matrices, state.stacks, context), strict=True):
            found[stack.name], states[stack.name] = pair
    return found, state._replace(stacks=states)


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
