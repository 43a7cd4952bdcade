"""One step of the optimizer, from top to bottom. docs/method.md has the same stages, with their formulas.

A *block* is one parameter, or a kernel with its bias, and a *group* is one matrix in it. A *rule* is the code
for one kind of block, and a *stack* joins the blocks of one rule and shape. Matrices are kept by stack. A
number for each group, such as a rate, is in a *flat* vector that covers all stacks. The tables step together,
row by row. All other stacks are *folded*: reshaped and joined into one array of matrices.

A *refresh* runs the model to measure the factors anew. A *whitened* norm weighs each row of a gradient by the
inverse input factor. To *size* a step is to scale it so that its layer's output changes by the rate.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from kfac_jax_port import _factors as factors
from kfac_jax_port import _settings as settings
from kfac_jax_port._curvature import BatchIds
from kfac_jax_port._optimizer import decay
from kfac_jax_port._optimizer.arguments import Descent
from kfac_jax_port._optimizer.evidence import Evidence, Gradients, read_gradients
from kfac_jax_port._optimizer.rates import Rates, group_rates
from kfac_jax_port._optimizer.refresh import Due, refresh, what_is_due
from kfac_jax_port._optimizer.state import ScaleByKfacState, entries
from kfac_jax_port._placement import auto_sharded, spec_of, split_first_axes
from kfac_jax_port._rows import is_row_sparse, take_rows, with_rows
from kfac_jax_port._rules import Context, Direction, Options, Rule
from kfac_jax_port._rules.history import Clipping, clip, fade, size_steps
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._rules.table import TableContext, TableUpdates, table_updates
from kfac_jax_port._trees import Leaves, PyTree, named, replace


class _Batch(NamedTuple):
    """All that a step knows of its batch, once any refresh is done."""

    gradients: Gradients
    norm: jax.Array  # of each group's gradient
    whitened: jax.Array  # each group's whitened norm, under the factors after the refresh
    due: Due  # whether a refresh was due, and the whitened norm from before it
    looked_up: dict[str, BatchIds]  # by table, the ids that the batch looks up
    is_live: Leaves  # by table, which of those ids have any weight in the loss
    squared_gains: Leaves  # by parameter in no layer, the squared effect of each entry on the model's values
    is_finite: jax.Array  # if false, the step is skipped and no state may change


class _Averaged(NamedTuple):
    """The result of stage 3. From `clipping` on, the arrays are flat."""

    gradients: Leaves  # by stack, the clipped gradient
    matrices: Leaves  # by stack, the method's `M`: that gradient after any momentum that comes first
    clipping: Clipping
    whitened: jax.Array  # as in `_Batch`, but 0 for a skipped step or a group that is never clipped
    norm_for_clipping: jax.Array  # the method's `n`: the same, from before this step's refresh
    beta: jax.Array  # the momentum that `M` has had, or 0
    momentum_norm: jax.Array  # the next `GroupHistory.momentum_norm`


class _Sized(NamedTuple):
    """The result of stage 4. A group's step at a rate of 1 is its direction times its multiplier."""

    directions: dict[str, Direction]  # by stack, without the tables
    multipliers: jax.Array  # flat
    fade: jax.Array  # flat: 1, falling to 0 for a gradient that is only rounding error
    parameter_sizes: Leaves  # from `decay.parameter_sizes`


