"""Tables: counts for the input factor, and a step whose cost follows the batch and not the vocabulary."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port._blocks import Activations, Outputs, table
from kfac_jax_port._rows import Pack, pack_dense, pick, take_rows, write_rows
from kfac_jax_port._rules import settings
from kfac_jax_port._rules.base import Context, Gradients, Leaves, MeasuredRule, Options, Steps
from kfac_jax_port._rules.damping import Damped, damp_output
from kfac_jax_port._rules.sizing import fade_out_noise, inverse_root

_LARGEST_UNIT = 2.0**60  # reached every 4,100 steps, far from float32's end at 2**128


class TableMoments(NamedTuple):
    output: jax.Array  # Σ gᵀg
    rows: jax.Array  # lookups, or bags
    total: jax.Array  # of the squared weights
    entries: jax.Array  # that have a weight


class TableState(NamedTuple):
    statistics: TableMoments
    inverses: Damped
    counts: dict[str, jax.Array]  # by table: each row's decayed total of lookups, times `unit`
    unit: jax.Array  # raising it decays every count without touching any


class _Rows(NamedTuple):
    """One number for each slot of a pack, as `(tiles, tile)`."""

    batch: jax.Array  # lookups in this batch
    total: jax.Array  # in all batches, decayed
    average: jax.Array  # in a batch
    step: jax.Array  # the squared norm of ∇ G⁻¹

    @property
    def recent(self) -> jax.Array:
        return jnp.maximum(self.average, self.batch)


class _Shares(NamedTuple):
    """How a table's step is divided among its rows."""

    scales: jax.Array  # of each row's ∇ G⁻¹
    weights: jax.Array  # of each row in the typical step, which is sized to 1
    cap: Any  # times the typical step
    reach: Any  # multiplies each row's step after that


class Table(MeasuredRule[TableState]):
    title, kinds, counts_lookups = "table", ("kronecker",), True

    def suits(self) -> bool:
        return super().suits() and self.block.is_table

    def stack_key(self) -> Hashable:
        return self.block.factor_shapes[1]

    def takes_row_sparse(self) -> bool:
        return self.block.by_rows

    def init(self, params: Leaves) -> TableState:
        outputs, unit = self.zeros(self.block.factor_shapes[1]), jnp.ones((), jnp.float32)
        statistics = TableMoments(outputs, self.zeros(), self.zeros(), self.zeros())
        counts = {
            b.name: placement.row_zeros(params[b.name], b.shape[1], b.dtype, b.by_rows) for b in self.blocks
        }
        return TableState(statistics, Damped.identity(None, outputs), counts, unit)

    def observe(self, activations: Activations, outputs: Outputs) -> TableMoments:
        uses: Any = zip(activations.layers, outputs.live, strict=True)
        terms = (table.input_totals(use, activations.taps, live, self.block.dtype) for use, live in uses)
        return TableMoments(outputs.moment, *activations.total(terms))

    def damp(self, statistics: TableMoments, options: Options) -> Damped:
        lengths = jnp.array([block.shape[1] for block in self.blocks], self.block.dtype)
        input_mean = factors.ratio(statistics.total, statistics.rows * lengths)
        input_mean = jnp.where(input_mean == 0, 1, input_mean)
        return damp_output(statistics.output, input_mean, options, settings.OUTPUT_DAMPING)

    def needs_upkeep(self, state: TableState) -> jax.Array:
        return state.unit > _LARGEST_UNIT

    def upkeep(self, state: TableState) -> TableState:
        # A loop of one turn or none updates its buffers in place, where a cond may copy them.
        counts, unit = jax.lax.while_loop(
            lambda carry: carry[1] > _LARGEST_UNIT,
            lambda carry: jax.tree.map(lambda value: value / _LARGEST_UNIT, carry),
            (state.counts, state.unit),
        )
        return state._replace(counts=counts, unit=unit)

    def _packs(self, gradients: Gradients) -> list[Pack]:
        dense = {b.name: b.fold(gradients.leaves)[0] for b in self.blocks if b.name not in gradients.merged}
        wanted = {name: gradients.looked_up[name].ids for name in dense}
        return gradients.packs[self.name] + pack_dense(dense, wanted)

    def _places(self, pack: Pack) -> np.ndarray:
        """Of the pack's tables in the stack."""
        return np.array([*map([block.name for block in self.blocks].index, pack.names)], np.int32)

    def _totals(self, packs: list[Pack], values: list[jax.Array]) -> jax.Array:
        """Each table's sum of a number for each slot, in the stack's order."""
        totals = jnp.concatenate([pack.tiling.totals(x) for pack, x in zip(packs, values, strict=True)])
        return pick(totals, np.concatenate([*map(self._places, packs)]).argsort())

    def norms(self, gradients: Gradients) -> jax.Array:
        packs = self._packs(gradients)
        return factors.root(self._totals(packs, [pack.squares() for pack in packs]))[:, None]

    def apply(self, state: TableState, context: Context) -> tuple[Steps, TableState]:
        state = state._replace(unit=jnp.where(context.finite, state.unit / settings.COUNT_DECAY, state.unit))
        steps: Leaves = {}
        packs, squares = self._packs(context.gradients), []
        for pack in packs:
            places = self._places(pack)
            half = _times(pack, state.inverses.output, places)
            state, *lookups = _count(pack, state, context)
            rows = _Rows._make([*lookups, half.squares()])
            scales = self._row_scales(pack, rows, state, context)
            squares.append(rows.step * scales * scales)
            for place, step in zip(places, half.scaled(scales), strict=True):
                block = self.blocks[place]
                merged = context.gradients.merged.get(block.name)
                steps |= {block.name: step.reshape(merged.rows.shape)} if merged else block.unfold(step[None])
        return Steps(steps, self._totals(packs, squares)), state

    def _row_scales(self, pack: Pack, rows: _Rows, state: TableState, context: Context) -> jax.Array:
        """What each row of `∇ G⁻¹` is multiplied by. A table's own numbers are spread over its tiles."""
        options, tiling, places = context.options, pack.tiling, self._places(pack)[pack.tiling.owners]

        def of_table(values: jax.Array) -> jax.Array:
            return pick(values, places)[:, None] if values.ndim == 1 else values

        def total(values: jax.Array) -> jax.Array:
            return pick(tiling.totals(values), tiling.owners)[:, None]

        moments, inverses = jax.tree.map(of_table, state[:2])
        # What one lookup adds to a count: 1, or in a bag the mean squared weight.
        one = jnp.where(moments.entries > 0, factors.ratio(moments.total, moments.entries), 1)
        count = jnp.where(options.damping > 0, rows.recent, rows.average)
        count += options.damping * settings.PRIOR_LOOKUPS * one
        count += inverses.shift * inverses.input_mean * moments.rows
        scales = 1 / jnp.where(count > 0, count, one)
        if not options.normalize:
            return scales * (jnp.where(moments.rows > 0, moments.rows, 1) / inverses.output_mean)

        scales, weights, cap, reach = self.shares(scales * one, rows.batch / one, rows)
        squares = rows.step * (scales * scales)
        # A gradient from another batch may share no row with this one. Then its rows weigh alike.
        weights = weights + 1e-9 * (squares > 0)
        all_weights = total(weights)
        cap = cap**2 * factors.ratio(total(weights * squares), all_weights)
        change = factors.ratio(total(weights * jnp.minimum(squares, cap)), all_weights)
        change *= jnp.where(moments.total > 0, factors.ratio(moments.total, moments.rows), 1)  # tr(A)
        sizes = np.array([math.prod(block.shape) for block in self.blocks], np.float32)
        bound = of_table(factors.root(context.histories[self.name].noise * sizes))
        unit = jax.lax.rsqrt(inverses.input_mean) * jax.lax.rsqrt(inverses.output_mean)
        size = fade_out_noise(of_table(context.norms.wholes[self.name]) * unit, bound)
        size *= inverse_root(change / self.block.shape[2])
        return scales * size * reach * jnp.where(squares > cap, factors.root(factors.ratio(cap, squares)), 1)

    def shares(self, inverse_counts: jax.Array, lookups: jax.Array, rows: _Rows) -> _Shares:
        """A row that was often updated is better known, so it takes a smaller share of the step."""
        visits = jnp.maximum(factors.ratio(rows.total, rows.recent), 1)
        return _Shares(inverse_counts * jax.lax.rsqrt(visits), lookups, settings.ROW_CAP, 1)


