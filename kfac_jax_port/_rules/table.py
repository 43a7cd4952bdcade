"""Tables: counts for the input factor, and a step whose cost follows the batch and not the vocabulary."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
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
from kfac_jax_port._rules.history import running_rms
from kfac_jax_port._rules.sizing import fade_out_noise, inverse_root

_LARGEST_UNIT = 2.0**60  # reached every 4,100 steps, far from float32's end at 2**128


class TableMoments(NamedTuple):
    output: jax.Array  # Σ gᵀg
    rows: jax.Array  # lookups, or bags
    total: jax.Array  # of the squared weights
    entries: jax.Array  # that have a weight


class LookupState(NamedTuple):
    statistics: TableMoments
    inverses: Damped
    lookup_square: jax.Array  # the running mean of one lookup's squared `∇ G⁻¹`
    rows: Leaves  # by table: the fields of a `Row`, side by side, so that one read gets them all
    unit: jax.Array  # raising it decays every count without touching any


class Row(NamedTuple):
    """What a table keeps of each row. Zeros stand for one that was never looked up."""

    count: Any  # its decayed total of lookups, times `LookupState.unit`
    visits: Any  # the batches that gave it a gradient
    size: Any  # the mean over those of one lookup's squared `∇ G⁻¹`, as a multiple of `lookup_square`


class _Tables(NamedTuple):
    """Numbers that each table of a pack has one of."""

    rows: jax.Array  # this and the next two are as in `TableMoments`
    total: jax.Array
    entries: jax.Array
    least_trace: jax.Array  # of A
    absolute: jax.Array  # what absolute damping adds to a count
    output_mean: jax.Array
    lookup_square: jax.Array
    typical_step: jax.Array
    share: jax.Array
    clip: jax.Array
    fade: jax.Array


class Table(MeasuredRule[LookupState]):
    title, kinds, counts_lookups = "table", ("kronecker",), True

    def suits(self) -> bool:
        return super().suits() and self.block.is_table

    def stack_key(self) -> Hashable:
        return self.block.factor_shapes[1]

    def takes_row_sparse(self) -> bool:
        return self.block.by_rows

    def init(self, params: Leaves) -> LookupState:
        outputs, unit = self.zeros(self.block.factor_shapes[1]), jnp.ones((), jnp.float32)
        statistics = TableMoments(outputs, self.zeros(), self.zeros(), self.zeros())
        rows = {
            b.name: placement.row_zeros(params[b.name], (b.shape[1], len(Row._fields)), b.dtype, b.by_rows)
            for b in self.blocks
        }
        return LookupState(statistics, Damped.identity(None, outputs), self.zeros(), rows, unit)

    def observe(self, activations: Activations, outputs: Outputs) -> TableMoments:
        uses: Any = zip(activations.layers, outputs.live, strict=True)
        terms = (table.input_totals(use, activations.taps, live, self.block.dtype) for use, live in uses)
        return TableMoments(outputs.moment, *activations.total(terms))

    def damp(self, statistics: TableMoments, options: Options) -> Damped:
        lengths = jnp.array([block.shape[1] for block in self.blocks], self.block.dtype)
        input_mean = factors.ratio(statistics.total, statistics.rows * lengths)
        input_mean = jnp.where(input_mean == 0, 1, input_mean)
        return damp_output(statistics.output, input_mean, options, settings.TABLE_OUTPUT_DAMPING)

    def needs_upkeep(self, state: LookupState) -> jax.Array:
        return state.unit > _LARGEST_UNIT

    def upkeep(self, state: LookupState) -> LookupState:
        def rescaled(carry: tuple[Leaves, jax.Array]) -> tuple[Leaves, jax.Array]:
            divisors = np.array(Row(count=_LARGEST_UNIT, visits=1, size=1), self.block.dtype)
            return {name: rows / divisors for name, rows in carry[0].items()}, carry[1] / _LARGEST_UNIT

        # A loop of one turn or none updates its buffers in place, where a cond may copy them.
        rows, unit = jax.lax.while_loop(lambda x: x[1] > _LARGEST_UNIT, rescaled, (state.rows, state.unit))
        return state._replace(rows=rows, unit=unit)

    def _packs(self, gradients: Gradients) -> list[Pack]:
        dense = {b.name: b.fold(gradients.leaves)[0] for b in self.blocks if b.name not in gradients.merged}
        wanted = {name: gradients.looked_up[name].ids for name in dense}
        return gradients.packs[self.name] + pack_dense(dense, wanted)

    def _places(self, pack: Pack) -> np.ndarray:
        """Of the pack's tables in the stack."""
        return np.array([*map([block.name for block in self.blocks].index, pack.names)], np.int32)

    def _in_order(self, packs: list[Pack], values: Sequence[jax.Array]) -> jax.Array:
        """From a number for each table of each pack, to the stack's order."""
        return pick(jnp.concatenate(values), np.concatenate([*map(self._places, packs)]).argsort())

    def norms(self, gradients: Gradients) -> jax.Array:
        packs = self._packs(gradients)
        squares = self._in_order(packs, [pack.tiling.totals(pack.squares()) for pack in packs])
        return factors.root(squares)[:, None]

    def clipped(self, gradients: Gradients, clips: jax.Array) -> Leaves:
        return {}  # `apply` has each row's scale take it in

    def scale(self, table_scale: Any, normalize: bool) -> Any:
        return table_scale / self.block.gain if normalize else table_scale

    def apply(self, state: LookupState, context: Context) -> tuple[Steps, LookupState]:
        state = state._replace(unit=jnp.where(context.finite, state.unit / settings.COUNT_DECAY, state.unit))
        steps: Leaves = {}
        packs, found, all_tables = self._packs(context.gradients), [], self._tables(state, context)
        for pack in packs:
            places = self._places(pack)
            half = pack.map_tiles(partial(_times, state.inverses.output, places))
            tables, squares = jax.tree.map(partial(pick, places=places), all_tables), half.squares()
            scales, row, tables = _row_scales(
                pack, squares, _read(pack, state, context), tables, state, context
            )
            state = _write(pack, row, state, context)
            found.append(
                (pack.tiling.totals(squares * scales * scales), tables.typical_step, tables.lookup_square)
            )
            for place, step in zip(places, half.scaled(scales), strict=True):
                block = self.blocks[place]
                merged = context.gradients.merged.get(block.name)
                steps |= {block.name: step.reshape(merged.rows.shape)} if merged else block.unfold(step[None])
        squares, typical, lookup_square = (self._in_order(packs, own) for own in zip(*found, strict=True))
        return Steps(steps, squares, typical), state._replace(lookup_square=lookup_square)

    def _tables(self, state: LookupState, context: Context) -> _Tables:
        history, inverses = context.histories[self.name], state.inverses
        entries = np.array([math.prod(block.shape) for block in self.blocks], np.float32)
        unit = jax.lax.rsqrt(inverses.input_mean) * jax.lax.rsqrt(inverses.output_mean)
        fade = fade_out_noise(context.norms.wholes[self.name] * unit, factors.root(history.noise * entries))
        return _Tables(
            *state.statistics[1:],
            # A bag's learned weights grow while the table steps, like a layer's learned input.
            jnp.array([settings.LEAST_INPUT * (not b.reads_data) for b in self.blocks], self.block.dtype),
            inverses.shift * inverses.input_mean * state.statistics.rows,
            inverses.output_mean,
            state.lookup_square,
            history.typical_step,
            history.share,
            context.clips[self.name],
            fade,
        )