def update(
    stacking: Stacking,
    grads: Leaves,
    evidence: Evidence,
    params: Leaves,
    state: ScaleByKfacState,
    options: Options,
    descent: Descent,
) -> tuple[Leaves, ScaleByKfacState]:
    """Returns the updates by path, each dense or row-sparse like its gradient, and the next state."""
    gradients, norms = read_gradients(stacking, grads, evidence.looked_up)

    # 1 and 2. Refresh the statistics, and damp and invert the factors.
    due = what_is_due(stacking, state, norms, options, descent, evidence.can_measure)
    table_order = [name for pack in gradients.tables.packs for name in pack.names]
    state, is_live, whitened, is_finite = refresh(
        stacking, state, due, norms, evidence, options, params, table_order
    )
    if stacking.plan.program.spread:
        is_finite &= _is_computed(evidence)

    def specs(shapes: tuple[Leaves, ScaleByKfacState], mesh: jax.sharding.AbstractMesh) -> PyTree:
        """Returns the shardings of the updates and the next state, given their shapes."""
        by_name = split_first_axes(shapes[0], mesh)
        for name, shape in shapes[0].items():
            if not is_row_sparse(shape):
                by_name[name] = spec_of(gradients.leaves[name])
            elif len(shape.rows) == shape.num_rows:  # all rows are there, so shard them like the table
                by_name[name].rows = spec_of(params[name])
        return by_name, jax.tree.map(spec_of, state)

    # The other stages do not run the model, so the compiler may choose the shardings inside them.
    batch = _Batch(
        gradients, norms.plain, whitened, due, evidence.looked_up, is_live, evidence.squared_gains, is_finite
    )
    descent = descent.at(state.steps + state.skipped_steps)
    return auto_sharded(
        functools.partial(_step, stacking), batch, params, state, options, descent, specs=specs
    )


def _step(
    stacking: Stacking,
    batch: _Batch,
    params: Leaves,
    state: ScaleByKfacState,
    options: Options,
    descent: Descent,
) -> tuple[Leaves, ScaleByKfacState]:
    """Runs stages 3 to 5, and returns the updates by path and the next state."""
    averaged, state = _clip_and_average(stacking, batch, state, options, descent)
    sized, state = _precondition_and_size(stacking, batch, averaged, params, state, options)
    return _descend(stacking, batch, averaged.clipping, sized, params, state, options, descent)


def _clip_and_average(
    stacking: Stacking, batch: _Batch, state: ScaleByKfacState, options: Options, descent: Descent
) -> tuple[_Averaged, ScaleByKfacState]:
    """Stage 3. Returns the gradients after clipping and momentum, and the state with the next velocity."""
    traits, history = stacking.traits, state.history
    is_clipped = traits.is_sized & options.normalize
    whitened = jnp.where(batch.is_finite & is_clipped, batch.whitened, 0)
    # Factors that have just taken in a corrupt batch make its gradient look usual. So clipping goes by the
    # norm from before the refresh, if there were factors then.
    norm_for_clipping = jnp.where((history.typical_norm > 0) & (whitened > 0), batch.due.whitened, whitened)

    stacks = _stacks_with_momentum(stacking, "before", options, descent)
    beta = _grown_momentum(descent.momentum, state.steps)
    betas = stacking.by_group(lambda stack, _: stack in stacks) * beta
    clipping, momentum_norm = clip(traits, history, batch.norm, norm_for_clipping, is_clipped, betas)
    clipped = {
        stack.name: _times(stack, stack.fold(batch.gradients.leaves), clipping.clip)
        for stack in stacking.matrices
    }
    matrices, velocity = _nesterov(stacks, clipped, state.velocity, beta, _starts(state), batch.is_finite)
    averaged = _Averaged(clipped, matrices, clipping, whitened, norm_for_clipping, betas, momentum_norm)
    return averaged, state._replace(velocity=velocity)


def _precondition_and_size(
    stacking: Stacking,
    batch: _Batch,
    averaged: _Averaged,
    params: Leaves,
    state: ScaleByKfacState,
    options: Options,
) -> tuple[_Sized, ScaleByKfacState]:
    """Stage 4. Returns the steps of all stacks but the tables, and the state with the next running means."""
    history, sizes, clipping = state.history, state.factor_sizes, averaged.clipping
    normalize = options.normalize
    parameter_sizes = decay.parameter_sizes(stacking, params, batch.squared_gains) if normalize else {}
    directions, rule_states = _directions(stacking, averaged, state, options, batch.is_finite)
    directions = _scaled_by_parameter(stacking, directions, parameter_sizes)

    # The rules saw each matrix divided by `clipping.unit`. A step that is not sized only has that undone.
    has_change = {name for name, direction in directions.items() if direction.change is not None}
    is_sized = stacking.by_group(lambda stack, _: stack.name in has_change, bool)
    typical_step, faded = history.typical_step, jnp.ones_like(averaged.beta)
    if normalize:
        change = stacking.flat({name: direction.change for name, direction in directions.items()})
        multipliers, next_typical = size_steps(
            stacking.traits, history, clipping, sizes, change, averaged.beta
        )
        faded = fade(stacking, history, sizes, batch.norm, averaged.whitened)
        multipliers = factors.computed_once(jnp.where(is_sized, multipliers * faded, clipping.unit))
        typical_step = jnp.where(clipping.has_gradient & is_sized, next_typical, typical_step)
    else:  # textbook K-FAC also undoes the division of the factors by their mean eigenvalues
        multipliers = jnp.where(is_sized, clipping.unit / sizes.input_mean / sizes.output_mean, clipping.unit)

    history = history.after_gradient(averaged.norm_for_clipping, batch.due.statistics)._replace(
        momentum_norm=jnp.where(batch.is_finite, averaged.momentum_norm, history.momentum_norm),
        typical_step=typical_step,
    )
    state = state._replace(history=history, stacks={**state.stacks, **rule_states})
    return _Sized(directions, multipliers, faded, parameter_sizes), state