class EvenTable(Table):
    """The default. Orthogonalized layers take a full step in every batch, and rare rows must keep up."""

    needs_orthogonalize = True

    def scale(self, table_scale: Any, normalize: bool) -> Any:
        return table_scale / self.block.gain

    def shares(self, inverse_counts: jax.Array, lookups: jax.Array, rows: _Rows) -> _Shares:
        """A row that a share `p` of the batches hold steps `1/√p` times as far, as it does under Adam."""
        reach = jnp.clip(inverse_root(factors.ratio(rows.average, rows.recent)), 1, settings.MOST_REACH)
        alike = (lookups > 0).astype(lookups.dtype)
        return _Shares(factors.root(inverse_counts), alike, settings.EVEN_ROW_CAP, reach)


def _times(pack: Pack, factor: jax.Array, places: np.ndarray) -> Pack:
    return pack.map_tiles(lambda tiles, owners: factors.right(tiles, pick(factor, places[owners])))


def _count(
    pack: Pack, state: TableState, context: Context
) -> tuple[TableState, jax.Array, jax.Array, jax.Array]:
    """The state with this batch's lookups in the counts; then the first three fields of `_Rows`."""
    tiling, counts, unit, own = pack.tiling, dict(state.counts), state.unit, []
    live = jnp.concatenate([context.live[name] for name in pack.names])
    shares = jnp.concatenate([context.gradients.looked_up[name].counts for name in pack.names])
    batch = jax.ops.segment_sum(
        jnp.where(live, shares, 0).astype(pack.rows.dtype), pack.found, tiling.edges[-1]
    )
    # A row with no gradient is padding.
    batch = jnp.where(context.finite & (pack.squares().ravel() > 0), batch, 0)
    for name, added in zip(pack.names, tiling.split(batch * unit), strict=True):
        if len(added) < len(counts[name]):
            # Writing first makes the read depend on the write, so XLA need not copy the counts.
            ids = context.gradients.merged[name].ids
            counts[name] = write_rows(counts[name], ids, added, add=True)
            own.append(placement.replicate(take_rows(counts[name], ids)))
        else:
            counts[name] += added
            own.append(counts[name])
    total, decay = tiling.tiled(tiling.join(own)) / unit, settings.COUNT_DECAY
    all_steps = -jnp.expm1((context.steps + 1) * math.log(decay)) / (1 - decay)  # 1 + decay + decay² + …
    return state._replace(counts=counts), tiling.tiled(batch), total, total / all_steps.astype(total.dtype)
