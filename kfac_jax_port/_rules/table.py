"""Tables: counts for the input factor, and a step whose cost follows the batch and not the vocabulary."""

import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from kfac_jax_port import _factors as factors
from kfac_jax_port import _placement as placement
from kfac_jax_port import _settings as settings
from kfac_jax_port._curvature import Activations, Block, Outputs, lookups
from kfac_jax_port._curvature.requests import KRONECKER
from kfac_jax_port._factors.buckets import concatenate, pick
from kfac_jax_port._factors.damping import Factors
from kfac_jax_port._rows import Pack, take_rows, write_rows
from kfac_jax_port._rules.base import Context, Direction, Gradients, Leaves, MeasuredRule

CLOCK = 2**24  # steps are counted modulo this, as far as float32 holds every integer


class TableMoments(NamedTuple):
    output: jax.Array  # Σ gᵀg
    rows: jax.Array  # lookups, or bags
    total: jax.Array  # of the squared weights
    entries: jax.Array  # that have a weight


class LookupState(NamedTuple):
    rows: Leaves  # by table: the fields of a `Row`, side by side, so that one read gets them all


class Row(NamedTuple):
    """What a table keeps of each row, as of its last visit. Zeros stand for one that has had none."""

    count: Any  # its decayed total of lookups
    visits: Any  # the batches that gave it a gradient
    size: Any  # the mean over those of one lookup's squared `∇ G⁻¹`, as a multiple of its table's
    steps: Any  # of the run, from which follows how far the count has decayed since


class _Tables(NamedTuple):
    """Numbers that each table has one of."""

    rows: jax.Array  # this and the next two are as in `TableMoments`
    total: jax.Array
    entries: jax.Array
    width: jax.Array
    least_trace: jax.Array  # of A
    absolute: jax.Array  # what absolute damping adds to a count, over `rows`
    output_mean: jax.Array
    lookup_square: jax.Array  # the running mean of one lookup's squared `∇ G⁻¹`
    typical_step: jax.Array
    share: jax.Array
    clip: jax.Array
    fade: jax.Array


