"""K-FAC inside `accumulate`: adding up the counts and statistics of a step's microbatches.

`accumulate` can reach a K-FAC inside a chain only through the chain's state, so the type of the state says
what an update is to do:

- `accumulate`'s `init` replaces each K-FAC state by an `AccumulatingState`, which also holds the totals.
- For each microbatch it calls the chain with an `AddMicrobatch` in that place. K-FAC then only adds to the
  totals.
- After the last one it calls the chain with the `AccumulatingState`. K-FAC steps, and empties the totals.

A *refresh* runs the model to measure the factors' statistics, which only some steps do. A table's *sweep*
goes round the table, to give weight decay to the rows that no batch looks up.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _placement as placement
from kfac_jax_port._curvature import LOSS_SUMS, BatchIds, Center, LayerMoments, joined_deviations
from kfac_jax_port._optimizer.arguments import Descent
from kfac_jax_port._optimizer.evidence import BatchStatistics, Evidence, evidence_of_batch, read_gradients
from kfac_jax_port._optimizer.refresh import may_be_due, on_any_replica
from kfac_jax_port._optimizer.state import ScaleByKfacState, entries
from kfac_jax_port._rows import Sweep, is_row_sparse, take_rows, write_rows
from kfac_jax_port._rules import Options
from kfac_jax_port._rules.stacking import Stacking
from kfac_jax_port._serialization import Tally, Tallying  # noqa: F401  (for old pickles)
from kfac_jax_port._trees import Leaves, working_dtype


class Totals(NamedTuple):
    """Sums over the microbatches of the step that is under way.

    Attributes:
        seen: The number of microbatches.
        measured: How many of them are in `statistics`.
        statistics: The sum of the statistics that a refresh measured on those microbatches.
        lookups: By table, two numbers for each row: what the step adds to its count, and how often it occurs.
        squared_gains: By parameter in no layer, the sum of each entry's squared effect on the model's values.
    """

    seen: jax.Array
    measured: jax.Array
    statistics: BatchStatistics
    lookups: Leaves
    squared_gains: Leaves


class AccumulatingState(NamedTuple):
    """K-FAC's state inside `accumulate`: its usual one, and the totals of the microbatches so far."""

    state: ScaleByKfacState
    totals: Totals

    def sweep_of_table(self, name: str) -> Sweep | None:
        """Returns a table's sweep, if it has one. This makes the state a `WholeTableState` for `lazy`."""
        return self.state.sweep_of_table(name)


class AddMicrobatch(NamedTuple):
    """An `AccumulatingState` for a call that only adds its batch to the totals, if that `is_usable`.

    A microbatch is usable if its gradient is finite.
    """

    state: ScaleByKfacState
    totals: Totals
    is_usable: jax.Array

    def sweep_of_table(self, name: str) -> Sweep | None:
        """Returns a table's sweep, if it has one. This makes the state a `WholeTableState` for `lazy`."""
        return self.state.sweep_of_table(name)


def with_totals(state: ScaleByKfacState, params: Leaves) -> AccumulatingState:
    """Returns a new state with empty totals, which are sharded like the parameters of the same paths."""
    if not isinstance(state.starts, dict):
        # This is a dummy state: optax only wants to learn which fields mirror the parameters.
        return AccumulatingState._make([state, 0])
    lookups, gains = {}, {}
    for name, entry in entries(state.starts).items():
        # A wrapper between `accumulate` and K-FAC may have renamed the parameter.
        parameter = params.get(name, placement.blank(tuple(entry.shapes[name]), np.float32))
        dtype = working_dtype(jax.typeof(parameter).dtype)
        if entry.counted_rows:
            lookups[name] = placement.row_zeros(parameter, (entry.counted_rows, 2), dtype, entry.can_grow)
        elif entry.has_gains:
            gains[name] = placement.zeros_like(parameter, dtype)
    history, layers = state.history, state.statistics.items()
    centers = {name: Center(x.deviations, x.deviations) for name, x in layers if isinstance(x, LayerMoments)}
    loss = np.zeros(LOSS_SUMS, history.loss.dtype)
    like = BatchStatistics._make([state.statistics, history.noise, loss, history.distance, centers])
    statistics = jax.tree.map(lambda x: placement.blank(x.shape, x.dtype), like)
    totals = Totals._make([np.int32(0), np.int32(0), statistics, lookups, gains])
    return AccumulatingState(
        state, placement.replicate_unplaced(jax.tree.map(placement.on_device, totals), params)
    )


