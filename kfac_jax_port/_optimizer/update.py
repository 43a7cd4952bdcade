"""One step. docs/method.md has the same stages, with their formulas."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp

from kfac_jax_port._optimizer.descent import Descent, with_momentum
from kfac_jax_port._optimizer.due import what_is_due
from kfac_jax_port._optimizer.evidence import Evidence
from kfac_jax_port._optimizer.gradients import gradients_and_norms
from kfac_jax_port._optimizer.judging import Findings, judge
from kfac_jax_port._optimizer.refresh import refresh
from kfac_jax_port._optimizer.state import ScaleByKfacState
from kfac_jax_port._placement import auto_sharded, shares_of, spec_of
from kfac_jax_port._rows import is_row_sparse, with_rows
from kfac_jax_port._rules import sizing
from kfac_jax_port._rules.base import Direction
from kfac_jax_port._rules.context import Context, Options
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._trees import Leaves


def update(
    stacking: Stacking,
    grads: Leaves,
    evidence: Evidence,
    params: Leaves,
    state: ScaleByKfacState,
    options: Options,
    descent: Descent,
) -> tuple[Leaves, ScaleByKfacState]:
    """The updates of the parameters that have a block, and the next state."""
    gradients, norms = gradients_and_norms(stacking, grads, evidence.looked_up)
    due = what_is_due(stacking, state, norms, options, evidence.can_measure)
    tables = [name for pack in gradients.packs for name in pack.names]
    state, live, whitened, finite = refresh(stacking, state, due, norms, evidence, options, tables, params)
    if stacking.plan.program.spread:
        finite &= _is_known(evidence)
    findings = Findings(gradients, norms.plain, whitened, due, live, evidence.squared_gains, finite)

    def step(
        findings: Findings, params: Leaves, state: ScaleByKfacState, options: Options, descent: Descent
    ) -> Any:
        moving = descent.moving(stacking, "before", options.normalize)
        beta = descent.grown_momentum(state.steps)
        context, history = judge(stacking, findings, params, state, options, moving, beta)
        context = descent.with_rates(stacking, context)
        matrices = {stack.name: stack.gradient(findings.gradients) for stack in stacking.stacks}
        matrices = _scaled(stacking, matrices, context.clips)
        matrices, velocity = with_momentum(moving, matrices, state.velocity, beta, context)
        matrices = _scaled(stacking, matrices, 1 / context.unit)
        found, stacks = _directions(stacking, matrices, state.stacks, context)
        scales, history = sizing.sized(stacking, found, history, context)
        state = state._replace(history=history, stacks=stacks, velocity=velocity)
        updates, sizes, state = descent.apply(stacking, found, scales, state, context)
        return _finish(updates, sizes, state, context)

    def specs(shapes: tuple[Leaves, ScaleByKfacState], mesh: Any) -> Any:
        found = shares_of(shapes[0], mesh)
        for name, own in shapes[0].items():
            if not is_row_sparse(own):
                found[name] = spec_of(gradients.leaves[name])
            elif len(own.rows) == own.num_rows:  # it may be added to the table as it is
                found[name].rows = spec_of(params[name])
        return found, jax.tree.map(spec_of, state)

    # `step` does not run the model, so the compiler may choose the shardings inside it.
    arguments = findings, params, state, options, descent.at(state.steps + state.skipped_steps)
    return auto_sharded(step, *arguments, specs=specs)


def _is_known(evidence: Evidence) -> jax.Array:
    """True, once all of it is computed. On a mesh it may read a table anew, which would else be copied."""
    arrays = jax.tree.leaves((evidence.looked_up, evidence.live, evidence.squared_gains))
    return sum((x.sum(dtype=jnp.float32) for x in arrays), jnp.float32(0)) != -jnp.inf


def _scaled(stacking: Stacking, matrices: Leaves, flat: jax.Array) -> Leaves:
    """A pack is left as it is, since each of its rows gets a scale of its own."""
    return matrices | {s.name: s.times(matrices[s.name], flat) for s in stacking.stacks if not s.is_packed}


def _directions(
    stacking: Stacking, matrices: Leaves, states: Leaves, context: Context
) -> tuple[dict[str, Direction], Leaves]:
    """By stack, and the rules' next states."""
    found, after = {}, {}
    for stacks in (list(group) for _, group in itertools.groupby(stacking.stacks, type)):
        for stack, pair in zip(stacks, stacks[0].directions(stacks, matrices, states, context), strict=True):
            found[stack.name], after[stack.name] = pair
    return found, after


def _finish(
    updates: Leaves, sizes: jax.Array, state: ScaleByKfacState, context: Context
) -> tuple[Leaves, ScaleByKfacState]:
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