def _descend(
    stacking: Stacking,
    batch: _Batch,
    clipping: Clipping,
    sized: _Sized,
    params: Leaves,
    state: ScaleByKfacState,
    options: Options,
    descent: Descent,
) -> tuple[Leaves, ScaleByKfacState]:
    """Stage 5. Returns the updates, with the rate, the sign and weight decay in them, and the next state.

    The tables take their whole step here, since it is not proportional to the rate.
    """
    is_finite = batch.is_finite
    rates = group_rates(stacking.traits, state, options.normalize, descent, descent.epochs(state.steps))
    sign: jax.Array | int = 1  # `scale_by_kfac` keeps the gradient's sign
    rescaling: Leaves = {}
    if descent.learning_rate is not None:
        rescaling, is_rescaled = decay.rescaling(stacking, params, state, descent, options.normalize)
        # The gradient does not apply to the rescaled weights, so a step that rescales any does not follow it.
        sign = jnp.where(is_rescaled, 0, -1).astype(stacking.dtype)
    squares = {name: direction.squares for name, direction in sized.directions.items()}
    step_norms = factors.root(stacking.flat(squares)) * sized.multipliers * rates.whole  # for `diagnostics`

    updates, velocity = _matrix_updates(stacking, batch, sized, sign, rates, state, options, descent)
    if stacking.tables:
        context = _table_context(stacking, batch, state, options, descent, clipping, rates, sized.fade)
        tables = table_updates(stacking.tables, batch.gradients.tables, state.stacks, context)
        updates |= _table_leaves(stacking, tables, sign, batch.gradients.leaves, params)
        state = state._replace(stacks=state.stacks | tables.states)
        step_norms += factors.root(stacking.flat(stacking.split_tables(tables.squares)))

    updates |= {name: updates[name] + change for name, change in rescaling.items()}
    updates, sweeps = decay.with_weight_decay(
        stacking, updates, params, state.sweeps, descent, sized.parameter_sizes, batch.looked_up, is_finite
    )
    step_sizes = factors.root(stacking.sum_by_block((sign * step_norms) ** 2)).astype(state.step_sizes.dtype)
    state = state._replace(
        steps=state.steps + is_finite,
        skipped_steps=state.skipped_steps + ~is_finite,
        step_sizes=jnp.where(is_finite, step_sizes, state.step_sizes),
        velocity=velocity,
        sweeps=sweeps,
    )
    return {name: _finished(step, params[name], is_finite) for name, step in updates.items()}, state


def _matrix_updates(
    stacking: Stacking,
    batch: _Batch,
    sized: _Sized,
    sign: jax.Array | int,
    rates: Rates,
    state: ScaleByKfacState,
    options: Options,
    descent: Descent,
) -> tuple[Leaves, PyTree]:
    """Returns by path the updates of all stacks but the tables, and the next velocity."""
    # Momentum that comes last averages sized steps, so these stacks take their multipliers before it.
    stacks, starts = _stacks_with_momentum(stacking, "after", options, descent), _starts(state)
    matrices = {name: direction.step for name, direction in sized.directions.items()}
    matrices |= {stack.name: _times(stack, matrices[stack.name], sized.multipliers) for stack in stacks}
    matrices, velocity = _nesterov(
        stacks, matrices, state.velocity, descent.momentum, starts, batch.is_finite
    )

    is_multiplied = stacking.by_group(lambda stack, _: stack in stacks, bool)
    multipliers = sign * rates.whole * jnp.where(is_multiplied, 1, sized.multipliers)
    updates: Leaves = {}
    for stack in stacking.matrices:
        for name, step in stack.unfold(_times(stack, matrices[stack.name], multipliers), starts).items():
            updates[name] = _like_gradient(step, batch.gradients.leaves[name])
    return updates, velocity