def _times(factor: jax.Array, places: np.ndarray, tiles: jax.Array, owners: np.ndarray) -> jax.Array:
    return factors.right(tiles, pick(factor, places[owners]))


def _row_scales(
    pack: Pack, squares: jax.Array, row: Row, tables: _Tables, state: LookupState, context: Context
) -> tuple[jax.Array, Row, _Tables]:
    """What each row of `∇ G⁻¹` is multiplied by; and what the rows and tables keep.

    A number for each slot, such as that row's squared norm in `squares`, has the shape `(tiles, tile)`.
    """
    options, total = context.options, pack.tiling.totals

    def spread(values: jax.Array) -> jax.Array:
        return pick(values, pack.tiling.owners)[:, None]

    # What one lookup adds to a count: 1, or in a bag the mean squared weight.
    one = spread(jnp.where(tables.entries > 0, factors.ratio(tables.total, tables.entries), 1))
    visited = context.finite & (pack.squares() > 0)  # a row with no gradient is padding
    lookups = _lookups(pack, context)
    if options.normalize:  # a penalty, or an earlier microbatch, gives a gradient without a lookup
        lookups = jnp.where(lookups > 0, lookups, one)
    lookups = jnp.where(visited, lookups, 0)
    row = row._replace(count=row.count + lookups * state.unit)
    decay = settings.COUNT_DECAY
    all_steps = -jnp.expm1((context.steps + 1) * jnp.log1p(decay - 1)) / (1 - decay)  # 1 + decay + decay² + …
    average = row.count / state.unit / all_steps.astype(lookups.dtype)
    recent = jnp.maximum(average, lookups)
    prior = settings.PRIOR_LOOKUPS if options.normalize else settings.TEXTBOOK_LOOKUPS
    count = jnp.where(options.damping > 0, recent, average) + options.damping * prior * one
    count += spread(tables.absolute)
    count = jnp.where(count > 0, count, one)
    if not options.normalize:
        return spread(jnp.where(tables.rows > 0, tables.rows, 1) / tables.output_mean) / count, row, tables

    squares = jnp.where(visited, squares * spread(tables.clip**2), 0)
    lookups = jnp.maximum(lookups / one, visited)
    # Many lookups that agree add up to more than their noise, so rows with few say most about a single one.
    each = factors.ratio(jnp.ones_like(lookups), lookups)
    fresh, old = factors.ratio(total(squares * each * each), total(each)), tables.lookup_square
    lookup_square = factors.blend(old, fresh, jnp.where(old > 0, tables.share, 1), fresh > 0)
    squares = factors.ratio(squares, spread(lookup_square))

    # A row's size ages by its visits. By steps, a rare row would forget its last click before the next.
    size, visits = jnp.where(row.visits > 0, row.size, 1), row.visits + visited
    own = jnp.minimum(squares * each, settings.CLIP**2 * jnp.maximum(size, 1))
    size += (own - size) / jnp.minimum(visits + settings.PRIOR_VISITS, settings.MEMORY)
    row = row._replace(visits=visits, size=jnp.where(visited, size, row.size))

    weights = jnp.where(visited, factors.ratio(one, size * count), 0)
    trace = jnp.where(tables.total > 0, factors.ratio(tables.total, tables.rows), 1)  # of A
    changes = squares * weights * spread(jnp.maximum(trace, tables.least_trace) / pack.rows.shape[1])
    now = factors.root(factors.ratio(total(changes), total(visited.astype(changes.dtype))))
    typical = running_rms(tables.typical_step, now, tables.share)
    # A row that a share `p` of the batches hold steps `1/√p` times as far, as it does under Adam.
    reach = jnp.clip(inverse_root(factors.ratio(average, recent)), 1, settings.MOST_REACH)
    # Where one lookup in a thousand is a click, its row rightly steps 30 times as far as the others.
    scales = inverse_root(jnp.maximum(spread(typical**2), changes / settings.CLIP**2))
    scales *= factors.root(weights) * reach * spread(tables.fade * tables.clip * inverse_root(lookup_square))
    return scales, row, tables._replace(lookup_square=lookup_square, typical_step=typical)