class Table(MeasuredRule):
    """Its gradient is the packs, and its direction a list of each table's rows and their scales."""

    title, kinds, is_packed, has_input = "table", (KRONECKER,), True, False

    def suits(self) -> bool:
        return super().suits() and self.block.is_table

    def stack_key(self) -> Hashable:
        return self.block.factor_shapes[1]

    def takes_row_sparse(self) -> bool:
        return self.block.by_rows

    def init(self, params: Leaves) -> LookupState:
        def zeros(block: Block) -> jax.Array:
            shape = block.shape[1], len(Row._fields)
            return placement.row_zeros(params[block.name], shape, block.dtype, block.by_rows)

        return LookupState({block.name: zeros(block) for block in self.blocks})

    def no_statistics(self) -> TableMoments:
        return TableMoments(self.zeros(self.block.factor_shapes[1]), *[self.zeros()] * 3)

    def observe(self, activations: Activations, outputs: Outputs) -> TableMoments:
        uses: Any = zip(activations.layers, outputs.live, strict=True)
        terms = (lookups.input_totals(use, activations.taps, live, self.block.dtype) for use, live in uses)
        return TableMoments(outputs.moment, *activations.total(terms))

    def factors(self, statistics: TableMoments) -> tuple[jax.Array, jax.Array]:
        """Of the input factor they hold the mean eigenvalue alone. `fisher` uses the Kronecker rule."""
        lengths = np.array([block.shape[1] for block in self.blocks], self.block.dtype)
        return factors.ratio(statistics.total, statistics.rows * lengths), statistics.output

    def declare(self, statistics: TableMoments) -> Factors:
        mean, output = self.factors(statistics)
        return Factors(None, output, settings.TABLE_OUTPUT_DAMPING, input_mean=mean)

    def scale(self, block: Block, normalize: bool) -> float:
        return 1 / block.gain if normalize else 1.0

    def gradient(self, gradients: Gradients) -> list[Pack]:
        return gradients.packs

    def squares(self, gradient: list[Pack]) -> tuple[jax.Array, None]:
        return self._own(gradient, [pack.tiling.totals(pack.squares) for pack in gradient])[:, None], None

    def _own(self, packs: list[Pack], values: Sequence[jax.Array]) -> jax.Array:
        """From a number for each table of each pack, this stack's."""
        places = {name: place for place, name in enumerate(name for pack in packs for name in pack.names)}
        return pick(concatenate(values), np.array([places[block.name] for block in self.blocks])).astype(
            self.block.dtype
        )

    def steps(self, matrix: list[tuple[jax.Array, jax.Array]], scales: jax.Array, context: Context) -> Leaves:
        steps: Leaves = {}
        for block, (rows, by_row), scale in zip(self.blocks, matrix, jnp.unstack(scales), strict=True):
            step, merged = rows * (by_row * scale)[:, None], context.gradients.merged.get(block.name)
            steps |= {block.name: step.reshape(merged.rows.shape)} if merged else block.unfold(step[None])
        return steps

    @classmethod
    def directions(
        cls, stacks: Sequence[Self], matrices: Leaves, states: Leaves, context: Context
    ) -> list[tuple[Direction, Any]]:
        places = {block.name: (stack, i) for stack in stacks for i, block in enumerate(stack.blocks)}
        kept = {name: states[stack.name].rows[name] for name, (stack, _) in places.items()}
        packs, numbers, steps, found = context.gradients.packs, _numbers(stacks, context), {}, []
        for pack in packs:

            def times_inverse(tiles: jax.Array, owners: np.ndarray, pack: Pack = pack) -> jax.Array:
                own = [places[pack.names[owner]] for owner in owners]
                inverses = context.inverses.sides[own[0][0].name].output
                return factors.right(tiles, pick(inverses, np.array([index for _, index in own])))

            order = np.array(
                [stack.offset - stacks[0].offset + i for stack, i in map(places.__getitem__, pack.names)]
            )
            tables = _Tables(*jnp.unstack(pick(numbers, order).astype(pack.squares.dtype), axis=1))
            half = pack.map_tiles(times_inverse)
            scales, row, tables = _row_scales(pack, half.squares, _read(pack, kept, context), tables, context)
            kept |= _written(pack, row, kept, context)
            found.append(
                (
                    pack.tiling.totals(half.squares * scales * scales),
                    tables.typical_step,
                    tables.lookup_square,
                )
            )
            steps |= zip(
                pack.names, zip(half.tables(), pack.tiling.split(scales.ravel()), strict=True), strict=True
            )

        def result(stack: Table) -> tuple[Direction, LookupState]:
            squares, *means = (stack._own(packs, own) for own in zip(*found, strict=True))
            direction = Direction([steps[block.name] for block in stack.blocks], squares, None, *means)
            return direction, LookupState({block.name: kept[block.name] for block in stack.blocks})

        return [*map(result, stacks)]


def _numbers(stacks: Sequence[Table], context: Context) -> jax.Array:
    """The `_Tables` of all stacks, a row for each table."""
    history, inverses, blocks = context.history, context.inverses, [b for s in stacks for b in s.blocks]
    flat = inverses.shift * inverses.input_mean, inverses.output_mean, history.typical_direction
    flat += history.typical_step, context.share, context.clips, context.fade
    moments = (concatenate([context.statistics[stack.name][i] for stack in stacks]) for i in (1, 2, 3))
    # A bag's learned weights grow while the table steps, like a layer's learned input.
    constants = np.array(
        [(b.shape[2], settings.LEAST_INPUT * (not b.reads_data)) for b in blocks], np.float32
    )
    return jnp.stack([*moments, *constants.T, *(x[stacks[0].offset :][: len(blocks)] for x in flat)], axis=1)