def _stacks_with_momentum(stacking: Stacking, when: str, options: Options, descent: Descent) -> list[Rule]:
    """Returns the stacks whose momentum comes `when`: "before" or "after" they are preconditioned."""
    if descent.momentum is None:
        return []
    return [stack for stack in stacking.matrices if stack.momentum(options.normalize) == when]


def _starts(state: ScaleByKfacState) -> Leaves:
    """Returns, by each block's name, the index of its first group in its stack."""
    return dict(zip(entries(state.starts), state.starts.values(), strict=True))


def _is_computed(evidence: Evidence) -> jax.Array:
    """Returns true, by a computation that depends on every array in `evidence`.

    On a mesh, computing those arrays may read a table again. Unless XLA can prove that this read comes before
    the update writes to the table, it copies the table.
    """
    arrays = jax.tree.leaves((evidence.looked_up, evidence.is_live, evidence.squared_gains))
    return sum((x.sum(dtype=jnp.float32) for x in arrays), jnp.float32(0)) != -jnp.inf


def _times(stack: Rule, matrix: jax.Array, flat: jax.Array) -> jax.Array:
    """Returns the stack's matrix with each group multiplied by its entry in `flat`."""
    return matrix * factors.per_group(stack.part(flat), matrix)


def _grown_momentum(momentum: jax.Array | None, steps: jax.Array) -> jax.Array | float:
    """Returns `β`. Short runs need little momentum and long ones much, so its memory grows with `√t`."""
    if momentum is None:
        return 0.0
    memory = momentum / (1 - momentum) * jnp.sqrt(1 + steps.astype(momentum.dtype) / settings.MOMENTUM_STEPS)
    return jnp.minimum(jnp.maximum(momentum, settings.MOST_MOMENTUM), memory / (1 + memory))


def _nesterov(
    stacks: Sequence[Rule],
    matrices: Leaves,
    velocity: PyTree,
    beta: PyTree,
    starts: Leaves,
    is_finite: jax.Array,
) -> tuple[Leaves, PyTree]:
    """Returns all `matrices`, those of `stacks` after Nesterov's momentum, and the next velocity."""
    if not stacks:
        return matrices, velocity
    old, matrices = named(velocity), dict(matrices)
    new: Leaves = {}
    for stack in stacks:
        stack_beta = beta.astype(stack.block.dtype)
        added = (1 - stack_beta) * matrices[stack.name]
        average = stack_beta * stack.fold(old) + added
        matrices[stack.name] = stack_beta * average + added
        new |= {name: jnp.where(is_finite, x, old[name]) for name, x in stack.unfold(average, starts).items()}
    return matrices, replace(velocity, new)


def _directions(
    stacking: Stacking, averaged: _Averaged, state: ScaleByKfacState, options: Options, is_finite: jax.Array
) -> tuple[dict[str, Direction], Leaves]:
    """Preconditions each stack's matrix by its rule. Returns by stack the directions and the next states."""
    clipping = averaged.clipping
    share, has_gradient = clipping.share, clipping.has_gradient
    if not options.normalize:  # running means then follow `decay`, and take in every step
        share = jnp.full_like(share, factors.newest_share(options.decay, state.steps + 1))
        has_gradient = jnp.full_like(has_gradient, is_finite)
    unit = clipping.unit * jax.lax.rsqrt(state.factor_sizes.input_mean)
    refresh_share = factors.newest_share(options.decay, jnp.maximum(state.history.refreshes, 1))
    flat_fields = share, has_gradient, unit, state.factor_sizes.shift, refresh_share  # of `Context`
    contexts, over_unit, scaled = {}, 1 / clipping.unit, {}
    for stack in stacking.matrices:
        statistics: PyTree = state.statistics.get(stack.name)
        inverses: PyTree = state.inverses.get(stack.name)
        contexts[stack.name] = Context(
            options, averaged.gradients[stack.name], statistics, inverses, *map(stack.part, flat_fields)
        )
        scaled[stack.name] = _times(stack, averaged.matrices[stack.name], over_unit)
    results: dict[str, tuple[Direction, PyTree]] = {}
    for _, of_one_rule in itertools.groupby(stacking.matrices, type):
        stacks = list(of_one_rule)
        results |= stacks[0].directions(stacks, scaled, state.stacks, contexts)
    directions = {name: direction for name, (direction, _) in results.items()}
    return directions, {name: rule_state for name, (_, rule_state) in results.items()}