def _lookups(pack: Pack, context: Context) -> jax.Array:
    """Of each slot's row in this batch."""
    live = jnp.concatenate([context.live[name] for name in pack.names])
    counts = jnp.concatenate([context.gradients.looked_up[name].counts for name in pack.names])
    counts = jnp.where(live, counts, 0).astype(pack.rows.dtype)
    return pack.tiling.tiled(jax.ops.segment_sum(counts, pack.found, pack.tiling.edges[-1]))


def _read(pack: Pack, state: LookupState, context: Context) -> Row:
    own = []
    for name, slots in zip(pack.names, pack.tiling.lengths, strict=True):
        rows = state.rows[name]
        if slots < len(rows):
            rows = placement.replicate(take_rows(rows, context.gradients.merged[name].ids))
        own.append(rows)
    return Row(*jnp.unstack(pack.tiling.tiled(pack.tiling.join(own)), axis=2))


def _write(pack: Pack, row: Row, state: LookupState, context: Context) -> LookupState:
    joined, rows = jnp.stack(row, axis=2).reshape(-1, len(row)).astype(pack.rows.dtype), dict(state.rows)
    for name, own in zip(pack.names, pack.tiling.split(joined), strict=True):
        if len(own) < len(rows[name]):
            own = write_rows(rows[name], context.gradients.merged[name].ids, own, add=False)
        else:  # made from the old array, so that the compiler gives it the same sharding
            own = jnp.where(context.finite, own, rows[name])
        rows[name] = own
    return state._replace(rows=rows)