def _row_scales(
    pack: Pack, squares: jax.Array, old: Row, tables: _Tables, context: Context
) -> tuple[jax.Array, Row, _Tables]:
    """What each row of `∇ G⁻¹` is multiplied by; and what the rows and tables keep.

    A number for each slot, such as that row's squared norm in `squares`, has the shape `(tiles, tile)`.
    """
    normalize, damping, total = context.options.normalize, context.options.damping, pack.tiling.totals

    def spread(values: jax.Array) -> jax.Array:
        return pick(values, pack.tiling.owners)[:, None]

    def kept(**new: jax.Array) -> Row:
        return old._replace(**{name: jnp.where(visited, x, getattr(old, name)) for name, x in new.items()})

    # What one lookup adds to a count: 1, or in a bag the mean squared weight.
    one = spread(jnp.where(tables.entries > 0, factors.ratio(tables.total, tables.entries), 1))
    visited = context.finite & (pack.squares > 0)  # a row with no gradient is padding
    lookups = _lookups(pack, context)
    if normalize:  # a penalty, or an earlier microbatch, gives a gradient without a lookup
        lookups = jnp.where(lookups > 0, lookups, one)
    lookups = jnp.where(visited, lookups, 0)
    now, loss = ((context.steps + 1) % CLOCK).astype(squares.dtype), math.log(settings.COUNT_DECAY)
    total_count = (
        old.count * jnp.exp(loss * jnp.where(now < old.steps, now - old.steps + CLOCK, now - old.steps))
        + lookups
    )
    average = total_count * (math.expm1(loss) / jnp.expm1(loss * (context.steps + 1).astype(now.dtype)))
    recent = jnp.maximum(average, lookups)
    prior = (damping * (settings.PRIOR_LOOKUPS if normalize else settings.TEXTBOOK_LOOKUPS)).astype(now.dtype)
    count = jnp.where(damping > 0, recent, average) + prior * one + spread(tables.absolute * tables.rows)
    count = jnp.where(count > 0, count, one)
    if not normalize:
        scales = spread(jnp.where(tables.rows > 0, tables.rows, 1) / tables.output_mean) / count
        return scales, kept(count=total_count, steps=now), tables

    squares = jnp.where(visited, squares * spread(tables.clip**2), 0)
    # Many lookups that agree add up to more than their noise, so rows with few say most about a single one.
    each = visited / jnp.maximum(lookups / one, 1)
    fresh, last = factors.ratio(total(squares * each * each), total(each)), tables.lookup_square
    lookup_square = factors.blend(last, fresh, jnp.where(last > 0, tables.share, 1), fresh > 0)
    squares = factors.ratio(squares, spread(lookup_square))

    # A row's size ages by its visits. By steps, a rare row would forget its last click before the next.
    size, visits = jnp.where(old.visits > 0, old.size, 1), old.visits + 1
    own = jnp.minimum(squares * each, settings.CLIP**2 * jnp.maximum(size, 1))
    size += (own - size) / jnp.minimum(visits + settings.PRIOR_VISITS, settings.MEMORY)

    weights = jnp.where(visited, factors.ratio(one, size * count), 0)
    trace = jnp.where(tables.total > 0, factors.ratio(tables.total, tables.rows), 1)  # of A
    changes = squares * weights * spread(jnp.maximum(trace, tables.least_trace) / tables.width)
    rms = factors.root(factors.ratio(total(changes), total(visited.astype(changes.dtype))))
    typical = factors.running_rms(tables.typical_step, rms, tables.share)
    # A row that a share `p` of the batches hold steps `1/√p` times as far, as it does under Adam.
    reach = jnp.clip(factors.inverse_root(factors.ratio(average, recent)), 1, settings.MOST_REACH)
    # Where one lookup in a thousand is a click, its row rightly steps 30 times as far as the others.
    scales = factors.inverse_root(jnp.maximum(spread(typical**2), changes / settings.CLIP**2))
    scales *= factors.root(weights) * reach
    scales *= spread(tables.fade * tables.clip * factors.inverse_root(lookup_square))
    row = kept(count=total_count, visits=visits, size=size, steps=now)
    return scales, row, tables._replace(lookup_square=lookup_square, typical_step=typical)


def _lookups(pack: Pack, context: Context) -> jax.Array:
    """Of each slot's row in this batch."""
    live = concatenate([context.live[name] for name in pack.names])
    counts = concatenate([context.gradients.looked_up[name].counts for name in pack.names])
    counts = jnp.where(live, counts, 0).astype(pack.squares.dtype)
    return pack.tiling.tiled(jax.ops.segment_sum(counts, pack.found, pack.tiling.edges[-1]))


def _read(pack: Pack, kept: Leaves, context: Context) -> Row:
    own = [
        placement.replicate(take_rows(kept[name], context.gradients.merged[name].ids))
        if slots < len(kept[name])
        else kept[name]
        for name, slots in zip(pack.names, pack.tiling.lengths, strict=True)
    ]
    return Row(*jnp.unstack(pack.tiling.tiled(pack.tiling.join(own)), axis=2))


def _written(pack: Pack, row: Row, kept: Leaves, context: Context) -> Leaves:
    joined, written = jnp.stack(row, axis=2).reshape(-1, len(row)), {}
    for name, own in zip(pack.names, pack.tiling.split(joined), strict=True):
        if len(own) < len(kept[name]):
            written[name] = write_rows(kept[name], context.gradients.merged[name].ids, own, add=False)
        else:  # made from the old array, so that the compiler gives it the same sharding
            written[name] = jnp.where(context.finite, own, kept[name])
    return written
