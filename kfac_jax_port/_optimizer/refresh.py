"""A step's rare work: running the model for fresh statistics, averaging them, and inverting the factors.

These are stages 1 and 2 of docs/method.md. Statistics and inverses each have a schedule. Both are also due at
once when some factors are *stale*, that is, when the gradient's norm shows that they no longer fit the data.
A *group* is one matrix of parameters, and a *flat* vector has a number for each group of the model. A
*whitened* norm weighs each row of the gradient by the inverse input factor.
"""

import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port import _settings as settings
from kfac_jax_port._curvature import LayerMoments, example_loss, typical_loss
from kfac_jax_port._optimizer.arguments import Descent, Schedule
from kfac_jax_port._optimizer.evidence import BatchStatistics, Evidence, Norms
from kfac_jax_port._optimizer.state import ScaleByKfacState
from kfac_jax_port._placement import auto_sharded
from kfac_jax_port._rules import Options
from kfac_jax_port._rules.damping import updated_inverses
from kfac_jax_port._rules.kronecker import Kronecker
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._tracing import Program
from kfac_jax_port._trees import Leaves, PyTree


class Due(NamedTuple):
    """Which rare work a step must do. All replicas agree on the flags.

    Attributes:
        statistics: Whether to run the model for fresh statistics.
        inverses: Whether to invert the factors.
        is_scheduled: Whether the statistics would be due even if no factors were stale.
        is_stale: For each group, whether its factors are stale.
        whitened: For each group, the gradient's norm as the old factors whiten it.
        is_finite: Whether the gradient is free of NaN and inf.
    """

    statistics: jax.Array
    inverses: jax.Array
    is_scheduled: jax.Array
    is_stale: jax.Array
    whitened: jax.Array
    is_finite: jax.Array


class Refreshed(NamedTuple):
    """What is known once that work is done.

    Attributes:
        state: The optimizer's state, with any new statistics and inverses.
        is_live: By table, which of the ids that the batch looks up have any weight in the loss.
        whitened: For each group, the gradient's norm as the present factors whiten it.
        is_finite: Whether the gradient and any fresh statistics are free of NaN and inf.
    """

    state: ScaleByKfacState
    is_live: PyTree
    whitened: jax.Array
    is_finite: jax.Array


def what_is_due(
    stacking: Stacking,
    state: ScaleByKfacState,
    norms: Norms,
    options: Options,
    descent: Descent,
    can_measure: jax.Array | bool = True,
) -> Due:
    """Returns the rare work of the step whose gradient has these norms."""
    repeats = _repeats(stacking, descent)
    whitened = auto_sharded(
        lambda x, *args: x.whitened(stacking, *args), norms, state.inverses, state.factor_sizes
    )
    is_stale = state.history.is_stale(whitened, _longest_gap(state.steps, options.update_every, repeats))
    is_stale &= stacking.traits.is_measured & options.normalize & can_measure
    flags = on_any_replica(jnp.stack([is_stale, ~jnp.isfinite(norms.plain)]), stacking.plan.program)
    any_stale, any_broken = flags.any(1)
    is_scheduled = _on_schedule(state.steps, options.update_every, repeats)
    inverses = _on_schedule(state.steps, options.invert_every, repeats) | any_stale
    return Due(is_scheduled | any_stale, inverses, is_scheduled, flags[0], whitened, ~any_broken)


def may_be_due(
    stacking: Stacking, state: ScaleByKfacState, norms: Norms, options: Options, descent: Descent
) -> jax.Array:
    """Returns whether a step may need fresh statistics, given the norms of one of its microbatches.

    The norm of a mean gradient is at most the largest norm of its terms. So if the mean has risen too far, a
    microbatch has. But the mean may be far smaller than any of its terms, so the other reasons to refresh are
    tested as if its norm were zero.
    """
    longest_gap = _longest_gap(state.steps, options.update_every, _repeats(stacking, descent))
    is_overdue = state.history.is_overdue(0, longest_gap)
    is_overdue &= stacking.traits.is_measured & options.normalize
    return what_is_due(stacking, state, norms, options, descent).statistics | is_overdue.any()


def _on_schedule(steps: jax.Array, every: jax.Array, repeats: jax.Array) -> jax.Array:
    """Returns whether work is scheduled for this step: with `every=8`, for steps 0, 1, 2, 4, 8, 16, 24, ...

    Curvature changes fastest at the start, so the interval starts at 1 and doubles up to `every`. Each
    interval is kept `repeats` times before it doubles.
    """
    doubling = jax.lax.div(steps, repeats.astype(steps.dtype))
    power_of_two = 1 << (31 - jax.lax.clz(jnp.maximum(doubling, 1)))
    every = jnp.maximum(jnp.minimum(power_of_two, every).astype(jnp.int32), 1)  # a schedule may give 0
    return jax.lax.rem(steps, every) == 0