def _scaled_by_parameter(
    stacking: Stacking, directions: Mapping[str, Direction], parameter_sizes: Leaves
) -> dict[str, Direction]:
    """Returns the directions, with the step of each block in `parameter_sizes` multiplied by its size."""
    scaled = dict(directions)
    for stack in (stack for stack in stacking.matrices if stack.name in parameter_sizes):
        sizes = {x.name: jnp.broadcast_to(parameter_sizes[x.name], x.shapes[0]) for x in stack.blocks}
        step = directions[stack.name].step * stack.fold(sizes)
        scaled[stack.name] = directions[stack.name]._replace(step=step, squares=factors.inner(step, step))
    return scaled


def _table_context(
    stacking: Stacking,
    batch: _Batch,
    state: ScaleByKfacState,
    options: Options,
    descent: Descent,
    clipping: Clipping,
    rates: Rates,
    faded: jax.Array,
) -> TableContext:
    """Returns what the rule for tables needs, with each flat vector cut down to the tables' entries."""
    part, history = stacking.table_part, state.history
    return TableContext(
        options=options,
        steps=state.steps,
        is_finite=batch.is_finite,
        epochs=descent.epochs(state.steps),
        lookups={name: jnp.where(x, batch.looked_up[name].counts, 0) for name, x in batch.is_live.items()},
        statistics=state.statistics,
        inverses=state.inverses,
        sizes=jax.tree.map(part, state.factor_sizes),
        rate=part(rates.whole),
        plain_rate=part(rates.plain),
        loss=part(history.loss) * (descent.learning_rate is not None),  # with no rate, no step can be bounded
        clip=part(clipping.clip),
        fade=part(faded),
        share=part(clipping.share),
        moves=part(history.moves),
    )


def _table_leaves(
    stacking: Stacking, tables: TableUpdates, sign: jax.Array | int, gradients: Leaves, params: Leaves
) -> Leaves:
    """Returns each table's update in the form of its gradient: the signed step, less what its rows forget."""
    updates: Leaves = {}
    for block in (block for stack in stacking.tables for block in stack.blocks):
        gradient, rows = gradients[block.name], jnp.asarray(sign, block.dtype) * tables.steps[block.name]
        is_sparse = is_row_sparse(gradient)
        if block.name in tables.forgotten:
            values = take_rows(params[block.name], gradient.ids) if is_sparse else block.fold(params)
            rows -= tables.forgotten[block.name][:, None] * values.reshape(rows.shape)
        if is_sparse:
            updates[block.name] = with_rows(gradient, rows.reshape(gradient.rows.shape))
        else:
            updates |= block.unfold(rows[None])
    return updates


def _like_gradient(step: jax.Array, gradient: PyTree) -> PyTree:
    """Returns `step`, row-sparse if the gradient is. `step` holds all rows, or only the gradient's."""
    if not is_row_sparse(gradient):
        return step
    return with_rows(gradient, take_rows(step, gradient.ids) if step.shape == gradient.shape else step)


def _finished(update: PyTree, parameter: jax.Array, is_finite: jax.Array) -> PyTree:
    """Returns the update in its parameter's dtype, or zeros on a skipped step."""
    if is_row_sparse(update):
        return with_rows(update, _finished(update.rows, parameter, is_finite))
    return jnp.where(is_finite, update, 0).astype(parameter.dtype)