def added(
    stacking: Stacking, grads: Leaves, call: AddMicrobatch, options: Options, descent: Descent
) -> Totals:
    """Returns the totals with one more microbatch. The model runs only if a refresh may be due."""
    state, totals, is_usable = call
    evidence = evidence_of_batch(stacking, state.steps, options, microbatch=totals.seen)
    # The norms need no place for the looked-up ids, and finding those would double the search for repeats.
    _, norms = read_gradients(stacking, grads, dict.fromkeys(evidence.looked_up, _no_ids()))
    is_needed = may_be_due(stacking, state, norms, options, descent) | (totals.measured > 0)
    wanted = on_any_replica(bool(stacking.measured) & is_usable & is_needed, stacking.plan.program)

    def measure(
        carry: tuple[jax.Array, BatchStatistics, Leaves],
    ) -> tuple[jax.Array, BatchStatistics, Leaves]:
        fresh, is_live = evidence.measure() if stacking.measured else carry[1:]
        return jnp.zeros_like(wanted), _sum_of(carry[1], fresh), is_live

    # The loop turns once or never. A conditional would copy the statistics.
    _, statistics, is_live = jax.lax.while_loop(
        lambda x: x[0], measure, (wanted, totals.statistics, evidence.is_live)
    )
    lookups, gains = dict(totals.lookups), dict(totals.squared_gains)
    for name, rows in lookups.items():
        ids, counts = evidence.looked_up[name]
        terms = jnp.stack([jnp.where(is_live.get(name, True), counts, 0), jnp.ones_like(counts)], axis=1)
        lookups[name] = write_rows(rows, jnp.where(is_usable, ids, -1), terms, add=True)
    for name, squares in evidence.squared_gains.items():
        gains[name] += jnp.where(is_usable, squares, 0).astype(gains[name].dtype)
    return Totals(totals.seen + is_usable, totals.measured + wanted, statistics, lookups, gains)


def _no_ids() -> BatchIds:
    return BatchIds(jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.float32))


def _sum_of(so_far: BatchStatistics, fresh: BatchStatistics) -> BatchStatistics:
    """Adds up two measurements. The features' deviations need more than a sum, as their means differ."""
    total = jax.tree.map(jnp.add, so_far._replace(centers={}), fresh._replace(centers={}))
    centers = dict(so_far.centers)
    for name in fresh.centers:
        parts = ((x.statistics[name], x.centers[name]) for x in (so_far, fresh))
        deviations, centers[name] = joined_deviations(*parts)
        total.statistics[name] = total.statistics[name]._replace(deviations=deviations)
    return total._replace(centers=centers)


def as_one_batch(
    stacking: Stacking, grads: Leaves, accumulated: AccumulatingState
) -> tuple[Evidence, Totals]:
    """Returns the evidence of all microbatches as that of one large batch, and the emptied totals."""
    state, totals = accumulated
    looked_up, lookups = {block.name: _no_ids() for block in stacking.plan.blocks if block.is_table}, {}
    for name, table in totals.lookups.items():
        if is_row_sparse(grads[name]):  # `accumulate` gives each id once
            ids = grads[name].ids
            rows, lookups[name] = taken_out(table, ids)
        else:
            ids, rows = jnp.arange(len(table), dtype=jnp.int32), table
            lookups[name] = jnp.zeros_like(table)
        looked_up[name] = BatchIds(jnp.where(rows[:, 1] > 0, ids, len(table)), rows[:, 0])
    is_live = {name: jnp.ones(len(looked_up[name].ids), bool) for name in stacking.table_names}
    gains = {name: total / totals.seen for name, total in totals.squared_gains.items()}

    def of_whole_batch(path: jax.tree_util.KeyPath, total: jax.Array, average: jax.Array) -> jax.Array:
        """Returns one statistic of the large batch, from its total over the measured microbatches."""
        # An output factor belongs to a mean loss, so it is averaged. The other statistics are sums.
        total = total / totals.seen if path[-1].name == "output" else total
        # Microbatches before the first whose gradient called for a refresh were not measured. The average
        # stands in for them.
        return total + average * (1 - totals.measured / totals.seen).astype(average.dtype)

    def measure() -> tuple[BatchStatistics, Leaves]:
        sums, noise, loss, distances, _ = totals.statistics
        statistics = jax.tree.map_with_path(of_whole_batch, sums, state.statistics)
        noise, loss, distances = (x / totals.measured for x in (noise, loss, distances))
        return BatchStatistics(statistics, noise, loss, distances, {}), is_live

    emptied = jax.tree.map(jnp.zeros_like, totals._replace(lookups={}))._replace(lookups=lookups)
    return Evidence(looked_up, is_live, gains, measure, totals.measured > 0), emptied


def taken_out(table: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the rows of some distinct ids, and the table with zeros in their place."""
    rows = take_rows(table, ids)
    # The zeros depend on `rows`, so XLA knows that the write follows the read, and does not copy the table.
    return rows, write_rows(table, ids, jnp.nan_to_num(rows) * 0, add=False)