def _longest_gap(steps: jax.Array, every: jax.Array, repeats: jax.Array) -> jax.Array:
    """Returns a bound on the steps between two scheduled refreshes.

    It is twice `every` early in the run, where the schedule goes from powers of two to multiples of `every`.
    """
    return jnp.where(steps > 2 * repeats * every, every, 2 * every)


def _repeats(stacking: Stacking, descent: Descent) -> jax.Array:
    """Returns how often the schedule keeps an interval before doubling it: once for every six kernels' depth.

    The steps of all layers add up in the later layers' inputs, so those change faster in a deeper model. Once
    the inputs' mean has moved, an old inverse takes it for a rare direction and steps far along it. That
    moves the mean further, until it drowns all that tells the examples apart.

    Short steps move the mean less, and fine-tuning on small batches loses by more refreshes. So the depth is
    multiplied by a `scale` below 1, and counts only under `schedule`, which says how long steps will be.
    """
    rate = descent.learning_rate
    scale = jnp.minimum(rate.scale, 1) if isinstance(rate, Schedule) else 0
    return jnp.maximum(stacking.depth * scale // settings.USUAL_DEPTH, 1).astype(jnp.int32)


def refresh(
    stacking: Stacking,
    state: ScaleByKfacState,
    due: Due,
    norms: Norms,
    evidence: Evidence,
    options: Options,
    params: Leaves,
    table_order: list[str],
) -> Refreshed:
    """Measures the statistics and inverts the factors, as far as either is `due`.

    `table_order` lists the tables in the order in which the step will read their `is_live`.

    An accelerator's host waits for the device at each conditional, so all of the work is inside one loop,
    which turns once or never. Unlike a conditional, that copies no state, and is still skipped under `vmap`.

    A refresh runs its own forward pass. Reusing the one that gave the gradient would keep the activations
    alive on every step, which doubles a transformer's temporary memory and slows its step by 29%. A refresh
    also takes the whole batch. Taking a quarter is 11 to 14% faster on table models, but not every loss can
    run on a part, and a part may miss the corrupt example, the rare head or the padding that must be seen.
    """
    if not stacking.measured:
        return Refreshed(state, {}, due.whitened, due.is_finite)
    is_on_mesh = bool(stacking.plan.program.spread)

    def joined(is_live: Leaves) -> PyTree:
        # Each array that enters the loop costs a kernel, so the tables' flags enter as one array. On a mesh
        # they stay apart, since joining them would move entries between devices.
        parts = [is_live[name] for name in table_order]
        return parts if is_on_mesh else factors.concatenate(parts or [np.zeros(0, bool)])

    def measure(before: Refreshed) -> Refreshed:
        fresh, is_live = evidence.measure()
        state, is_finite = _with_statistics(stacking, before.state, fresh, due, options, params)
        return Refreshed(state, joined(is_live), before.whitened, is_finite)

    def work(carry: tuple[jax.Array, Refreshed]) -> tuple[jax.Array, Refreshed]:
        measured = jax.lax.cond(due.statistics, measure, lambda before: before, carry[1])
        invert = functools.partial(_with_inverses, stacking)
        state, whitened = auto_sharded(
            invert, measured.state, due.inverses & measured.is_finite, norms, options
        )
        return jnp.zeros_like(carry[0]), measured._replace(state=state, whitened=whitened)

    # The fields that the loop does not change stay outside it, so that it cannot copy a table's rows.
    outside: Leaves = {"starts": {}, "stacks": {}, "velocity": None, "sweeps": {}}
    before = Refreshed(state._replace(**outside), joined(evidence.is_live), due.whitened, due.is_finite)
    any_due = (due.statistics | due.inverses) & due.is_finite
    _, after = jax.lax.while_loop(lambda carry: carry[0], work, (any_due, before))

    lengths = [len(evidence.is_live[name]) for name in table_order]
    is_live = after.is_live if is_on_mesh else jax.lax.split(after.is_live, [0, *lengths])[1:]
    state = after.state._replace(**{name: getattr(state, name) for name in outside})
    return after._replace(state=state, is_live=dict(zip(table_order, is_live, strict=True)))


def _with_statistics(
    stacking: Stacking,
    state: ScaleByKfacState,
    fresh: BatchStatistics,
    due: Due,
    options: Options,
    params: Leaves,
) -> tuple[ScaleByKfacState, jax.Array]:
    """Returns the state with a batch's statistics averaged in if they are finite, and whether they are."""
    averages, new = (_measured_parts(stacking, x) for x in (state.statistics, fresh.statistics))
    is_broken, is_used, has_fallen, has_risen = _compare(stacking, averages, new)
    is_finite = ~on_any_replica(is_broken.any(), stacking.plan.program)
    wanted, count = is_finite & stacking.traits.is_measured, state.history.refreshes
    if options.normalize:
        wanted &= is_used  # a group that the batch did not use keeps its average
        # The average starts again in two cases. If the fresh factor is far smaller, an earlier outlier would
        # dominate it for dozens of refreshes. If a stale group has a feature that has grown much, averaging
        # would understate that feature's size, and so give it too long a step.
        count = jnp.where(has_fallen | (due.is_stale & has_risen), 0, count)

    shares = factors.computed_once(jnp.where(wanted, factors.newest_share(options.decay, count + 1), 0))
    statistics = {}
    for stack in stacking.measured:
        # Unlike a slice's offset, a gather's indices are no part of its kernel, so equal shapes share one.
        share = factors.gather(shares, stack.offset + np.arange(stack.groups))
        blend = functools.partial(factors.blend, share=share, wanted=share > 0)
        statistics[stack.name] = jax.tree.map(
            lambda old, new, blend=blend: old if new is None else blend(old, new),
            state.statistics[stack.name],
            new[stack.name],
        )

    history = state.history._replace(
        refreshes=jnp.where(wanted, count + 1, state.history.refreshes),
        noise=jnp.where(wanted, fresh.noise, state.history.noise),
    )
    if options.normalize:
        layers = [stack for stack in stacking.stacks if isinstance(stack, Kronecker)]
        kernels = {name: params[name] for stack in layers for block in stack.blocks for name in block.names}
        measure = functools.partial(_distances, stacking)
        distances = auto_sharded(measure, statistics, kernels, fresh.loss, fresh.distances)
        history = history.after_refresh(typical_loss(fresh.loss, settings.LEAST_LOSS), distances, wanted)
    was_stale = auto_sharded(stacking.sum_by_block, due.is_stale.astype(jnp.int32)) > 0
    unscheduled = state.unscheduled_refreshes + (was_stale & is_finite & ~due.is_scheduled)
    state = state._replace(statistics=statistics, history=history, unscheduled_refreshes=unscheduled)
    return state, is_finite


def _measured_parts(stacking: Stacking, statistics: Leaves) -> Leaves:
    """Returns the statistics with None for those that are always zero, which need no kernels.

    Those are the deviations of inputs that are learned, since only the data's are measured.
    """
    parts = dict(statistics)
    for stack in stacking.measured:
        if isinstance(parts[stack.name], LayerMoments) and not any(x.reads_data for x in stack.blocks):
            parts[stack.name] = parts[stack.name]._replace(deviations=None)
    return parts


def _compare(stacking: Stacking, averages: Leaves, fresh: Leaves) -> tuple[jax.Array, ...]:
    """Compares each group's fresh statistics with their averages, and returns four flat vectors of flags.

    They say whether some fresh statistic is not finite; is not zero; has a trace far below its average's; and
    has a diagonal entry far above its average's.

    A second moment is finite if its diagonal is, so only the diagonals are read.
    """

    def flags(average: jax.Array, new: jax.Array) -> jax.Array:
        old_trace, trace, risen = jnp.stack([average, new, new > settings.STALE_RISE * average]).sum(2)
        has_fallen = (trace > 0) & (trace < old_trace / settings.STALE_TRACE)
        return jnp.stack([~jnp.isfinite(trace), trace > 0, has_fallen, risen > 0], axis=1).astype(jnp.int8)

    def diagonal(statistic: jax.Array) -> jax.Array:
        return factors.diagonal(statistic) if statistic.ndim > 1 else statistic[:, None]

    calls, groups = {}, {}
    for stack in stacking.measured:
        pairs = zip(jax.tree.leaves(averages[stack.name]), jax.tree.leaves(fresh[stack.name]), strict=True)
        for index, pair in enumerate(pairs):
            calls[stack.name, index] = [*map(diagonal, pair)]
            groups[stack.name, index] = stack.offset + np.arange(stack.groups)
    keys, by_row = factors.map_joined(flags, calls)
    owners = np.concatenate([groups[key] for key in keys])
    return jnp.unstack(factors.sum_by_owner(by_row, owners, stacking.groups) > 0, axis=1)


def _distances(
    stacking: Stacking, statistics: Leaves, kernels: Leaves, loss: jax.Array, to_targets: jax.Array
) -> jax.Array:
    """Returns how far each group's output may have to move: to its targets if it has any, else to zero.

    A group whose distance is large from the start is given longer steps.
    """
    layers = (stack for stack in stacking.stacks if isinstance(stack, Kronecker))
    calls = {stack.name: [stack.output_squares(statistics[stack.name], kernels)] for stack in layers}
    # The geometric mean of the outputs' RMS, each at least 1. A plain mean would be ruled by the few huge
    # outputs that a pretrained model may have on purpose.
    logs = factors.map_in_buckets(lambda squares: jnp.log(jnp.maximum(squares, 1)).sum(1), calls)
    sizes = jnp.exp(stacking.flat(logs, -np.inf) / (2 * stacking.traits.outputs))
    # Logits that are large and right, as a pretrained model's may be, have nowhere to go. An example's loss
    # is about how far its logits are wrong, so it bounds a last layer's distance.
    sizes = jnp.where(stacking.traits.is_last, jnp.minimum(sizes, example_loss(loss)), sizes)
    return jnp.where(stacking.traits.predicts, to_targets, sizes)


def _with_inverses(
    stacking: Stacking, state: ScaleByKfacState, is_due: jax.Array, norms: Norms, options: Options
) -> tuple[ScaleByKfacState, jax.Array]:
    """Returns the state with new inverses if they are due, and the gradient's norms as they whiten it."""
    inverses, sizes, refused = updated_inverses(
        stacking, state.statistics, state.inverses, state.factor_sizes, options, is_due
    )
    refused += state.refused_inversions
    state = state._replace(inverses=inverses, factor_sizes=sizes, refused_inversions=refused)
    return state, norms.whitened(stacking, inverses, sizes)


def on_any_replica(flags: jax.Array, program: Program) -> jax.Array:
    """Returns which of the replicated `flags` are true on some device, so that all devices take one branch.

    Each device computes a replicated value for itself, and a GPU's sums differ by rounding. A replica that
    entered a branch alone would wait for ever at its first collective.
    """
    mesh = placement.mesh_of(flags)
    if mesh.empty and program.axis_name is None and jax.device_count() > 1:
        return _any_over_the_batch(flags, program)
    several = [axis for axis in mesh.axis_names if mesh.shape[axis] > 1]
    if unmapped := tuple(axis for axis in several if axis not in mesh.manual_axes):
        flags = jax.shard_map(
            functools.partial(_any_over_axes, axes=unmapped),
            mesh=mesh,
            in_specs=jax.P(),
            out_specs=jax.P(),
            axis_names=frozenset(unmapped),
        )(flags)
    # Along a mapped axis that is not `axis_name`, each device may train a model of its own. So the flags are
    # shared along such an axis only if their type says that they do not vary along it.
    shared = [axis for axis in several if axis in mesh.manual_axes and placement.tracks_variance(axis)]
    shared = [axis for axis in shared if axis not in placement.varying_axes(flags)]
    mapped = tuple(dict.fromkeys([*placement.axis_names(program.axis_name), *shared]))
    return _any_over_axes(flags, mapped) if mapped else flags


def _any_over_the_batch(flags: jax.Array, program: Program) -> jax.Array:
    """Returns which `flags` are true on some device that holds a part of the batch.

    This is for a `jit` with `in_shardings`, whose mesh no array's type shows. The flags are summed over the
    batch's examples, which makes the compiler add them up across those devices.
    """
    batch = (value for value in program.body.inputs if "batch" in value.origins and not value.is_mutable)
    arrays = [program.arguments[x] for x in batch if x.shape and jnp.issubdtype(x.aval.dtype, jnp.number)]
    if not (arrays := [x for x in arrays if x.size]):
        return flags
    longest = max(arrays, key=len)
    positive = (longest[(slice(None), *[0] * (longest.ndim - 1))] != 0) + 1  # one number for each example
    return jnp.where(flags[..., None], positive, 0).sum(-1) > 0


def _any_over_axes(flags: jax.Array, axes: tuple[Hashable, ...]) -> jax.Array:
    """Returns which `flags` are true on some device along the mapped `axes`."""
    # Each term holds the device's index, or the compiler could assume equal terms and skip the collective.
    return jax.lax.psum(jnp.where(flags, jax.lax.axis_index(axes) + 1, 0), axes) > 0
