"""One step. docs/method.md has the same stages, with their formulas."""

import jax
import jax.numpy as jnp

from kfac_jax_port._curvature.plan import Plan
from kfac_jax_port._optimizer.descent import Descent, NoDescent
from kfac_jax_port._optimizer.gradients import prepare_gradients
from kfac_jax_port._optimizer.refresh import refresh_inverses, refresh_statistics
from kfac_jax_port._optimizer.state import State, entries
from kfac_jax_port._placement import auto_sharded, spec_of
from kfac_jax_port._rows import RowSparse, is_row_sparse
from kfac_jax_port._rules.context import Context, Options
from kfac_jax_port._trees import Leaves


def update(
    plan: Plan, grads: Leaves, params: Leaves, state: State, options: Options, descent: Descent | NoDescent
) -> tuple[Leaves, State]:
    """The updates of the parameters that have a block, and the next state."""
    gradients, norms = prepare_gradients(plan, grads)
    state, live, finite = refresh_statistics(plan, state, norms.finite, options)
    starts = dict(zip(entries(state.starts), state.starts.values(), strict=True))
    context = Context(options, params, gradients, norms, live, finite, state.steps, state.noise, starts)
    position = state.steps + state.skipped_steps  # in the rate's schedule
    descent = jax.tree.map(lambda x: x(position) if callable(x) else x, descent, is_leaf=callable)

    def step(context: Context, state: State, descent: Descent | NoDescent) -> tuple[Leaves, State]:
        state = refresh_inverses(plan, state, context.finite, context.options)
        directions, state = _precondition(plan, state, context)
        updates, velocity = descent.apply(plan, directions, state.velocity, context)
        return _finish(updates, state._replace(velocity=velocity), context)

    # `step` does not run the model, so the compiler may choose the shardings inside it.
    specs = {n: jax.P() if is_row_sparse(g) else spec_of(g) for n, g in gradients.leaves.items()}
    return auto_sharded(step, context, state, descent, specs=(specs, jax.tree.map(spec_of, state)))


def _precondition(plan: Plan, state: State, context: Context) -> tuple[Leaves, State]:
    directions, stacks = {}, {}
    for stack in plan.stacks:
        own, stacks[stack.name] = stack.apply(state.stacks[stack.name], context)
        directions.update(own)
    return directions, state._replace(stacks=stacks)


def _finish(updates: Leaves, state: State, context: Context) -> tuple[Leaves, State]:
    """Counts the step, or skips it, and gives each update its parameter's dtype and its gradient's form."""
    finite, params = context.finite, context.params
    updates = {name: jnp.where(finite, x, 0).astype(params[name].dtype) for name, x in updates.items()}
    for name, merged in context.gradients.merged.items():
        updates[name] = RowSparse(merged.ids, updates[name], len(params[name]))
    return updates, state._replace(steps=state.steps + finite, skipped_steps=state.skipped_steps + ~finite)
